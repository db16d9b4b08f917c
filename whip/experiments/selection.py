"""Selects the pins and the program for an experiment."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from whip.errors import WhipError, suggest_name
from whip.loader.program_loader import LoadedProgram, PreImportCheck, ProgramLoader
from whip.pins.model import PinHeader


def load_program_for_pins(
    loader: ProgramLoader,
    headers: Sequence[PinHeader],
    program: str | Path | None,
    root: str | None = None,
    models: Sequence[str] = (),
    pre_import_check: PreImportCheck = None,
) -> LoadedProgram:
    """Load `program`, else the program in `whip.toml`, else the file that the pins in `headers` came from."""
    if program is None and loader.settings.program is None and headers:
        program, *others = sorted({header.recorded.program for header in headers})
        if others:
            raise WhipError(f"the pins came from {program} and {', '.join(others[:5])}", "choose one with --program")
    workflows = {header.recorded.workflow for header in headers}
    if root is None and len(workflows) == 1:
        with suppress(WhipError):  # The workflow may have been renamed. Any other error is raised again below.
            return loader.load_program(program, root=workflows.pop(), models=models, pre_import_check=pre_import_check)
    return loader.load_program(program, root=root, models=models, pre_import_check=pre_import_check)


def filter_workflow_pins(loaded: LoadedProgram, headers: Sequence[PinHeader]) -> list[PinHeader]:
    """Return the `headers` of `loaded`'s root workflow, including pins recorded before it was renamed."""
    name, declared = loaded.workflow.name, loaded.program.workflows
    files = {loaded.source.path} | {pin.recorded.program for pin in headers if pin.recorded.workflow == name}
    matching = [
        header
        for header in headers
        if header.recorded.workflow == name
        or (header.recorded.workflow not in declared and header.recorded.program in files)
    ]
    workflows = {header.recorded.workflow for header in headers}
    return matching if matching or len(workflows) > 1 or not workflows.isdisjoint(declared) else list(headers)


def select_settle_pins(headers: Sequence[PinHeader], sealed: bool) -> list[PinHeader]:
    """Return the unsealed pins or, if `sealed`, the sealed pins whose input no unsealed pin shares."""
    open_pins = [header for header in headers if not header.sealed]
    if not sealed:
        return open_pins
    seen = {header.input_key for header in open_pins}
    return [header for header in headers if header.sealed and header.input_key not in seen]


def select_suppose_pins(
    headers: list[PinHeader], tags: Sequence[str], *, by_name: bool
) -> tuple[list[PinHeader], list[str]]:
    """Return the pins with one of `tags` (default: all), and notes. Sealed pins are included only if `by_name`."""
    if not headers:
        raise WhipError("there are no pins", "keep a run as one with `whip pin RUN at MARK --as NAME`")
    known = {tag for header in headers for tag in header.tags}
    for tag in tags:
        if tag not in known:
            raise WhipError(f"no pin has the tag `{tag}`", suggest_name(tag, known) or "`whip pins` lists them")
    selected = [header for header in headers if not tags or any(tag in header.tags for tag in tags)]
    sealed = [header.name for header in selected if header.sealed]
    if by_name or not sealed:
        return selected, [f"`{name}` is sealed: what you learn from it spoils it as a holdout" for name in sealed]
    if len(sealed) == len(selected):
        raise WhipError("all these pins are sealed", "they are kept for `whip settle --sealed`")
    return [header for header in selected if not header.sealed], [f"left out {len(sealed):,} sealed"]
