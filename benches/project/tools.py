import steps

import whip


@whip.tool(repeatable=True)
def words(body: str) -> int:
    return steps.words(body)


@whip.tool(repeatable=True)
def topic(body: str) -> str:
    return steps.topic(body)


@whip.tool(repeatable=True)
def priority(topic: str, words: int) -> str:
    return steps.priority(topic, words)


@whip.tool(repeatable=True)
def draft(id: str, priority: str) -> str:
    return steps.draft(id, priority)


@whip.tool(repeatable=True)
def sign(text: str) -> str:
    return steps.sign(text)


@whip.tool(repeatable=True)
def tick(n: int) -> int:
    return steps.tick(n)
