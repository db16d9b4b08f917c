from tools import words

import whip


@whip.workflow
def chat(user: str) -> int:
    count = 0
    while (text := whip.wait_for_signal("message", dict)["text"]) != "bye":
        count += words(text)
    return count
