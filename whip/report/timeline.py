"""Builds the list of a run's rule firings, facts, effects and marks from its events alone."""

from typing import Literal

from msgspec import Struct, structs

from whip.errors import WhipError
from whip.history import events as ev
from whip.history.conversation import Message, build_conversation
from whip.history.effects import EffectRequest, Outcome
from whip.history.ids import derive_child_run_id
from whip.history.model_exchanges import is_chat_request, read_reply
from whip.pins.capture import read_recorded_log
from whip.pins.model import Pin, RecordedLog, fold_log
from whip.report.terminal.conversation import wrap_arguments
from whip.report.terminal.formatting import format_call, format_json
from whip.report.terminal.runs import format_request
from whip.schema.types import Json
from whip.store.log import Log

type StepKind = Literal["rule", "fact", "effect", "mark", "signal", "note", "end"]


class Step(Struct, frozen=True, omit_defaults=True, gc=False):
    kind: StepKind
    text: str
    value: str = ""
    status: str = ""
    """The status of an effect, or the run's final status in an "end" step."""
    world: Literal["", "held", "executed"] = ""
    """Whether an outward effect was held or executed. Empty for any other step."""
    source: ev.OutcomeSource = ""
    depth: int = 0
    """The nesting depth of the child run, or 0 for the root run."""


class Timeline(Struct, omit_defaults=True):
    steps: list[Step] = []
    cut: int = 0
    """The number of steps in the prefix."""
    input: Json = None
    status: str = "waiting"
    result: Json = None
    messages: list[Message] = []
    """The conversation, if the run has an agent or a captured model call. The steps show a plain prompt in full."""


def read_stored_log(log: Log, run: str, pin: Pin | None = None) -> RecordedLog:
    """Read the commits of `run` and its children. For a regeneration, prepend the prefix of `pin`."""
    stored = read_recorded_log(log, run)
    started = stored.commits[0].events[0] if stored.commits else None
    if not isinstance(started, ev.RunStarted) or not (origin := started.origin) or not origin.cut_seq:
        return stored
    if pin is None or pin.header.checksum != origin.checksum:
        raise WhipError(f"{run} continues the pin `{origin.scenario}`, which was deleted or replaced")
    seq, recorded = 0, pin.recording.log
    prefix = [commit for commit in recorded.commits if (seq := seq + len(commit.events)) <= origin.cut_seq]
    invoked = [event.effect for commit in prefix for event in commit.events if type(event) is ev.EffectRequested]
    children = {key: recorded.children[key] for key in invoked if key in recorded.children}
    restarted = {key: read_recorded_log(log, derive_child_run_id(run, key)) for key in children}
    children |= {key: child for key, child in restarted.items() if child.commits}
    return RecordedLog(prefix + stored.commits, children | stored.children)


def build_timeline(
    log: RecordedLog, cut_seq: int | None = None, max_length: int | None = None, depth: int = 0
) -> Timeline:
    """Build the timeline of `log`, truncating values to `max_length`. Pass `cut_seq` only for a pin's recording."""
    timeline, seq, is_live, firing = Timeline(), 0, True, ""
    steps, step_indexes, requests = timeline.steps, dict[str, int](), dict[str, EffectRequest]()

    def update_effect(effect: str, **changes: str) -> None:
        if (index := step_indexes.get(effect)) is not None and steps[index].status in ("pending", "unknown"):
            steps[index] = structs.replace(steps[index], **changes)

    for commit in log.commits:
        for event in commit.events:
            match event:
                case ev.RuleCommitted() if event.firing != firing:
                    firing = event.firing
                    steps.append(Step("rule", event.rule, depth=depth))
                case ev.FactRecorded():
                    steps.append(Step("fact", event.name, format_json(event.value, max_length), depth=depth))
                case ev.EffectRequested():
                    step_indexes[event.effect], requests[event.effect] = len(steps), event.request
                    step = Step("effect", format_request(event.request, max_length), status="pending", depth=depth)
                    handling = ("executed" if is_live else "held") if event.outward else ""
                    steps.append(structs.replace(step, world=handling))
                    if child := log.children.get(event.effect):
                        steps += build_timeline(child, max_length=max_length, depth=depth + 1).steps
                case ev.EffectCompleted():
                    value = _format_value(requests.get(event.effect), event.value, max_length)
                    update_effect(event.effect, status="completed", value=value, source=event.source)
                case ev.EffectFailed():
                    update_effect(event.effect, status="failed", value=event.failure.reason, source=event.source)
                case ev.EffectTimedOut():
                    update_effect(event.effect, status="timed out")
                case ev.EffectCancelled():
                    update_effect(event.effect, status="cancelled")
                case ev.EffectUnknown():
                    update_effect(event.effect, status="unknown")
                case ev.RunStarted():
                    timeline.input, timeline.cut, is_live, firing = event.input, len(steps), event.mode == "live", ""
                case ev.RunCompleted():
                    timeline.status, timeline.result = "completed", event.result
                    steps.append(
                        Step("end", "completed", format_json(event.result, max_length), timeline.status, depth=depth)
                    )
                case ev.RunFailed() | ev.RunCancelled():
                    timeline.status = "failed" if isinstance(event, ev.RunFailed) else "cancelled"
                    steps.append(Step("end", timeline.status, event.reason, timeline.status, depth=depth))
                case ev.MarkReached():
                    steps.append(Step("mark", event.mark, depth=depth))
                case ev.SignalReceived():
                    steps.append(Step("signal", event.name, format_json(event.data, max_length), depth=depth))
                case ev.DiagnosticNoted():
                    steps.append(Step("note", event.code, event.message, depth=depth))
        seq += len(commit.events)
        if seq == cut_seq:
            timeline.cut = len(steps)
    if depth == 0 and has_chat_request(log):
        timeline.messages = build_conversation(fold_log("", log)[1]).messages
    return timeline


def has_chat_request(log: RecordedLog) -> bool:
    """Return whether the run of `log`, one of its tools or one of its children sent messages to a model."""
    for commit in log.commits:
        for event in commit.events:
            if getattr(event, "calls", ()) or (type(event) is ev.EffectRequested and is_chat_request(event.request)):
                return True
    return any(map(has_chat_request, log.children.values()))


def _format_value(request: EffectRequest | None, value: Json, max_length: int | None) -> str:
    """Format the result `value` of `request`. A captured response is reduced to its reply, since its ids vary."""
    if request is None or request.kind != "model.call" or not is_chat_request(request):
        return "" if value is None else format_json(value, max_length)
    reply = read_reply(request, Outcome(value))
    calls = (format_call(call["name"], wrap_arguments(call["args"]), max_length) for call in reply["calls"])
    return ", ".join([*[format_json(reply["content"], max_length)] * bool(reply["content"]), *calls])
