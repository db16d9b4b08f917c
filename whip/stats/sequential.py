"""A sequential test of a bar, whose verdict is valid after every reading."""

from collections.abc import Iterable
from math import acos, exp, pi, sqrt
from typing import Literal

from msgspec import Struct

from whip.stats.betting import ALPHA, EProcess, check_alpha, reaches_threshold
from whip.stats.posterior import compute_probability_above

type Verdict = Literal["certified", "refuted", "undetermined"]
LEVELS = 3


class EvidencePoint(Struct, frozen=True, array_like=True, gc=False):
    """The e-values for and against the bar after one sample, and that sample's value `x`."""

    e_met: float
    e_not: float
    x: float | None


class BarEvidence:
    """The evidence for and against "the mean of x exceeds b".

    `n` counts readings. A missing reading counts as the worst case for both hypotheses, so it supports neither.
    """

    __slots__ = ("_against", "_for", "alpha", "b", "failures", "missing_count", "n", "passes", "total")

    def __init__(self, b: float, readings: Iterable[float | None] = (), *, alpha: float = ALPHA) -> None:
        self.b = b
        self.alpha = check_alpha(alpha)
        self.n = self.passes = self.failures = self.missing_count = 0
        self.total = 0.0
        # No finite sample can certify b = 1, so that case needs no e-process.
        self._for = EProcess(b) if b < 1 else None
        self._against = EProcess(1 - b) if b < 1 else None
        for x in readings:
            self.add_reading(x)

    def add_reading(self, x: float | None) -> None:
        """Add the reading `x`, or a missing reading if it is None."""
        if x is None:
            self.missing_count += 1
        else:
            self.n += 1
            self.total += x
            self.passes += x == 1
            self.failures += x == 0
        if self._for and self._against:
            self._for.add_reading(0.0 if x is None else x)
            self._against.add_reading(0.0 if x is None else 1 - x)

    @property
    def certifiable(self) -> bool:
        return self._for is not None

    @property
    def is_binary(self) -> bool:
        return self.passes + self.failures == self.n

    @property
    def e_met(self) -> float:
        return self._for.e if self._for else float(self.passes == self.n)

    @property
    def e_not(self) -> float:
        if self._against:
            return self._against.e
        return 1.0 if self.passes == self.n else 1 / self.alpha

    @property
    def verdict(self) -> Verdict:
        if self._against.is_significant(self.alpha) if self._against else self.passes < self.n:
            return "refuted"
        return "certified" if self._for and self._for.is_significant(self.alpha) else "undetermined"

    @property
    def level(self) -> int:
        """Progress toward a certificate, from 0 to `LEVELS`, in equal steps of log E."""
        log_e = self._for.log_e if self._for else 0.0
        return sum(reaches_threshold(log_e, self.alpha, k / LEVELS) for k in range(1, LEVELS + 1))

    @property
    def p_bar_met(self) -> float:
        """The posterior probability that the bar is met, for display only. With no readings it is the prior."""
        if not (self._for and self._against):
            return 0.0
        if self.is_binary:
            return compute_probability_above(self.b, self.passes, self.failures)
        prior = 2 / pi * acos(sqrt(self.b))
        met, unmet = self._for.log_e, self._against.log_e
        max_log = max(met, unmet)
        weight = prior * exp(met - max_log)
        return weight / (weight + (1 - prior) * exp(unmet - max_log))

    @property
    def more_needed(self) -> int | None:
        """The fewest additional perfect readings that would certify the bar."""
        return self._for.estimate_needed_best_case(self.alpha) if self._for else None

    @property
    def more_at_pace(self) -> int | None:
        return self._for.estimate_needed_at_current_rate(self.alpha) if self._for else None

    def count_readings_to_certify(self, limit: int) -> int:
        """Return the fewest additional readings that could certify the bar, capped at `limit`."""
        needed = self._for.estimate_needed_best_case(self.alpha, limit) if self._for else None
        return limit if needed is None else needed
