"""Sends signals, cancellations and resolutions to a run.

A message is appended directly to the run's log, so log order decides whether a signal arrived before a deadline.
"""

from msgspec.structs import replace

from whip.config.redaction import redact_secrets
from whip.errors import WhipError, suggest_name
from whip.history import events as ev
from whip.history.run_state import RunState
from whip.runtime.clock import get_time_micros
from whip.runtime.context import RuntimeContext
from whip.runtime.messaging.deduplication import LogSummary
from whip.schema.validation import InvalidValueError, check_size, get_validator
from whip.store.backends.base import ConflictError
from whip.store.log import Stream, Write
from whip.store.tables.runs import RunRow


def send_message(context: RuntimeContext, run_id: str, message: ev.Message) -> str | None:
    """Append `message` to the log of `run_id` and wake its run tree. Return the root's id, or None for a duplicate."""
    store = context.store
    if not isinstance(run_id, str) or not run_id.isprintable() or (row := store.runs.get_run(run_id)) is None:
        raise WhipError(f"there is no run {run_id!r}", "`whip runs` lists them")
    if row.mode == "regen":
        raise WhipError(f"{run_id} is a regeneration: only its pin and its program decide what happens in it")
    if isinstance(message, ev.SignalReceived):
        message = _validate_signal(context, row, message)
    message = redact_secrets(message)  # A duplicate is compared with the stored message.
    summary = context.log_summaries.pop_entry(row) or LogSummary()
    while True:
        try:
            with store.db.transaction():
                summary.apply_commits(store.log.read_commits(run_id, summary.seq))
                if isinstance(message, ev.EffectResolved):
                    is_new = _is_awaited(run_id, RunState.from_commits(store.log.read_commits(run_id)), message)
                else:
                    is_new = summary.is_new(run_id, message)
                if is_new:
                    sent, write = [ev.Commit(max(get_time_micros(), summary.now), [message])], Write()
                    Stream(run_id, summary.seq).append_commits(sent, write)
                    store.log.write_batch([write])
                    store.runs.wake_run(row.root or run_id)
        except ConflictError:
            if store.runs.get_run(run_id) is None:
                raise WhipError(f"run {run_id} has been deleted") from None
            continue  # The run's driver appended a commit first.
        if is_new:
            summary.apply_commits(sent)
            context.notify_listeners()
        context.log_summaries.put_entry(row, summary.seq, summary, summary.size)
        return (row.root or run_id) if is_new else None


def _validate_signal(context: RuntimeContext, row: RunRow, signal: ev.SignalReceived) -> ev.SignalReceived:
    workflow = context.get_compiled_program(row.edition).workflows[row.workflow]
    if (data_type := workflow.get_signal_type(signal.name)) is None:
        declared = workflow.signals
        hint = suggest_name(signal.name, list(declared)) or f"it has: {', '.join(declared) or 'none'}"
        raise WhipError(f"workflow `{row.workflow}` has no signal `{signal.name}`", hint)
    try:
        data = get_validator(data_type)(signal.data)
        check_size([signal.name, data])
    except InvalidValueError as error:
        raise WhipError(f"the data of signal `{signal.name}` is invalid: {error.message}") from None
    return replace(signal, data=data)


def _is_awaited(run_id: str, state: RunState, resolution: ev.EffectResolved) -> bool:
    queued = [received.message for received in state.inbox]
    if resolution.by and any(
        isinstance(other, ev.EffectResolved) and other.effect == resolution.effect for other in queued
    ):
        raise WhipError(f"that effect of {run_id} has been resolved already", "`whip worker` will act on it")
    return resolution.effect in state.effects and state.effects[resolution.effect].outcome is None
