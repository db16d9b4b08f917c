"""Paired comparison of two versions on the same pins."""

from collections import Counter
from collections.abc import Iterable

from whip.errors import WhipError
from whip.stats.betting import EProcess
from whip.stats.posterior import compute_probability_above


def compute_p_better(wins: int, losses: int) -> float:
    """Return the posterior probability that the candidate wins more often than it loses. Ties are ignored."""
    return compute_probability_above(0.5, wins, losses)


def compute_sign(difference: float) -> float:
    """Return -1, 0 or 1: the paired difference for a gauge that has no range."""
    return float((difference > 0) - (difference < 0))


class PairedDifferences:
    """The differences d = candidate's x - baseline's x, one per pin and each in [-1, 1], with tests of their mean."""

    __slots__ = ("_differences",)

    def __init__(self, differences: Iterable[float] = ()) -> None:
        self._differences = Counter(differences)

    @property
    def n(self) -> int:
        return self._differences.total()

    @property
    def wins(self) -> int:
        return sum(count for d, count in self._differences.items() if d > 0)

    @property
    def losses(self) -> int:
        return sum(count for d, count in self._differences.items() if d < 0)

    @property
    def ties(self) -> int:
        return self._differences[0.0]

    @property
    def p_better(self) -> float:
        return compute_p_better(self.wins, self.losses)

    def build_superiority_test(self) -> EProcess:
        return self._build_e_process(0.5, 1)

    def build_inferiority_test(self) -> EProcess:
        return self._build_e_process(0.5, -1)

    def build_non_inferiority_test(self, margin: float) -> EProcess:
        """Return the e-process for the hypothesis that the mean of d exceeds -`margin`."""
        if not 0 <= margin < 1:
            raise WhipError(f"a margin is a fraction of the gauge's range, from 0 to below 1, not {margin:g}")
        return self._build_e_process((1 - margin) / 2, 1)

    def _build_e_process(self, b: float, direction: int) -> EProcess:
        process = EProcess(b)
        for d, count in self._differences.items():
            process.add_reading((1 + direction * d) / 2, count)
        return process
