"""The airline that all three agents work for. It knows nothing of whip."""

import os
from pathlib import Path

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8089/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "none")
MODEL = os.environ.get("OPENAI_MODEL", "stand-in")

_FREE_SEATS = {"window": ["14A", "22F"], "aisle": ["9C", "17D"]}


def list_free_seats(position: str) -> list[str]:
    return _FREE_SEATS.get(position, [])


def save_seat(booking: str, seat: str) -> None:
    with Path(__file__).with_name("seat_changes.log").open("a") as log:
        log.write(f"{booking} {seat}\n")
