"""Formats the result of `whip suppose`."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from msgspec import UNSET

from whip.experiments.case_result import UNFINISHED, Case, Estimate, HeldRequest
from whip.experiments.suppose import Comparison, Supposition
from whip.receipts.repository import VERSION_DIGITS
from whip.report.changes import Change, count_common_prefix, find_changes
from whip.report.terminal.formatting import (
    format_call,
    format_count,
    format_duration,
    format_json,
    format_list,
    truncate_text,
)
from whip.scoring.builtin_gauges import BUILTIN_GAUGES, compare_readings
from whip.scoring.readings import Reading, Scale

_MAX_DETAILED_CASES = 20
_MAX_ITEMS = 10
_NOTABLE_MS = 100


def format_probability(probability: float) -> str:
    """Format `probability` with a relation, such as `=40%` or `>99%`, so that it never rounds to 0% or 100%."""
    return f"={probability:.0%}" if 0.005 < probability < 0.995 else ">99%" if probability > 0.5 else "<1%"


def format_gauge_value(gauge: str, value: float | None) -> str:
    if value is None:
        return "-"
    if gauge == "std.latency":
        return format_duration(value)
    return f"${value:.4g}" if gauge == "std.spend" else f"{value:,.0f}" if gauge == "std.tokens" else f"{value:.4f}"


def format_cost(calls: int, spend: float) -> str:
    return format_count(calls, "model call") + (f" for ${spend:.4g}" if spend else "")


def flatten_reason(reason: str | None) -> str:
    return (reason or "").replace("\nhint: ", "; ")


def format_estimate(estimate: Estimate) -> str:
    line = (
        f"dry run: about {format_count(estimate.calls, 'model call')} "
        f"for {format_count(estimate.cases, 'regeneration')}"
    )
    if (estimate.most_calls, estimate.most_cases) != (estimate.calls, estimate.cases):
        line += f" if all pass, and {estimate.most_calls:,} for {estimate.most_cases:,} if every pin is sampled"
    return line


def format_suppose_warnings(result: Supposition) -> Iterator[str]:
    degraded = ((case.mode_reason, case.scenario) for case in result.cases if case.degraded)
    for reason, names in _group_by_message(degraded).items():
        yield f"{format_list(names, 3)} DEGRADED TO INPUT REPLAY: {reason}"


def format_supposition(result: Supposition, *, one_by_one: bool) -> Iterator[str]:
    shown = {
        name: comparison
        for name, comparison in result.gauges.items()
        if name not in BUILTIN_GAUGES or _is_notable(name, comparison)
    }
    if len(result.cases) == 1 or (one_by_one and len(result.cases) <= _MAX_DETAILED_CASES):
        for case in result.cases:
            yield from _format_case(case, shown)
    else:
        yield from _format_summary(result, shown)
    if shared_count := sum(case.shared_calls for case in result.cases):
        yield f"  · {format_count(shared_count, 'model call')} took the answer of an earlier equal request on its pin"
    if shared_count or any(case.model_calls for case in result.cases):
        yield "  · a model call was re-executed, so chance alone can move a reading: `whip gate` reruns both versions"
    if any(comparison.fixture for comparison in shown.values()):
        yield "  · readings on the fixture model never count toward a verdict"
    if any(comparison.selected_for_failing for comparison in shown.values()):
        yield "  · P(better) omits pins selected for failing, which any rerun tends to improve: use `whip gate` on them"
    if result.unfinished:
        yield f"  · paused with {format_count(result.unfinished, 'case')} to go"
    usage = f" · {format_cost(result.model_calls, result.spend)}" if result.model_calls else ""
    yield f"  · recorded -> regen under {result.program} (version {result.version[:VERSION_DIGITS]}){usage}"


def _is_notable(gauge: str, comparison: Comparison) -> bool:
    if gauge == "std.latency":
        return abs(comparison.mean_difference or 0) >= _NOTABLE_MS
    return bool(comparison.before or comparison.after)


def _format_comparison(gauge: str, comparison: Comparison) -> str:
    text = f"N={format_count(comparison.pairs, 'pair')}"
    if comparison.p_better is not None:
        text = f"P(better){format_probability(comparison.p_better)} · {text}"
    if comparison.pairs > 1:
        difference = comparison.mean_difference
        suffix = "" if difference is None else f", mean {_format_difference(gauge, difference)}"
        text += f" ({comparison.wins:,} better, {comparison.losses:,} worse, {comparison.ties:,} tied{suffix})"
    return text


def _format_difference(gauge: str, difference: float) -> str:
    """Format `difference` with its sign, and with significant digits if the precision of `gauge` would show zero."""
    magnitude = format_gauge_value(gauge, abs(difference))
    if difference and magnitude == format_gauge_value(gauge, 0):
        return f"{difference:+.2g}"
    return f"{'-' if difference < 0 else '+'}{magnitude}"


def _format_means(gauge: str, comparison: Comparison) -> str:
    before, after = (format_gauge_value(gauge, mean) for mean in (comparison.before, comparison.after))
    return f"{before} -> {after}" + " (rounded)" * bool(before == after and comparison.mean_difference)


# One case


def _format_case(case: Case, gauges: dict[str, Comparison]) -> Iterator[str]:
    yield f"suppose `{case.scenario}` ({case.mode})"
    if case.status != "completed":
        yield f"  {case.status}: {flatten_reason(case.reason)}".removesuffix(": ")
    for name, comparison in gauges.items() if case.status not in UNFINISHED else ():
        before, after = case.recorded_readings[name], case.readings[name]
        if after.informative:
            values = (
                f"{_format_reading(name, comparison.scale, before)} -> {_format_reading(name, comparison.scale, after)}"
            )
            tick = {True: "" if case.unexercised else " ✓", False: " ✗", None: ""}[comparison.scale.is_passing(after)]
            yield f"  {name}: {values}{tick}{' (fixture)' * after.fixture} · {_format_comparison(name, comparison)}"
            if after.reason and after.status == "scored":
                yield f"    {truncate_text(after.reason, 300)}"
            if before.status == "error":
                yield f"    the recording has no reading: {before.reason}"
        else:
            yield f"  {name}: {after.status}: {after.reason}"
    if case.status not in UNFINISHED:
        changes = _format_changes(case)
        yield from (f"  · changed: {change}" for change in changes[:_MAX_ITEMS])
        if len(changes) > _MAX_ITEMS:
            yield f"  · and {format_count(len(changes) - _MAX_ITEMS, 'more change')}"
    yield (
        f"  · replay: {case.mode}: {format_count(case.events_replayed, 'event')} "
        f"replayed, {format_count(case.refires, 'refire')}"
    )
    if case.mode_reason:
        yield f"  · {_format_mode_reason(case.mode_reason)}"
    if case.unexercised:
        yield f"  · {_format_unexercised(', '.join(case.unexercised))}"
    yield from (f"  · held: {_format_held_request(held)} was not executed" for held in case.held[:_MAX_ITEMS])
    if len(case.held) > _MAX_ITEMS:
        yield f"  · and {len(case.held) - _MAX_ITEMS:,} more were held"
    if case.reused_from:
        yield "  · reused the regeneration that this version already had (--again makes a new one)"


def _format_reading(gauge: str, scale: Scale, reading: Reading) -> str:
    value = scale.get_value(reading)
    return reading.status if value is None else format_gauge_value(gauge, value)


def _format_mode_reason(reason: str) -> str:
    return "input-replay because " + "it was " * reason.startswith(("edited", "asked")) + reason


def _format_unexercised(edits: str) -> str:
    return f"not exercised in the replayed prefix: {edits}. This counts toward no verdict; --from-start re-executes it"


def _format_held_request(held: HeldRequest) -> str:
    if held.kind == "exec.command":
        return f"exec {format_json(' '.join(held.args['argv']))}"
    return "emit signal " * (held.kind == "signal.emit") + format_call(held.target, held.args)


def _format_changes(case: Case) -> list[str]:
    if case.recorded_status == "waiting" and case.status != "failed":  # The recording has no result to compare.
        return []
    if case.status != case.recorded_status:
        return [f"{case.recorded_status} -> {case.status}" + (f": {format_json(case.result)}" if case.result else "")]
    return list(map(_format_change, islice(find_changes("result", case.recorded_result, case.result), 1000)))


def _format_change(change: Change) -> str:
    old, new = change.a, change.b
    if isinstance(old, str) and isinstance(new, str) and (skip := count_common_prefix(old, new) - 20) > 20:
        old, new = f"…{old[skip:]}", f"…{new[skip:]}"  # Otherwise truncation would hide the difference.
    return f"{change.path}: {' -> '.join('absent' if value is UNSET else format_json(value) for value in (old, new))}"


# Many cases


def _format_summary(result: Supposition, gauges: dict[str, Comparison]) -> Iterator[str]:
    cases = result.cases
    modes = Counter(case.mode for case in cases)
    yield f"suppose {format_count(len(cases), 'pin')}" + (f" ({_format_counter(modes)})" if modes else "")
    finished = [case for case in cases if case.status not in UNFINISHED]
    for name, comparison in gauges.items():
        means = f"{_format_means(name, comparison)} · {_format_comparison(name, comparison)}"
        yield f"  {name}: {means if comparison.pairs else 'no pairs'}"
        if name not in BUILTIN_GAUGES:
            yield from _format_gauge_changes(name, comparison.scale, finished)
    changed = sum(bool(_format_changes(case)) for case in finished)
    yield f"  · the result changed in {changed:,} of {len(finished):,}"
    failures = (
        (f"{c.status}: {flatten_reason(c.reason)}", c.scenario) for c in cases if c.status in (*UNFINISHED, "failed")
    )
    yield from format_groups(failures, "  · ")
    replayed, refires = sum(case.events_replayed for case in cases), sum(case.refires for case in cases)
    yield f"  · replay: {format_count(replayed, 'event')} replayed, {format_count(refires, 'refire')}"
    reasons = ((_format_mode_reason(case.mode_reason), case.scenario) for case in cases if case.mode_reason)
    yield from format_groups(reasons, "  · ")
    edits = ((_format_unexercised(", ".join(case.unexercised)), case.scenario) for case in cases if case.unexercised)
    yield from format_groups(edits, "  · ")
    if held := Counter(request.target for case in cases for request in case.held):
        yield f"  · held, and not executed: {_format_counter(held)}"
    if reused := sum(bool(case.reused_from) for case in cases):
        yield f"  · reused {format_count(reused, 'regeneration')} that this version already had"


def _format_gauge_changes(gauge: str, scale: Scale, cases: list[Case]) -> Iterator[str]:
    changed = [case for case in cases if case.readings[gauge] != case.recorded_readings[gauge]]
    winners = [compare_readings(gauge, scale, case.recorded_readings[gauge], case.readings[gauge]) for case in changed]
    for side, word in ((-1, "worse"), (1, "better")):
        matching = [case for case, won in zip(changed, winners, strict=True) if won == side]
        for case in matching[: _MAX_ITEMS if side < 0 else 3]:
            reason = case.readings[gauge].reason or next(iter(_format_changes(case)), "the same result")
            yield f"    {word}: {case.scenario}: {truncate_text(reason, 160)}"
        if (more := len(matching) - (_MAX_ITEMS if side < 0 else 3)) > 0:
            yield f"    and {more:,} more {word}"
    uninformative = ((case.readings[gauge], case) for case in cases if not case.readings[gauge].informative)
    yield from format_groups(((f"{r.status}: {r.reason}", case.scenario) for r, case in uninformative), "    ")


def _format_counter(counter: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counter.most_common())


def _group_by_message(pairs: Iterator[tuple[str | None, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for text, name in pairs:
        names.setdefault(text or "", []).append(name)
    return names


def format_groups(pairs: Iterator[tuple[str, str]], indent: str) -> Iterator[str]:
    """Yield one line per distinct message in `pairs` of message and pin name, with the names of its pins."""
    names = _group_by_message(pairs)
    for text, members in islice(names.items(), 5):
        yield f"{indent}{text} ({format_list(members, 3)})"
    if more := sum(len(members) for members in islice(names.values(), 5, None)):
        yield f"{indent}and {more:,} more: --json has them all"
