"""Hashes the judges and outward tools that a pin is made with, and finds the outward tools that have changed since."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from whip.history.ids import compute_short_hash, encode_canonical
from whip.loader.dependencies.named_files import list_command_files, list_function_files
from whip.loader.dependencies.reachability import CodeAnalyzer
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import Definitions, PinHeader
from whip.program.spec import ExecJudge, LabelsJudge, PythonJudge
from whip.runtime.executable_program import ExecutableProgram
from whip.scoring.gauge_set import GaugeSet, find_dependent_gauges
from whip.store.store import Store

_EFFECT_KINDS = {"tool": "tool.call", "command": "exec.command"}
_LABELS = "labels"
_FILE_HASH_DIGITS = 16

type FileHashesByName = dict[str, dict[str, str]]


class ToolChanges(Struct, frozen=True):
    changed: list[str]
    """The outward tools and commands that are new or edited since a pin was recorded."""
    unknown_pin_count: int
    """The number of pins of another version whose tools neither the pin nor the store has hashes of."""


def build_definitions(manifest: Mapping[str, str], gauge_set: GaugeSet | None) -> Definitions:
    """Return the hashes of judges and outward tools, and the bars, that a new pin stores to detect later edits.

    `manifest` has the component hashes of the run's version. `gauge_set` is None if its program does not load.
    """
    outward = hash_outward_tools(manifest, gauge_set.loaded if gauge_set else None)
    if gauge_set is None:
        return Definitions(outward=outward)
    bars = {name: gauge.bar for name, gauge in gauge_set.gauges.items() if gauge.bar}
    judges = {
        name: digest for name, digest in hash_judges(gauge_set).items() if name not in gauge_set.unidentified_gauges
    }
    loaded = gauge_set.loaded
    return Definitions(judges, bars, outward, hash_judge_data_files(loaded), hash_outward_data_files(loaded))


def hash_judge_data_files(loaded: LoadedProgram) -> FileHashesByName:
    """Return, by gauge, the hashes of the data files that the code of its judge names, such as a rubric."""
    analyzer, paths = CodeAnalyzer(loaded.importer.source_finder), {}
    for name, gauge in loaded.workflow.gauges.items():
        if isinstance(gauge.judge, PythonJudge):
            paths[name] = list_function_files(analyzer.analyze_function(gauge.judge.python), loaded.files)
        elif isinstance(gauge.judge, ExecJudge):
            paths[name] = list_command_files(gauge.judge.argv, loaded.files)
    return _hash_data_files(loaded, paths)


def hash_outward_data_files(loaded: LoadedProgram) -> FileHashesByName:
    """Return, by outward tool or command, the hashes of the data files that its code names."""
    analyzer, paths = CodeAnalyzer(loaded.importer.source_finder), defaultdict[str, set[str]](set)
    for workflow in loaded.reachable_workflows if loaded.imports else ():
        for name, tool in workflow.tools.items():
            if tool.python and loaded.is_outward(workflow.name, "tool.call", name):
                paths[name] |= list_function_files(analyzer.analyze_function(tool.python), loaded.files)
        for command in workflow.commands:
            if loaded.is_outward(workflow.name, "exec.command", command):
                paths[command] |= list_command_files(command.split(), loaded.files)
    return _hash_data_files(loaded, paths)


def hash_data_file(loaded: LoadedProgram, path: str) -> str:
    return (loaded.files.hash_path(path) or "")[:_FILE_HASH_DIGITS]


def _hash_data_files(loaded: LoadedProgram, paths_by_name: Mapping[str, set[str]]) -> FileHashesByName:
    return {
        name: {path: hash_data_file(loaded, path) for path in sorted(paths)}
        for name, paths in paths_by_name.items()
        if paths
    }


def hash_judges(gauge_set: GaugeSet) -> dict[str, str]:
    """Return a hash of each gauge's judge, by gauge name.

    A judge that reads a labels file gets a constant, because that file is written after the pins that it names.
    """
    by_labels = find_dependent_gauges(gauge_set.gauges, LabelsJudge.kind)
    digests = {name: _LABELS if name in by_labels else digest for name, digest in gauge_set.ids.items()}
    for name, gauge in gauge_set.gauges.items():
        if isinstance(gauge.judge, PythonJudge):
            digests[name] += _hash_external_code(gauge_set.loaded, gauge.judge.python)
    return digests


def hash_outward_tools(manifest: Mapping[str, str], loaded: LoadedProgram | None) -> dict[str, str]:
    """Return a hash, by name, of each tool and command in `manifest` that `loaded` does not declare repeatable."""
    digests = defaultdict[str, set[str]](set)  # Several workflows may declare one name.
    workflows = loaded.reachable_workflows if loaded else []
    declared = {(workflow.name, name): tool for workflow in workflows for name, tool in workflow.tools.items()}
    for key, digest in manifest.items():
        component, _, qualified_name = key.partition(" ")
        workflow, _, name = qualified_name.partition(".")
        if (kind := _EFFECT_KINDS.get(component)) and (loaded is None or loaded.is_outward(workflow, kind, name)):
            tool = declared.get((workflow, name)) if component == "tool" else None
            digests[name].add(digest + _hash_external_code(loaded, tool.python) if loaded and tool else digest)
    return {name: compute_short_hash(encode_canonical(sorted(digests[name]))) for name in sorted(digests)}


def find_tool_changes(store: Store, loaded: LoadedProgram, headers: Sequence[PinHeader]) -> ToolChanges:
    """Compare the outward tools of `loaded` with those that the pins in `headers` were recorded with."""
    current, changed, unknown_pin_count = hash_outward_tools(ExecutableProgram(loaded).manifest, loaded), set[str](), 0
    by_version: dict[str | None, dict[str, str] | None] = {loaded.version: current}
    for header in headers if current else ():
        version = header.recorded.version
        if header.definitions is None and version not in by_version:  # A format 1 pin.
            manifest = store.find_manifest(version or "")
            by_version[version] = hash_outward_tools(decode_manifest(manifest), loaded) if manifest else None
        recorded = header.definitions.outward if header.definitions else by_version[version]
        if recorded is None:
            unknown_pin_count += 1
        else:
            changed.update(name for name, digest in current.items() if recorded.get(name) != digest)
    return ToolChanges(sorted(changed), unknown_pin_count)


def _hash_external_code(loaded: LoadedProgram, reference: str) -> str:
    """Hash the code reachable from the function `reference` if some of it is outside the project, else return "".

    A version's hash does not cover such code.
    """
    finder = loaded.importer.source_finder
    if not any(source.is_external for source in finder.find_import_closure([reference.partition(":")[0]])):
        return ""
    reachable = CodeAnalyzer(finder).analyze_function(reference)
    return reachable.digest[:16] if any(module.source.is_external for module in reachable.modules) else ""


def decode_manifest(manifest: str) -> dict[str, str]:
    return msgspec.json.decode(manifest, type=dict[str, str])
