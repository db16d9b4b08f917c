"""The state that all event loops of a project share: the store, program caches and the process's owner id."""

import os
import threading
from collections.abc import Awaitable, Callable

import msgspec

from whip.effects.dispatcher import Dispatcher
from whip.history.run_tree import RunTree
from whip.loader.program_loader import LoadedProgram, PreImportCheck, ProgramLoader, ProgramSource, compile_source
from whip.runtime.compiled_program import CompiledProgram
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.messaging.deduplication import LogSummary
from whip.runtime.persistence.state_cache import StateCache
from whip.runtime.tracing.provider import Tracing
from whip.store.store import Store

_MAX_CACHED_PROGRAMS = 128


class RuntimeContext:
    def __init__(
        self,
        store: Store,
        loader: ProgramLoader,
        may_start: Callable[[LoadedProgram], None],
        on_stop: Callable[[LoadedProgram, RunTree], Awaitable[None]],
    ) -> None:
        """`may_start` raises to block a live run. `on_stop` is awaited when a live run finishes or suspends."""
        self.store = store
        self.loader = loader
        self.may_start = may_start
        self.on_stop = on_stop
        self.dispatcher = Dispatcher(loader.settings)
        self.tracing = Tracing(loader.settings)
        self.listeners: list[Callable[[], None]] = []
        """Callbacks invoked, on any thread, when this process adds work to the store."""
        self.suspended_trees: StateCache[RunTree] = StateCache()
        self.log_summaries: StateCache[LogSummary] = StateCache()
        self._owner: str | None = None
        self._owner_lock = threading.Lock()
        self.executables: dict[LoadedProgram, ExecutableProgram] = {}
        self._sources: dict[str, ProgramSource] = {}
        self._compiled: dict[str, CompiledProgram] = {}

    @property
    def owner(self) -> str:
        with self._owner_lock:
            if self._owner is None:
                owner = os.urandom(8).hex()
                self.store.db.register_owner(owner)
                self._owner = owner
            return self._owner

    def get_executable(self, loaded: LoadedProgram) -> ExecutableProgram:
        """Return the executable form of `loaded`, and store its source so that its runs can be resumed."""
        if (program := self.executables.get(loaded)) is None:
            program = ExecutableProgram(loaded)
            if loaded.imports and not self.store.has_edition(program.id):  # The manifest needs the tools.
                self.store.add_edition(program.to_stored())
            self.executables[loaded] = program
            for evicted in list(self.executables)[:-_MAX_CACHED_PROGRAMS]:
                self.executables.pop(evicted, None)
        return program

    def get_source(self, edition_id: str) -> ProgramSource:
        if edition_id not in self._sources:
            self._sources[edition_id] = msgspec.json.decode(
                self.store.get_edition(edition_id).source, type=ProgramSource
            )
        return self._sources[edition_id]

    def restore_executable(self, edition_id: str, pre_import_check: PreImportCheck = None) -> ExecutableProgram:
        """Load the program that continues a run of `edition_id`, with the project's current tools and models."""
        return self.get_executable(self.loader.load_for_resume(self.get_source(edition_id), pre_import_check))

    def get_compiled_program(self, edition_id: str) -> CompiledProgram:
        """Compile `edition_id` without tools, which suffices to read or cancel a run even if the project is broken."""
        if edition_id not in self._compiled:
            program = compile_source(self.get_source(edition_id))
            self._compiled[edition_id] = CompiledProgram(program, self.loader.settings.limits)
        return self._compiled[edition_id]

    def notify_listeners(self) -> None:
        for listener in list(self.listeners):
            listener()
