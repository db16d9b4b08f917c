import os
from pathlib import Path

import whip


@whip.tool(repeatable=True)
def risk(cents: int) -> str:
    return "high" if cents > 5000 else "low"


@whip.tool
def pay(order: str) -> None:
    if order == "crash":
        os._exit(1)
    if order == "declined":
        raise ValueError("the card has expired")
    with Path(__file__).with_name("paid.txt").open("a") as paid:
        print(order, file=paid)
