"""Verifies, prunes, erases and copies a store. Nothing is deleted unless `apply` is set."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from whip.api.arguments import (
    Progress,
    Since,
    parse_since,
)
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace
from whip.config.settings import resolve_store_address
from whip.errors import WhipError, set_disk_full_hint

if TYPE_CHECKING:
    from whip.history.events import Origin
    from whip.history.run_state import RunState
    from whip.maintenance.erasure import ErasureSearch
    from whip.maintenance.verification import Verification
    from whip.report.terminal.maintenance import Forgotten, Pruned
    from whip.store.copy import Copied

_DISK_FULL_HINT = "free enough disk space for a second copy of the store, then run the same command again"
_PRUNE_BATCH_SIZE = 20_000  # Runs per transaction. Other writers wait for each transaction.


class MaintenanceService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime

    def verify_store(self, *, repair: bool = False, progress: Progress | None = None) -> Verification:
        """Check every log and pin, and compare the runs table with the logs. With `repair`, correct that table."""
        from functools import lru_cache

        from whip.maintenance.verification import Problem, verify_store

        repository = self.workspace.pins
        load = lru_cache(maxsize=4096)(repository.load_pin)

        def load_prefix(origin: Origin) -> RunState | None:
            try:
                pin = load(origin.scenario)
                return pin.prefix.fork() if pin.header.checksum == origin.checksum else None
            except WhipError:
                return None

        verification = verify_store(self.store.open(), load_prefix, repair=repair, progress=progress)
        verification.pins = len(repository.list_names())
        try:
            repository.load_headers(verify=True)
        except WhipError as error:
            verification.ok = False
            verification.problems += [Problem(None, line) for line in error.message.split("\n")]
        return verification

    @set_disk_full_hint(f"the deletion is not complete: {_DISK_FULL_HINT}")
    def prune_runs(self, older_than: Since, *, apply: bool = False) -> Pruned:
        """Delete the runs that ended before `older_than`. Unfinished runs, pins and verdicts are kept."""
        from whip.report.terminal.maintenance import Pruned
        from whip.store import maintenance

        if (cutoff := parse_since(older_than)) is None or str(older_than).startswith("-"):
            raise WhipError(f"{older_than!r} is not an age", "write 30d, 12h or 2027-01-31")
        db = self.store.db
        expired = maintenance.list_finished_before(db, cutoff)
        regenerations = sum(mode == "regen" for _, mode in expired)
        pruned = Pruned(
            applied=apply,
            runs=len(expired) - regenerations,
            regenerations=regenerations,
            kept_unfinished=maintenance.count_unfinished_before(db, cutoff),
        )
        if apply:
            size_before = maintenance.get_disk_size(db)
            for start in range(0, len(expired), _PRUNE_BATCH_SIZE):
                maintenance.prune_runs(db, [run for run, _ in expired[start : start + _PRUNE_BATCH_SIZE]])
            db.reuse_space()
            if size_before is not None:
                pruned.freed_bytes = max(size_before - (maintenance.get_disk_size(db) or 0), 0)
        return pruned

    @set_disk_full_hint(f"the value is not erased yet: {_DISK_FULL_HINT}")
    def forget_input(
        self, field: str, value: Any, *, apply: bool = False, progress: Progress | None = None
    ) -> Forgotten:
        """Delete the runs, regenerations, readings, pins and reports of each input that has `value` in `field`.

        `value` is also erased wherever else whip wrote it. A second search lists what is left in `remaining`.
        """
        from whip.experiments.removed_pins import RemovalLog
        from whip.maintenance.table_erasure import erase_value_from_tables, find_tables_with_value
        from whip.report.terminal.maintenance import Forgotten
        from whip.store import maintenance
        from whip.store.tables.runs import FINISHED

        db, root = self.store.db, self.workspace.root
        search = self._search_project(field, value, progress)
        remaining = search.remaining
        if apply:
            with db.transaction():
                maintenance.erase_runs(db, list(search.roots), search.inputs, set(search.pins.values()))
                maintenance.prune_runs(db, search.quoting_regenerations)
                maintenance.erase_untraceable_text(db, search.other_pins)
                erase_value_from_tables(db, search.matcher)
                for path in search.files:
                    with suppress(OSError):  # The second search reports it.
                        path.unlink()
                RemovalLog(db, self.workspace.pins.directory).erase_inputs(search.inputs)
                self.workspace.pins.remove_pins(search.pins)
            self.runtime.context.executables.clear()  # Some cached editions may have been deleted from the store.
            db.reclaim_space()  # Also with no match: an earlier attempt may have stopped before this step.
        search.require_field()
        if apply:
            second = self._search_project(field, value, progress, is_field_known=True)
            written = [f"run {run}" for run in (*second.roots, *second.quoting_regenerations)]
            written += [f"pin {name}" for name in second.pins]
            remaining = [
                *second.remaining,
                *(f"{location}: it was written during the erasure; run the command again" for location in written),
                *(f"{os.path.relpath(path, root)}: it could not be deleted" for path in second.files),
                *(f"table `{name}` of the store" for name in find_tables_with_value(db, search.matcher)),
            ]
        runs = [row for row in search.roots.values() if row.mode != "regen"]
        regenerations = [row.id for row in search.roots.values() if row.mode == "regen"]
        return Forgotten(
            applied=apply,
            runs=[row.id for row in runs],
            unfinished=[row.id for row in runs if row.status not in FINISHED],
            regenerations=regenerations + search.quoting_regenerations,
            pins=list(search.pins),
            unreadable=search.unreadable,
            files=[os.path.relpath(path, root) for path in search.files],
            remaining=remaining,
        )

    def _search_project(
        self, field: str, value: Any, progress: Progress | None, *, is_field_known: bool = False
    ) -> ErasureSearch:
        from whip.maintenance.erasure import ErasureSearch
        from whip.receipts.repository import RECEIPT_DIRECTORY

        workspace, search = self.workspace, ErasureSearch(field, value, is_field_known=is_field_known)
        search.scan_project(self.store.open(), workspace.pins, progress)
        receipts = sorted((workspace.root / RECEIPT_DIRECTORY).rglob("*"))
        removals = sorted(workspace.pins.directory.glob("*/*.json"))
        search.scan_files(workspace.settings, [*receipts, *removals, workspace.find_claims_file(None)])
        return search

    def copy_store(self, source: str | Path, target: str | Path, *, progress: Progress | None = None) -> Copied:
        """Copy the store `source` into the empty store `target`, and verify the copy. `source` is not modified.

        Each is a `postgresql://` URL or a file path relative to the project.
        """
        from whip.store.copy import copy_store

        return copy_store(self._resolve_address(source, "source"), self._resolve_address(target, "target"), progress)

    def _resolve_address(self, value: str | Path, parameter: str) -> str:
        if address := resolve_store_address(self.workspace.root, str(value)):
            return address
        raise WhipError(f"the {parameter} must be the path of a file or a postgresql:// URL")
