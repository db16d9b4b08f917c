"""Stores human verdicts as `pins/reviews/GAUGE/OUTPUT-REVIEWER.json`.

Each reviewer has one file per output, so neither concurrent writes nor git merges can lose another reviewer's verdict.
A file has the output's hash and not its content, which may include personal data.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from whip.errors import WhipError
from whip.files import sync_directory, write_files
from whip.history.events import SignalReceived
from whip.history.ids import compute_input_hash, compute_short_hash, encode_canonical
from whip.history.run_tree import RunTree
from whip.schema.types import Json
from whip.scoring.judge_input import JudgeInput


class ReviewCase(Struct, frozen=True):
    """The content of a run that a human reviewer judges. A verdict applies to every run with equal content."""

    input: dict[str, Json]
    signals: list[Json]
    status: str
    result: Json
    failure: str | None
    outward: list[Json]
    """The outward requests, held or executed."""
    facts: list[Json]
    """The recorded facts of a run that has no result."""

    @staticmethod
    def from_run_tree(run_tree: RunTree) -> ReviewCase:
        state, judge_input = run_tree.state, JudgeInput(run_tree)
        signals: list[Json] = [
            {"name": signal.name, "data": signal.data}
            for received in state.signals
            if isinstance(signal := received.message, SignalReceived)
        ]
        requests = (effect.request for effect in run_tree.iter_effects() if effect.outward)
        outward: list[Json] = [{"target": request.target, "args": request.args} for request in requests]
        facts: list[Json] = [{"name": fact.name, "value": fact.value} for fact in state.facts.values()]
        return ReviewCase(
            state.start.input,
            signals,
            judge_input.status,
            state.result,
            judge_input.failure,
            sorted(outward, key=encode_canonical),
            [] if state.status == "completed" else sorted(facts, key=encode_canonical),
        )


def hash_output(run_tree: RunTree) -> str:
    return compute_input_hash(msgspec.to_builtins(ReviewCase.from_run_tree(run_tree)))


class Review(Struct, frozen=True, kw_only=True):
    """One reviewer's verdict on one output, for one gauge."""

    gauge: str
    output: str
    """The hash of the `ReviewCase`."""
    passed: bool
    reason: str = ""
    reviewer: str
    made_at: datetime
    run: str
    scenario: str | None
    """None for a live run."""
    input_hash: str


class ReviewRepository:
    def __init__(self, pin_directory: Path) -> None:
        self._directory = pin_directory / "reviews"

    def save_review(self, review: Review) -> None:
        """Write `review`, replacing its reviewer's earlier verdict on the same output."""
        path = self._get_path(review)
        try:
            write_files({path: msgspec.json.format(msgspec.json.encode(review), indent=2) + b"\n"})
        except OSError as error:
            raise WhipError(f"cannot write {path}: {error.strerror}") from None

    def remove_review(self, review: Review) -> None:
        path = self._get_path(review)
        path.unlink(missing_ok=True)
        sync_directory(path.parent)

    def load_reviews(self, gauge: str, output: str = "") -> dict[str, list[Review]]:
        """Return the reviews of `gauge` by output hash; with `output`, only those of that output."""
        reviews = defaultdict[str, list[Review]](list)
        for review in self._read_files((self._directory / gauge).glob(f"{output}*.json")).values():
            reviews[review.output].append(review)
        return dict(reviews)

    def load_verdicts(self, gauge: str) -> dict[str, bool]:
        """Return whether each reviewed output of `gauge` passed, by output hash."""
        return {output: select_decisive_review(group).passed for output, group in self.load_reviews(gauge).items()}

    def list_failed_inputs(self, gauge: str) -> set[str]:
        """Return the hash of each input for which a reviewer failed an output of any version."""
        groups = self.load_reviews(gauge).values()
        return {review.input_hash for group in groups for review in group if not review.passed}

    def load_all_reviews(self) -> dict[Path, Review]:
        return self._read_files(self._directory.glob("*/*.json"))

    def list_temporary_files(self) -> list[Path]:
        """Return the files that a killed write left behind."""
        return sorted(self._directory.glob("*/.*.json.*"))

    def _get_path(self, review: Review) -> Path:
        return self._directory / review.gauge / f"{review.output}-{compute_short_hash(review.reviewer.encode())}.json"

    def _read_files(self, paths: Iterable[Path]) -> dict[Path, Review]:
        reviews = {}
        for path in sorted(paths):
            try:
                reviews[path] = msgspec.json.decode(path.read_bytes(), type=Review)
            except FileNotFoundError:  # It was withdrawn concurrently.
                continue
            except (OSError, msgspec.DecodeError) as error:
                raise WhipError(f"cannot read {path}: {error}", "restore it from git, or delete it") from None
        return reviews


def select_decisive_review(reviews: Iterable[Review]) -> Review:
    """Return the review that counts among the `reviews` of one output: a failing one, if there is any."""
    return min(reviews, key=lambda review: review.passed)
