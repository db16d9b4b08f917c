"""Formats the result of `whip suppose --compare-models`."""

from collections.abc import Iterator

from whip.gate.model_comparison import ModelComparison, ModelScore
from whip.gate.net_loss import MARGIN
from whip.report.terminal.formatting import format_count, format_table
from whip.report.terminal.suppose import flatten_reason, format_cost, format_gauge_value, format_groups
from whip.scoring.builtin_gauges import BUILTIN_GAUGES

_SHOWN_BUILTINS = ("std.spend", "std.latency")


def format_model_comparison(result: ModelComparison) -> Iterator[str]:
    first = result.models[0]
    gauges = [*(name for name in first.gauges if name not in BUILTIN_GAUGES), *_SHOWN_BUILTINS]
    yield f"suppose {format_count(result.pins, 'pin')} under {result.program}"
    rows = ([row.model, *(_format_score(name, row.gauges[name]) for name in gauges)] for row in result.models)
    yield from (f"  {line}" for line in format_table(("model", *gauges), rows))
    for row in result.models:
        for label, reasons in (("blocked", row.blocked), ("error", row.errors)):
            groups = ((f"{row.model}: {label}: {flatten_reason(reason)}", pin) for pin, reason in reasons.items())
            yield from format_groups(groups, "  · ")
    yield f"  · each cell is the mean per run, then what is proven against {first.model} (+pairs won -pairs lost)"
    if any(score.verdict == "non-inferior" for row in result.models for score in row.gauges.values()):
        yield f"  · non-inferior: worse by at most {MARGIN:g} of the gauge's range"
    yield f"  · {format_cost(result.model_calls, result.spend)}"


def _format_score(gauge: str, score: ModelScore) -> str:
    mean = format_gauge_value(gauge, score.counts.mean)
    if score.pairs is None or score.counts.mean is None:
        return mean
    return f"{mean} {score.verdict} (+{score.pairs.wins:,} -{score.pairs.losses:,})"
