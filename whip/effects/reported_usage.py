"""Sums and prices a tool's model usage: its captured calls, and what it reports through `ctx.report_usage`."""

from collections.abc import Mapping, Sequence
from typing import Any

from whip.config.models import ModelSettings
from whip.effects.model.prices import build_usage, get_cached_pricing
from whip.effects.model.response import TokenCounts
from whip.history.effects import NestedCall, Usage


def sum_usage(reports: list[dict[str, Any]], calls: Sequence[NestedCall], models: Mapping[str, ModelSettings]) -> Usage:
    parts = _merge_usage([_add_price(Usage(**report), models) for report in reports], calls)

    def sum_field(name: str) -> Any:
        amounts = [amount for part in parts if (amount := getattr(part, name)) is not None]
        return sum(amounts) if amounts else None

    # The spend is unknown unless every part is priced: a partial sum would be mistaken for the total.
    is_priced = all(part.spend is not None for part in parts)
    return Usage(
        model=", ".join(sorted({part.model for part in parts} - {""})),
        input_tokens=sum_field("input_tokens"),
        output_tokens=sum_field("output_tokens"),
        cache_read_tokens=sum_field("cache_read_tokens"),
        cache_write_tokens=sum_field("cache_write_tokens"),
        spend=sum_field("spend") if is_priced else None,
        priced_by=", ".join(sorted({part.priced_by or "tool" for part in parts})) if is_priced else "",
        calls=len(parts),
    )


def _merge_usage(reports: list[Usage], calls: Sequence[NestedCall]) -> list[Usage]:
    """Combine the usage that a tool reported (`reports`) with that of its captured model `calls`, without duplicates.

    A captured call takes precedence over a report of the same call, unless only the report has a price.
    """
    captured = [call.outcome.usage for call in calls if call.outcome.usage]
    model_ids = (*(call.request.provider for call in calls), *(usage.model for usage in captured))

    def is_duplicate(report: Usage) -> bool:
        return report.model.startswith(model_ids) if report.model else bool(calls) and report.input_tokens is not None

    duplicates = list(filter(is_duplicate, reports))
    is_swapped = any(call.outcome.usage and call.outcome.usage.model != call.request.provider for call in calls)
    has_better_price = any(usage.spend is None for usage in captured) and all(r.spend is not None for r in duplicates)
    if duplicates and has_better_price and not is_swapped:
        return reports
    return captured + [report for report in reports if not is_duplicate(report)]


def _add_price(usage: Usage, models: Mapping[str, ModelSettings]) -> Usage:
    if usage.spend is not None or not usage.model:
        return usage
    default_model = ModelSettings("anthropic" if usage.model.startswith("claude") else "openai", usage.model)
    model = next(
        (candidate for candidate in models.values() if usage.model in (candidate.model, candidate.name)), default_model
    )
    tokens = TokenCounts(usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
    return build_usage(model, get_cached_pricing(model), tokens)
