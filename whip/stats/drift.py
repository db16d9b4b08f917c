"""Shiryaev-Roberts change detection for a certified bar, tuned to detect tripled odds of failure."""

from collections.abc import Iterable

from msgspec import Struct

RUNS_TO_FALSE_FLAG = 10_000
"""A lower bound on the mean number of runs before a false flag, while the bar holds."""
_MAX_STATISTIC = 1e300  # A long series of failures would otherwise overflow to infinity, which JSON cannot represent.


class Drift(Struct, frozen=True):
    r: float = 0.0
    n: int = 0
    flagged_at: int | None = None
    """The number of readings at which `r` first reached the threshold. Later readings do not reset it."""


def detect_drift(readings: Iterable[float], b: float, *, gauge_count: int = 1) -> Drift:
    """Test whether the mean of `readings`, in run start order, has dropped below `b` (a Shiryaev-Roberts statistic).

    The alarm threshold is multiplied by `gauge_count`, so that monitoring more gauges adds no false alarms.
    """
    threshold = RUNS_TO_FALSE_FLAG * gauge_count
    r, n, flagged_at = 0.0, 0, None
    for n, x in enumerate(readings, 1):
        r = (r + 1) * (3 - 2 * x) / (3 - 2 * b)
        if r >= threshold:
            flagged_at = flagged_at or n
            r = min(r, _MAX_STATISTIC)
    return Drift(r, n, flagged_at)
