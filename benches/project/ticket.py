from tools import draft, priority, sign, topic, words

import whip


@whip.workflow
def answer_ticket(id: str, body: str) -> str:
    size = words(body)
    level = priority(topic(body), size)
    whip.mark("assessed")
    return sign(draft(id, level))


@whip.gauge(answer_ticket, at_least=0.9)
def names_the_ticket(record):
    return record["input"]["id"] in record["result"]
