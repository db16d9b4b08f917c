"""Formats runs and their logs, facts and effects."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from whip.history.effects import describe_model_call
from whip.report.terminal.formatting import (
    format_call,
    format_count,
    format_duration,
    format_json,
    format_list,
    format_table,
    format_time,
    truncate_text,
)

if TYPE_CHECKING:
    from whip.history.effects import EffectRequest, Usage
    from whip.runtime.views import EffectView, FactView, LogEntry, Run, RunSummary

_MAX_VALUE_LENGTH = 100  # `--full` and `--json` print whole values.
_MAX_RESULT_LENGTH = 2000
_MAX_REASON_LENGTH = 80
_MAX_PREVIEW_LENGTH = 48
_MAX_EFFECTS = 10
_MAX_BATCH_RUNS = 20
_VERSION_LENGTH = 8


def format_outcome(run: Run) -> Iterator[str]:
    """Yield the status of `run`, its result or what it waits for, and the command that continues it."""
    yield _format_headline(run)
    yield from _format_state(run)


def format_status(run: Run) -> Iterator[str]:
    yield _format_headline(run)
    version = (
        f"version {run.version[:_VERSION_LENGTH]}" if run.version else "no version: its tools changed while it ran"
    )
    yield f"  workflow: {run.workflow} ({version})"
    yield f"  started: {_format_datetime(run.started_at)}"
    for label, names in (("parent", [run.parent] if run.parent else ()), ("children", run.children)):
        if names:
            yield f"  {label}: {format_list(names)}"
    if run.marks:
        yield f"  marks: {format_list(name + f' ×{count}' * (count > 1) for name, count in Counter(run.marks).items())}"
    yield f"  input: {format_json(run.input, _MAX_RESULT_LENGTH)}"
    yield from _format_state(run)


def format_run_line(run: Run) -> str:
    return f"{run.id}  {run.status:<9}  {_summarize_run(run)}".rstrip()


def format_batch(runs: Sequence[Run]) -> Iterator[str]:
    """Yield a line per run and the totals. A large batch omits the `runs` that completed with no false assertion."""
    problem_runs = [run for run in runs if run.status != "completed" or run.false_assertions]
    shown = runs if len(runs) <= _MAX_BATCH_RUNS else problem_runs
    yield from map(format_run_line, shown[:_MAX_BATCH_RUNS])
    if more := len(shown[_MAX_BATCH_RUNS:]):
        yield f"… and {more:,} more like these: `whip runs --status STATUS` lists them"
    counts = [f"{count:,} {status}" for status, count in Counter(run.status for run in runs).most_common()]
    yield f"{format_count(len(runs), 'rehearsal' if runs[0].mode == 'rehearsal' else 'run')}: {', '.join(counts)}"
    if false_count := sum(bool(run.false_assertions) for run in runs):
        yield f"  · {false_count:,} with a false assertion"
    if held := sum(len(run.held) for run in runs):
        yield f"  · {format_count(held, 'outward effect')} held and not executed"


def _summarize_run(run: Run) -> str:
    if run.false_assertions:
        return f"false assertion: {truncate_text(run.false_assertions[0], _MAX_VALUE_LENGTH)}"
    if run.status == "completed":
        return format_json(run.result, _MAX_VALUE_LENGTH)
    return truncate_text(
        run.reason or format_list([_describe_pending(effect) for effect in run.pending], 2), _MAX_VALUE_LENGTH
    )


def _format_headline(run: RunSummary) -> str:
    kind = {"rehearsal": "rehearsal", "regen": "regeneration"}.get(run.mode, "run")
    source = f" of `{run.scenario}`" if run.scenario else ""
    duration = f" in {_format_run_duration(run)}" if run.ended_at and run.status == "completed" else ""
    return f"{kind} {run.id}{source}: {run.status}{duration}"


def _format_state(run: Run) -> Iterator[str]:
    if run.status == "completed":
        yield f"  result: {format_json(run.result, _MAX_RESULT_LENGTH)}"
    if run.error is not None:
        yield f"  error: {format_json(run.error, _MAX_RESULT_LENGTH)}"
    elif run.reason and run.status != "parked":
        reason, has_hint, hint = run.reason.partition("\nhint: ")
        yield f"  reason: {truncate_text(reason, _MAX_RESULT_LENGTH)}"
        yield from [f"  hint: {hint}"] * bool(has_hint)
    yield from (f"  ✗ false assertion: {assertion}" for assertion in run.false_assertions)
    unknown = [effect for effect in run.pending if effect.status == "unknown"]
    waiting = [effect for effect in run.pending if effect.status != "unknown" and not effect.held]
    yield from _format_bullets([f"waits for {_describe_pending(effect)}" for effect in waiting])
    yield from _format_bullets([f"held: {format_request(effect.request)} was not executed" for effect in run.held])
    yield from _format_bullets([f"diagnostic: {truncate_text(text, _MAX_RESULT_LENGTH)}" for text in run.diagnostics])
    yield from _format_bullets(
        [f"unknown: {format_request(effect.request)} may or may not have happened" for effect in unknown]
    )
    if unknown:
        yield f"find out, then: whip resolve {unknown[0].run} --completed | --failed REASON | --retry"
    elif run.status == "parked":
        yield f"  · {run.reason}"
    elif run.status == "waiting" and run.mode == "live":
        if not run.pending and not run.reason:
            yield "  · no rule is ready and nothing is pending, so only a signal can resume it"
        for effect in [effect for effect in run.pending if effect.kind == "signal.wait"][:1]:
            yield f"to answer: whip signal {effect.run} {effect.target} --data JSON"
        if run.reason or any(effect.due_at for effect in run.pending):
            yield "`whip worker` resumes it when it is due"


def _format_bullets(lines: list[str]) -> Iterator[str]:
    yield from (f"  · {line}" for line in lines[:_MAX_EFFECTS])
    if more := len(lines[_MAX_EFFECTS:]):
        yield f"  … and {more:,} more"


def _describe_pending(effect: EffectView) -> str:
    if effect.kind == "timer.wait" and effect.due_at:
        return f"a timer, due {_format_datetime(effect.due_at)}"
    description = f"the signal {effect.target}" if effect.kind == "signal.wait" else format_request(effect.request)
    return f"{description}, until {_format_datetime(effect.due_at)}" if effect.due_at else description


def format_runs(runs: Sequence[RunSummary]) -> Iterator[str]:
    mixed = any(run.mode == "rehearsal" for run in runs)
    rows = [
        (
            run.id,
            run.status,
            run.workflow,
            run.mode if mixed else "",
            run.scenario or "",
            run.version[:_VERSION_LENGTH] if run.version else "none",
            _format_datetime(run.started_at),
            _format_run_duration(run),
            _format_preview(run.input),
            _format_preview(run.result),
            truncate_text(run.reason.partition("\n")[0], _MAX_REASON_LENGTH) if run.reason else "",
        )
        for run in runs
    ]
    header = ("run", "status", "workflow", "mode", "pin", "version", "started", "took", "input", "result", "reason")
    return format_table(header, rows, right=("took",))


def _format_preview(value: Any) -> str:
    """Format the start of `value` on one line. An object is shown as its values, since every run has the same keys."""
    if isinstance(value, dict):
        text = " · ".join(filter(None, map(_format_preview, value.values())))
    else:
        text = "" if value is None else value if isinstance(value, str) else format_json(value, _MAX_PREVIEW_LENGTH)
    return truncate_text(" ".join(text.split(maxsplit=_MAX_PREVIEW_LENGTH)), _MAX_PREVIEW_LENGTH)


def format_facts(facts: Sequence[FactView], *, full: bool) -> Iterator[str]:
    all_live = all(fact.live for fact in facts)
    rows = [
        (
            fact.name,
            "" if all_live else "live" if fact.live else "consumed",
            format_json(fact.value, None if full else _MAX_VALUE_LENGTH),
        )
        for fact in facts
    ]
    return format_table(("fact", "state", "value"), rows)


def format_effects(effects: Sequence[EffectView], run: str, *, full: bool) -> Iterator[str]:
    limit = None if full else _MAX_VALUE_LENGTH
    for effect in effects:
        notes = [f"rule {effect.rule}"] + [f"in {effect.run}"] * (effect.run != run)
        notes += ["held" if effect.held else "outward"] * effect.outward
        notes += [_SOURCES[effect.source]] if effect.source in _SOURCES else []
        notes += [format_count(effect.retries, "retry", "retries")] * bool(effect.retries)
        if effect.settled_at and not effect.source:
            notes.append(format_duration((effect.settled_at - effect.requested_at).total_seconds() * 1000))
        elif effect.due_at and effect.status == "pending":
            notes.append(f"due {_format_datetime(effect.due_at)}")
        notes += _format_usage(effect.usage) if effect.usage else []
        yield f"{effect.status:<9}  {format_request(effect.request, None if full else 40)}"
        if effect.failure:
            reason = effect.failure.reason
            yield f"{'':<9}  ✗ {effect.failure.kind}: {reason if full else truncate_text(reason, _MAX_VALUE_LENGTH)}"
        elif effect.value is not None:
            yield f"{'':<9}  -> {format_json(effect.value, limit)}"
        yield f"{'':<9}  {' · '.join(notes)}"


_SOURCES = {
    "recorded": "answered from the recording",
    "shared": "answer shared with another regeneration",
    "stand_in": "answered by its stand-in",
    "resolved": "resolved",
}


def _format_usage(usage: Usage) -> list[str]:
    if usage.fixture:
        return ["fixture model"]
    notes = [usage.model] * bool(usage.model)
    if usage.input_tokens is not None and usage.output_tokens is not None:
        notes.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out")
    return notes + ([] if usage.spend is None else [f"${usage.spend:.4f}"])


def format_request(request: EffectRequest, limit: int | None = 40) -> str:
    return _format_request_fields(request.kind, request.target, request.args, request.prompt, len(request.items), limit)


def _format_request_fields(
    kind: str, target: str, args: dict[str, Any], prompt: str, item_count: int, limit: int | None
) -> str:
    """Format an effect request in the syntax of the rule language."""
    text_limit = limit and limit * 2
    match kind:
        case "exec.command":
            return f"exec {format_json(' '.join(args.get('argv', ())), text_limit)}"
        case "schema.coerce" if target in ("prompt", "decide"):
            return f"{target} {format_json(prompt, text_limit)}"
        case "agent.tell":
            return f"tell {target} {format_json(prompt, text_limit)}"
        case "agent.step":
            return f"model call of agent {target} ({format_count(len(args.get('messages', ())), 'message')})"
        case "model.call":
            return describe_model_call(args.get("body", {}).get("model", target), args)
        case "timer.wait":
            return f"timer until {args['until']}" if "until" in args else f"timer {args.get('after')}"
        case "signal.wait":
            return f"wait {target}"
        case "each":
            return f"each of {format_count(item_count, 'item')}"
    verb = {"schema.coerce": "coerce ", "workflow.invoke": "invoke ", "signal.emit": "emit signal "}.get(kind, "")
    return verb + format_call(target, args, limit)


def format_log(entries: Sequence[LogEntry], *, full: bool) -> Iterator[str]:
    """Return a table of `entries`. Only the first event of each commit shows the commit's number and time."""
    names: dict[str, str] = {}
    rows, commit = [], 0
    for entry in entries:
        starts_commit, commit = entry.commit != commit, entry.commit
        after = f"+{format_duration((entry.at - entries[0].at).total_seconds() * 1000)}" if starts_commit else ""
        detail = _describe_event(entry.type, entry.data, names, None if full else _MAX_VALUE_LENGTH)
        rows.append((str(entry.seq), str(commit) * starts_commit, after, entry.type, detail))
    return format_table(("seq", "commit", "time", "event", "detail"), rows, right=("seq", "commit", "time"))


