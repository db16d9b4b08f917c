from tools import draft, sign, tick

import whip


@whip.workflow
def count_up(steps: int) -> str:
    count = 0
    while count < steps:
        count = tick(count)
    whip.mark("reached")
    return sign(draft(str(count), "long"))
