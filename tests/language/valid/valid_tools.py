"""The tools that the programs in this folder call."""

import asyncio
from collections import Counter

import whip


@whip.tool(repeatable=True)
def lookup(id: str) -> dict:
    return {"plan": "pro" if id.startswith("P") else "free"}


@whip.tool
def send(id: str, body: str) -> None:
    pass


@whip.tool(repeatable=True)
def double(n: int) -> int:
    if n < 0:
        raise ValueError(f"{n} is negative")
    return 2 * n


@whip.tool(repeatable=True)
async def after_a_while(ms: int) -> int:
    await asyncio.sleep(ms / 1000)
    return ms


@whip.tool(repeatable=True)
def not_a_number() -> object:
    return "seven"


running = Counter()


@whip.tool(repeatable=True)
async def most_at_once(group: str) -> int:
    running[group] += 1
    await asyncio.sleep(0.005)
    running[group] -= 1
    return running[group] + 1
