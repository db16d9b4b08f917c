"""Normalizes every bar to one hypothesis: the mean of x exceeds b, where x is a reading mapped to [0, 1]."""

from whip.errors import WhipError
from whip.program.spec import Bar

UNIT_RANGE = (0.0, 1.0)
_UNBOUNDED_HINT = (
    "declare the scores' bounds (`range 0 to 10`) or use a quantile bar (`p90 at most 800`): "
    "with no bound, one unseen extreme can overturn any mean"
)


def format_bar(bar: Bar) -> str:
    """Format `bar` as it is written after `expect`."""
    statistic = {"rate": f"P({bar.field})", "mean": "mean", "quantile": f"p{bar.quantile:.15g}"}[bar.statistic]
    return f"{statistic} {bar.direction} {bar.threshold:.15g}"


def normalize_score(score: float, bounds: tuple[float, float]) -> float:
    """Map `score` linearly from `bounds` to [0, 1]."""
    low, high = bounds
    if not low <= score <= high:
        raise WhipError(f"{score:g} is outside the range {low:g} to {high:g}", _UNBOUNDED_HINT)
    return (score - low) / (high - low)


def compute_threshold(bar: Bar, bounds: tuple[float, float] | None = None) -> float:
    """Return the value in (0, 1] that the mean of the normalized readings must exceed to meet `bar`.

    `bounds` is the range of the scores. A threshold of 1 can be refuted but never certified.
    """
    if bar.statistic == "quantile":
        fraction = bar.quantile / 100
        b = fraction if bar.direction == "at most" else 1 - fraction
    else:
        fraction = normalize_score(bar.threshold, bounds or UNIT_RANGE) if bar.statistic == "mean" else bar.threshold
        b = fraction if bar.direction == "at least" else 1 - fraction
    if b <= 0:
        raise WhipError(f"`{format_bar(bar)}` is vacuous: every program meets it")
    return min(b, 1.0)


def normalize_reading(bar: Bar, value: float, bounds: tuple[float, float] | None = None) -> float:
    """Map `value` (a boolean for a rate bar, otherwise a score) to x in [0, 1], where 1 is best."""
    if bar.statistic == "quantile":
        return float(value <= bar.threshold if bar.direction == "at most" else value >= bar.threshold)
    x = normalize_score(value, bounds or UNIT_RANGE) if bar.statistic == "mean" else float(value)
    return x if bar.direction == "at least" else 1 - x
