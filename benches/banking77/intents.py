"""A small classifier of support queries, trained on train.csv. The tools count and time their own calls."""

import atexit
import csv
import json
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from pathlib import Path

import whip

HERE = Path(__file__).parent
SMOOTHING = 0.05


def extract_words(text: str) -> list[str]:
    return [word[:6] for word in re.findall(r"[a-z]+", text.lower())]


def extract_phrases(text: str) -> list[str]:
    return [*extract_words(text), *map(" ".join, pairwise(extract_words(text)))]


class NaiveBayes:
    def __init__(self, rows: list[dict[str, str]], features: Callable[[str], list[str]]) -> None:
        self.features = features
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        for row in rows:
            self.counts[row["category"]].update(set(features(row["text"])))
        self.known = set().union(*self.counts.values())
        self.totals = {name: counts.total() + SMOOTHING * len(self.known) for name, counts in self.counts.items()}

    def rank_categories(self, text: str, names: list[str]) -> list[str]:
        present = sorted(self.known.intersection(self.features(text)))

        def compute_likelihood(name: str) -> float:
            counts, total = self.counts[name], self.totals[name]
            return sum(math.log((counts.get(feature, 0) + SMOOTHING) / total) for feature in present)

        return sorted(names, key=compute_likelihood, reverse=True)


started = time.process_time()
with (HERE / "train.csv").open(encoding="utf-8", newline="") as file:
    ROWS = list(csv.DictReader(file))
# The first stage is the cheap one: it learns from a fifth of the rows.
BY_WORDS, BY_PHRASES = NaiveBayes(ROWS[::5], extract_words), NaiveBayes(ROWS, extract_phrases)
USAGE = Counter(seconds=time.process_time() - started)


@atexit.register
def save_usage() -> None:
    (HERE / "used.json").write_text(json.dumps(USAGE))


def count_calls(function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def call_tool(*args: object, **kwargs: object) -> object:
        started = time.thread_time()
        result = function(*args, **kwargs)
        USAGE.update({function.__name__: 1, "seconds": time.thread_time() - started})
        return result

    return call_tool


@whip.tool(repeatable=True)
@count_calls
def shortlist(text: str) -> list[str]:
    return BY_WORDS.rank_categories(text, sorted(BY_WORDS.counts))[:5]


@whip.tool(repeatable=True)
@count_calls
def by_rank(text: str, names: list[str]) -> str:
    return names[0]


@whip.tool(repeatable=True)
@count_calls
def by_phrases(text: str, names: list[str]) -> str:
    return BY_PHRASES.rank_categories(text, names)[0]


@whip.tool(repeatable=True)
@count_calls
def by_name(text: str, names: list[str]) -> str:
    return max(names, key=lambda name: len(set(extract_words(name)) & set(extract_words(text))))


@whip.tool
@count_calls
def assign(category: str) -> None:
    """Outward, so its count must stay at zero."""
