"""The tools of both front ends."""

import random
import string

import whip


def generate_text(seed: int, length: int) -> str:
    """Return `length` characters that hardly compress."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " " * 5, k=length))


@whip.tool(repeatable=True)
def fetch_page(number: int) -> str:
    return generate_text(number, 1000)


@whip.tool(repeatable=True)
def continue_transcript(transcript: str) -> str:
    return generate_text(len(transcript), 99) + "\n"


@whip.tool(repeatable=True)
def measure_image(url: str) -> int:
    return len(url)
