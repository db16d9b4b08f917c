"""Manages the holdout: the pins that are hidden from the search and used only to confirm a finalist.

Each use is an opening. Openings are counted per input, so neither a new campaign nor a new pin resets the count.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from whip.errors import WhipError
from whip.experiments.selection import select_settle_pins
from whip.pins.builder import is_sealed
from whip.pins.model import PinHeader
from whip.stats.betting import ALPHA, MAX_ADDITIONAL_READINGS
from whip.stats.pairs import PairedDifferences
from whip.store.backends.base import Database
from whip.store.tables import campaigns as tables
from whip.store.tables.campaigns import SEARCHED, InputKey

MAX_OPENINGS = 3
"""The most openings per input. Not configurable: raising it after a rejection would void the error bound."""
HOLDOUT_FRACTION = 1 / 3


class PinSplit(Struct, frozen=True):
    open: list[PinHeader]
    holdout: list[PinHeader]
    critical: list[PinHeader]
    """The sealed critical pins. A finalist must pass them even after they are retired from the holdout."""
    hidden_inputs: frozenset[str]
    """The keys of the inputs that the proposer may not see, even in an open pin."""
    is_automatic: bool


def split_pins(headers: Sequence[PinHeader]) -> PinSplit:
    sealed = [header for header in headers if header.sealed]
    if len(sealed) == len(headers):
        raise WhipError("all these pins are sealed, so there is nothing to search on", "pin some without --seal")
    if sealed:
        hidden_inputs = frozenset(header.input_key for header in sealed)
        critical = [header for header in sealed if header.critical]
        return PinSplit(
            select_settle_pins(headers, sealed=False),
            select_settle_pins(headers, sealed=True),
            critical,
            hidden_inputs,
            False,
        )
    # Critical pins stay open, so that a candidate that fails one is rejected without using an opening.
    inputs = {header.input_key for header in headers}
    critical_inputs = {header.input_key for header in headers if header.critical}
    hidden_inputs = frozenset(digest for digest in inputs - critical_inputs if is_sealed(digest, HOLDOUT_FRACTION))
    hidden_inputs = frozenset() if hidden_inputs == inputs else hidden_inputs
    open_pins = [header for header in headers if header.input_key not in hidden_inputs]
    return PinSplit(
        open_pins,
        [header for header in headers if header.input_key in hidden_inputs],
        [],
        hidden_inputs,
        True,
    )


def get_holdout_alpha(focus_count: int) -> float:
    """Return the significance level of one test on the holdout pins.

    `ALPHA` is divided among the `MAX_OPENINGS` allowed uses of the holdout and the `focus_count` gauges to improve.
    """
    return ALPHA / MAX_OPENINGS / max(focus_count, 1)


def get_min_inputs(focus_count: int) -> int:
    """Return the smallest holdout on which a candidate that wins every pair would be accepted."""
    return (
        PairedDifferences().build_superiority_test().estimate_needed_best_case(get_holdout_alpha(focus_count))
        or MAX_ADDITIONAL_READINGS
    )


def get_input_keys(headers: Iterable[PinHeader]) -> set[InputKey]:
    return {_get_input_key(header) for header in headers}


def _get_input_key(header: PinHeader) -> InputKey:
    return header.recorded.workflow, header.input_key


class Holdout:
    """A snapshot of the holdout, the inputs hidden from the search: which are usable, and how often each was used."""

    def __init__(self, db: Database, headers: Sequence[PinHeader]) -> None:
        self._headers = headers
        self._by_opening: dict[str, set[InputKey]] = {}
        self._opened = opened = Counter[InputKey]()
        retired = set[InputKey]()
        # Format 1 recorded an exposure under the pin's `input_hash`.
        keys_by_hash = defaultdict[InputKey, set[InputKey]](set)
        for header in headers:
            keys_by_hash[header.recorded.workflow, header.recorded.input_hash].add(_get_input_key(header))
        exposures = {
            (key, opening, accepted)
            for workflow, digest, opening, accepted in tables.list_exposures(db)
            for key in {(workflow, digest), *keys_by_hash.get((workflow, digest), ())}
        }
        for key, opening, accepted in exposures:
            self._by_opening.setdefault(opening, set()).add(key)
            opened[key] += opening != SEARCHED
            if accepted or opening == SEARCHED or opened[key] >= MAX_OPENINGS:
                retired.add(key)
        self.inputs = get_input_keys(headers) - retired
        self.retired = len(get_input_keys(headers) & retired)

    def count_openings(self, opening: str | None = None) -> int:
        """Return the highest use count among the inputs of the holdout test `opening` (default: the usable inputs)."""
        inputs = self._by_opening.get(opening) if opening else self.inputs or get_input_keys(self._headers)
        return max((self._opened[key] for key in inputs or ()), default=0)

    def get_pins(self, opening: str) -> list[PinHeader]:
        """Return the pins of the holdout test `opening` if it has begun, else those that a new test would use."""
        inputs = self._by_opening.get(opening, self.inputs)
        return [header for header in self._headers if _get_input_key(header) in inputs]


def begin_opening(db: Database, headers: Sequence[PinHeader], opening: str, min_inputs: int) -> list[PinHeader]:
    """Record a use of the holdout under the id `opening`, and return its pins.

    Return [] if fewer than `min_inputs` inputs are usable. The use is recorded before any pin runs, so that an
    interrupted test still counts.
    """
    with db.transaction(exclusive=True):
        holdout = Holdout(db, headers)
        if tables.get_opening(db, opening) is None:
            if len(holdout.inputs) < min_inputs:
                return []
            tables.record_exposures(db, holdout.inputs, opening)
        return holdout.get_pins(opening)
