"""The built-in `std.` gauges, which measure a run and its child runs."""

from msgspec import Struct

from whip.history.run_tree import RunTree
from whip.scoring.readings import Reading, Scale

BUILTIN_GAUGES = {
    "std.latency": Scale(lower_is_better=True),
    "std.tokens": Scale(lower_is_better=True),
    "std.spend": Scale(lower_is_better=True),
    "std.cache_hit": Scale(bounds=(0.0, 1.0)),
}
_LATENCY_TOLERANCE_MS = 20.0
"""Latencies that differ by at most this are a tie: disk waits and machine load cause that much noise."""
_UNKNOWN_USAGE = Reading("missing", reason="a model call did not report its usage, or its model has no price")
_NO_TOKENS = Reading("skipped", reason="no tokens were sent to a model")
_ZERO = Reading("scored", score=0)
_NO_USAGE_READINGS = {"std.tokens": _ZERO, "std.spend": _ZERO, "std.cache_hit": _NO_TOKENS}


class RunMetrics(Struct, frozen=True, array_like=True, gc=False):
    """The latency and model usage of a run tree. None means unknown, not zero."""

    latency: float
    tokens: float | None = 0
    spend: float | None = 0
    cache_hit: float | None = None
    fixture: bool = False

    def get_reading(self, gauge: str) -> Reading:
        value: float | None = getattr(self, gauge.removeprefix("std."))
        if value is not None:
            return Reading("scored", score=value, fixture=self.fixture)
        return _NO_TOKENS if gauge == "std.cache_hit" and self.tokens is not None else _UNKNOWN_USAGE

    def get_readings(self) -> dict[str, Reading]:
        if self.tokens == 0 and self.spend == 0 and not self.fixture:
            return {"std.latency": Reading("scored", score=self.latency), **_NO_USAGE_READINGS}
        return {gauge: self.get_reading(gauge) for gauge in BUILTIN_GAUGES}


def measure_run(run_tree: RunTree) -> RunMetrics:
    input_tokens = output_tokens = cached_tokens = 0
    spend = 0.0
    tokens_known = spend_known = True
    fixture = False
    for effect in run_tree.list_metered_effects():
        usage = effect.outcome.usage if effect.outcome else None
        if usage is None:
            tokens_known = spend_known = False  # An interrupted model call may still have been billed.
            continue
        fixture |= usage.fixture
        tokens_known &= usage.input_tokens is not None and usage.output_tokens is not None
        spend_known &= usage.spend is not None
        input_tokens += usage.input_tokens or 0
        output_tokens += usage.output_tokens or 0
        cached_tokens += usage.cache_read_tokens
        spend += usage.spend or 0
    return RunMetrics(
        run_tree.latency_ms,
        input_tokens + output_tokens if tokens_known else None,
        spend if spend_known else None,
        min(1.0, cached_tokens / input_tokens) if tokens_known and input_tokens else None,
        fixture,
    )


def compare_readings(gauge: str, scale: Scale, before: Reading, after: Reading) -> float | None:
    """Return `scale.find_winner(before, after)`, or 0 if `gauge` is `std.latency` and both are within tolerance."""
    old, new = before.score, after.score
    if gauge == "std.latency" and old is not None and new is not None and abs(new - old) <= _LATENCY_TOLERANCE_MS:
        return 0.0
    return scale.find_winner(before, after)
