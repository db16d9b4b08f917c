"""The e-process E(x, b), which measures the evidence that the mean of readings in [0, 1] exceeds b.

E is the average of 16 betting martingales, each of which stakes a fixed fraction on every reading. If the true mean
is at most b, E is a supermartingale, so by Ville's inequality it reaches 1/alpha with probability at most alpha,
however often it is checked. The martingales are stored as logarithms.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import acos, cos, exp, inf, log, sqrt
from operator import add

from whip.errors import WhipError

ALPHA = 0.05
MARTINGALE_COUNT = 16
TOLERANCE = 1e-9
MAX_ADDITIONAL_READINGS = 10_000
"""The upper limit of the search for the number of additional readings needed."""
_MAX_LOG = 700.0  # Beyond this `exp` overflows, and JSON has no infinity.


def check_alpha(alpha: float) -> float:
    if not 0 < alpha < 1:
        raise WhipError(f"alpha is the risk of a wrong verdict, so it must lie between 0 and 1, not {alpha:g}")
    return alpha


def reaches_threshold(log_e: float, alpha: float, exponent: float = 1.0) -> bool:
    """Return whether E >= (1/alpha) ** exponent, where `log_e` is log E."""
    return log_e >= -log(alpha) * exponent - TOLERANCE


@lru_cache(maxsize=256)
def _compute_reserves(b: float) -> tuple[float, ...]:
    """Return the fraction of capital that each betting martingale of an `EProcess` with threshold `b` does not stake.

    The first fraction is 0.
    """
    angle = acos(sqrt(b))
    return (0.0, *((1 - cos(j / MARTINGALE_COUNT * angle) ** 2) / (1 - b) for j in range(1, MARTINGALE_COUNT)))


@lru_cache(maxsize=1024)
def _compute_log_factors(x: float, b: float) -> tuple[float, ...]:
    factors = (u + (1 - u) * x / b for u in _compute_reserves(b))
    return tuple(log(factor) if factor > 0 else -inf for factor in factors)


def _compute_log_mean(logs: list[float]) -> float:
    max_log = max(logs)
    return max_log + log(sum([exp(value - max_log) for value in logs]) / MARTINGALE_COUNT)


class EProcess:
    """An e-process: sequential evidence E that the mean of readings in [0, 1] exceeds `b`, for 0 < b < 1."""

    __slots__ = ("_logs", "b", "n")

    def __init__(self, b: float, readings: Iterable[float] = ()) -> None:
        self.b = b
        self.n = 0
        self._logs = [0.0] * MARTINGALE_COUNT
        for x in readings:
            self.add_reading(x)

    def add_reading(self, x: float, count: int = 1) -> None:
        if not count:
            return
        factors = _compute_log_factors(x, self.b)
        steps = factors if count == 1 else [count * factor for factor in factors]
        self._logs = list(map(add, self._logs, steps, strict=True))
        self.n += count

    @property
    def log_e(self) -> float:
        return _compute_log_mean(self._logs)

    @property
    def e(self) -> float:
        return exp(min(self.log_e, _MAX_LOG))

    def is_significant(self, alpha: float = ALPHA) -> bool:
        # The largest term bounds the mean, so most calls need no exponential.
        return reaches_threshold(max(self._logs), alpha) and reaches_threshold(self.log_e, alpha)

    def estimate_needed_best_case(self, alpha: float = ALPHA, limit: int = MAX_ADDITIONAL_READINGS) -> int | None:
        """Return the fewest additional perfect readings that make E significant, or None if over `limit`."""
        gains = _compute_log_factors(1.0, self.b)
        return _find_min_count(
            lambda k: [current + k * gain for current, gain in zip(self._logs, gains, strict=True)], alpha, limit
        )

    def estimate_needed_at_current_rate(self, alpha: float = ALPHA) -> int | None:
        """Return the additional readings needed for significance at the observed growth rate of E, if any suffice."""
        return (
            _find_min_count(lambda k: [current * (1 + k / self.n) for current in self._logs], alpha) if self.n else None
        )


def _find_min_count(
    logs_after: Callable[[int], list[float]], alpha: float, limit: int = MAX_ADDITIONAL_READINGS
) -> int | None:
    """Return the least k <= `limit` at which E is significant. E is convex in k, so bisection is valid."""

    def is_sufficient(k: int) -> bool:
        return reaches_threshold(_compute_log_mean(logs_after(k)), alpha)

    if is_sufficient(0):
        return 0
    return bisect_left(range(limit), True, key=is_sufficient) if is_sufficient(limit) else None
