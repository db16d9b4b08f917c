"""A compiled program bound to its tools and models, with a manifest of component hashes for comparing versions."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import msgspec

from whip.errors import WhipError
from whip.history.ids import compute_short_hash
from whip.loader.program_loader import LoadedProgram
from whip.program.components import PROGRAM_COMPONENT, format_component_key
from whip.program.spec import WorkflowSpec
from whip.runtime.compiled_program import CompiledProgram
from whip.schema.digest import compute_digest
from whip.store.store import StoredEdition


class ExecutableProgram(CompiledProgram):
    def __init__(self, loaded: LoadedProgram, also_outward: frozenset[tuple[str, str]] = frozenset()) -> None:
        """Make `loaded` executable. `also_outward` has the (kind, target) of additional effects to treat as outward."""

        def is_outward(workflow: str, kind: str, target: str) -> bool:
            return (kind, target) in also_outward or loaded.is_outward(workflow, kind, target)

        super().__init__(loaded.program, loaded.settings.limits, is_outward)
        self.workflows = {workflow.name: workflow for workflow in loaded.reachable_workflows}
        self.loaded = loaded
        self.id = compute_short_hash(f"{loaded.source_hash} {loaded.version}".encode())

    @cached_property
    def model_call_sites(self) -> int:
        """The number of model calls and agent turns in the source of the reachable workflows. An SDK counts as one."""
        return sum(map(self.program.count_model_call_sites, self.workflows)) or int(self.loaded.imports_sdk)

    def get_component_hash(self, key: str) -> str:
        return get_component_hash(self.manifest, key)

    @cached_property
    def manifest(self) -> dict[str, str]:
        hashes = {PROGRAM_COMPONENT: self.loaded.program.digest[:16]}
        for workflow in self.workflows.values():
            hashes.update(self._hash_components(workflow))
        return hashes

    def to_stored(self) -> StoredEdition:
        loaded = self.loaded
        values = (loaded.source, self.manifest, list_model_ids(loaded))
        source, manifest, models = (msgspec.json.encode(value).decode() for value in values)
        return StoredEdition(self.id, loaded.source_hash, loaded.version, source, manifest, models)

    def _hash_components(self, workflow: WorkflowSpec) -> Iterator[tuple[str, str]]:
        name, get_fingerprint = workflow.name, self.loaded.get_fingerprint
        yield from self.program.hash_components(name)
        for tool in workflow.tools.values():
            code = get_fingerprint(name, "tool.call", tool.name)
            yield format_component_key("tool", name, tool.name), compute_digest((code, tool.params, tool.returns))
        for command in workflow.commands:
            scripts = get_fingerprint(name, "exec.command", command)
            yield format_component_key("command", name, command), compute_digest(scripts)
        for provider in {*workflow.providers, *(agent.provider for agent in workflow.agents.values())}:
            yield f"model {provider}", compute_digest(get_fingerprint(name, "schema.coerce", "", provider))


def list_model_ids(loaded: LoadedProgram) -> list[str]:
    """Return the distinct ids of the models that `loaded` calls, or none if one of them is not configured."""
    with suppress(WhipError):
        return list(dict.fromkeys(model.model or model.api for model in loaded.require_models().values()))
    return []


def get_component_hash(manifest: Mapping[str, str], key: str) -> str:
    """Return the hash of component `key` in `manifest`, or the program's hash if `key` is defined at run time."""
    return manifest.get(key) or manifest[PROGRAM_COMPONENT]
