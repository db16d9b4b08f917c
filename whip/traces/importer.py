"""Saves traces as pins."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import Struct

from whip.loader.program_loader import LoadedProgram
from whip.pins.builder import PinCheck, PinLabels, Pinned, build_pinned, save_pin
from whip.pins.model import Definitions
from whip.pins.repository import PinRepository
from whip.traces.input_mapping import InputMapper
from whip.traces.recording import build_recording, get_trace_run_id
from whip.traces.spans import Trace, UnusableTraceError


class SkippedTrace(Struct, frozen=True):
    trace: str
    location: str
    reason: str


class Imported(Struct):
    pins: list[Pinned] = []
    """The pins of all usable traces, including those that already existed."""
    already: int = 0
    skipped: list[SkippedTrace] = []
    warnings: list[str] = []


def import_traces(
    traces: Sequence[Trace],
    loaded: LoadedProgram,
    mapper: InputMapper,
    repository: PinRepository,
    prefix: str,
    labels: PinLabels,
    check: PinCheck,
    definitions: Definitions,
    progress: Callable[[int, int], None] | None,
) -> Imported:
    """Pin each of `traces` as `prefix-<run>`, unless the workflow of `loaded` has a pin of it under any name."""
    imported, warnings = Imported(), Counter[str]()
    existing = {(header.recorded.run, header.recorded.workflow): header for header in repository.load_headers()}
    for count, trace in enumerate(traces, 1):
        run = get_trace_run_id(trace)
        name = f"{prefix}-{run.removeprefix('ins_')[:12]}"
        try:
            if header := existing.get((run, loaded.workflow.name)):
                imported.pins.append(build_pinned(header))
                imported.already += 1
            elif repository.has_pin(name):
                raise UnusableTraceError(f"the pin `{name}` belongs to another workflow; use another prefix")
            else:
                captured = build_recording(trace, loaded, mapper)
                imported.pins.append(save_pin(repository, name, captured, labels, check, definitions))
                warnings.update(captured.warnings)
        except UnusableTraceError as error:
            imported.skipped.append(SkippedTrace(trace.id, trace.location, str(error)))
        if progress:
            progress(count, len(traces))
    imported.warnings = [f"{count:,} of the new pins: {text}" for text, count in warnings.items()]
    return imported
