"""Decides the outcome of a tool request that contains a surrogate.

No real system knows a surrogate, so executing such a request would score a failed lookup as the program's fault.
"""

from whip.errors import BlockedError
from whip.history.effects import EffectRequest, describe_request
from whip.loader.dependencies.keys import select_portable_reads
from whip.pins.model import Pin, RecordedEffect
from whip.program.components import get_request_component
from whip.runtime.executable_program import ExecutableProgram


def contains_surrogate(pin: Pin, request: EffectRequest) -> bool:
    redaction = pin.recording.redaction
    return redaction is not None and redaction.contains_surrogate(request)


def is_reusable_lookup(pin: Pin, recorded: RecordedEffect, workflow: str, program: ExecutableProgram) -> bool:
    """Return whether `recorded` is a call with redacted arguments whose recorded outcome `program` may reuse.

    The tool must have the same code and files in `workflow`. Databases and the environment are ignored: they are not
    expected to match production's.
    """
    request, outcome = recorded.effect.request, recorded.effect.outcome
    if not contains_surrogate(pin, request):
        return False
    recorded_hash = pin.recording.executors.get(get_request_component(recorded.workflow, request) or "")
    if recorded_hash and recorded_hash != program.get_component_hash(get_request_component(workflow, request) or ""):
        return False
    return not (outcome and program.loaded.files.find_changed_paths(select_portable_reads(outcome.reads)))


def build_surrogate_error(request: EffectRequest) -> BlockedError:
    return BlockedError(
        f"{describe_request(request)} contains a surrogate, and the pin has no answer from this version of the tool",
        "pin a run of this version, or pin the original run with --keep-personal-data",
    )