def _describe_event(type: str, data: dict[str, Any], names: dict[str, str], limit: int | None) -> str:
    """Describe the event `data` of `type`. `names` maps fact and effect ids to names, and is updated in place."""
    match type:
        case "run.started":
            origin = data.get("origin")
            cut = f" from the pin `{origin['scenario']}` at seq {origin.get('cut_seq', 0)}" if origin else ""
            return f"{data['workflow']}{cut} {format_json(data['input'], limit)}"
        case "rule.committed":
            return str(data["rule"]) + (f" after {data['after'].replace(':', ' ')}" if data.get("after") else "")
        case "fact.recorded":
            names[data["fact"]] = data["name"]
            return f"{data['name']} {format_json(data['value'], limit)}"
        case "fact.consumed":
            return str(names.get(data["fact"], data["fact"]))
        case "mark.reached":
            return str(data["mark"])
        case "effect.requested":
            request = {"target": "", "args": {}, "prompt": "", "items": ()} | data["request"]
            names[data["effect"]] = request["target"] or request["kind"].partition(".")[0]
            parts = request["kind"], request["target"], request["args"], request["prompt"], len(request["items"])
            return _format_request_fields(*parts, limit and 40) + " (outward)" * ("outward" in data)
        case "effect.completed":
            source = f" ({data['source'].replace('_', '-')})" if "source" in data else ""
            value = f" -> {format_json(data['value'], limit)}" if "value" in data else ""
            return f"{names.get(data['effect'], data['effect'])}{value}{source}"
        case "run.completed":
            return format_json(data["result"], limit)
    subject = [names.get(data["effect"], data["effect"])] if "effect" in data else []
    return " ".join(
        subject + [f"{name} {format_json(value, limit)}" for name, value in data.items() if name != "effect"]
    )


def _format_run_duration(run: RunSummary) -> str:
    return format_duration((run.ended_at - run.started_at).total_seconds() * 1000) if run.ended_at else ""


def _format_datetime(time: datetime) -> str:
    return format_time(int(time.timestamp()) * 1_000_000)
