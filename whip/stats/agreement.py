"""Measures of agreement between a judge and reviewers, over weighted observations."""

from collections.abc import Sequence
from math import fsum, sqrt
from statistics import NormalDist

from msgspec import Struct

CONFIDENCE = 0.95


class Rate(Struct, frozen=True):
    """A proportion with its Wilson interval at `CONFIDENCE`."""

    value: float
    low: float
    high: float


def estimate_rate(event_weights: Sequence[float], other_weights: Sequence[float]) -> Rate | None:
    """Return the weighted proportion of observations that are events, with its interval, or None if there are none.

    Each sequence has one weight per observation. Unequal weights widen the interval.
    """
    if not (weights := [*event_weights, *other_weights]):
        return None
    total, z = fsum(weights), NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    value, effective_count = fsum(event_weights) / total, total**2 / fsum(weight**2 for weight in weights)
    shrinkage = z**2 / effective_count
    center = (value + shrinkage / 2) / (1 + shrinkage)
    radius = sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4) / (1 + shrinkage)
    return Rate(value, center - radius if event_weights else 0.0, center + radius if other_weights else 1.0)


def compute_kappa(both_passed: float, misses: float, false_alarms: float, both_failed: float) -> float | None:
    """Return Cohen's kappa for judge and reviewers from their confusion matrix, or None if all verdicts are equal."""
    chance_disagreement = (both_passed + misses) * (misses + both_failed)
    chance_disagreement += (both_passed + false_alarms) * (false_alarms + both_failed)
    if not chance_disagreement:
        return None
    return 2 * (both_passed * both_failed - misses * false_alarms) / chance_disagreement
