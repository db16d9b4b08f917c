"""Starts, signals, cancels and resolves runs, and runs workers."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from whip.api.arguments import (
    DEFAULT_CONCURRENCY,
    ModelSwaps,
    ProgramPath,
    Progress,
    require_positive,
    to_json_value,
)
from whip.api.resources import Runtime
from whip.api.run_queries import RunQueryService
from whip.api.workspace import Workspace
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.datasets.inputs import DatasetRow
    from whip.loader.program_loader import LoadedProgram
    from whip.runtime.run_manager import DriveResult
    from whip.runtime.views import Run
    from whip.runtime.worker import Worker

WORKER_CONCURRENCY = 64
WORKER_GRACE_SECONDS = 10.0
MAX_KEY_LENGTH = 1000


class RunService(Struct, frozen=True):
    workspace: Workspace
    runtime: Runtime
    queries: RunQueryService

    async def run_program(
        self,
        program: ProgramPath = None,
        input: Any = None,
        *,
        root: str | None = None,
        model: ModelSwaps = None,
        key: str | None = None,
        rehearse: bool = False,
    ) -> Run:
        """Run `program` on `input` until it finishes or is suspended. Calls with the same `key` share one run.

        With `rehearse`, outward effects are held: logged but not executed.
        """
        loaded = self._load_program(program, root, model, live=not rehearse)
        run_input = _validate_input(loaded, input)
        edition = await self.runtime.prepare_program(loaded, live=not rehearse)
        outcome = await self.runtime.manager.execute_run(edition, run_input, key=_validate_key(key), rehearse=rehearse)
        return self.queries.build_view(outcome, edition)

    async def run_batch(
        self,
        program: ProgramPath,
        inputs: Iterable[Any] | str | Path,
        *,
        root: str | None = None,
        model: ModelSwaps = None,
        key: str | None = None,
        rehearse: bool = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: Progress | None = None,
        on_run: Callable[[Run], None] | None = None,
        on_note: Callable[[str], None] | None = None,
    ) -> list[Run]:
        """Run `program` once per item of `inputs`, or per row if it is a file. All inputs are validated first.

        With `key`, the Nth run has the key `KEY/N`, so repeating the call completes the batch without duplicates.
        """
        from whip.history.ids import encode_canonical
        from whip.live_scores.scorer import known_label
        from whip.runtime.concurrency import map_concurrently
        from whip.store.tables.evidence import save_live_label

        require_positive("concurrency", concurrency)
        loaded, batch_key = self._load_program(program, root, model, live=not rehearse), _validate_key(key)
        rows = self._read_inputs(loaded, inputs, on_note)
        edition = await self.runtime.prepare_program(loaded, live=not rehearse)
        manager, writer = self.runtime.manager, self.runtime.writer

        async def run_row(index: int) -> Run:
            row = rows[index]
            run_key = None if batch_key is None else f"{batch_key}/{index + 1}"
            label = "" if row.expected is None else encode_canonical(row.expected).decode()
            known_label.set(label)
            run = self.queries.build_view(
                await manager.execute_run(edition, row.input, key=run_key, rehearse=rehearse), edition
            )
            if label:
                writer.enqueue_statements(save_live_label(run.id, label))
            if on_run:
                on_run(run)
            return run

        runs = await map_concurrently(manager, run_row, range(len(rows)), concurrency, progress)
        await writer.flush()
        return runs

    async def start_run(
        self,
        program: ProgramPath = None,
        input: Any = None,
        *,
        root: str | None = None,
        model: ModelSwaps = None,
        key: str | None = None,
    ) -> Run:
        """Store the start of a run and return. A worker, in this process or another, executes it."""
        from whip.runtime.views import build_run_view

        loaded = self._load_program(program, root, model, live=True)
        run_input = _validate_input(loaded, input)
        edition = await self.runtime.prepare_program(loaded, live=True)
        started = await self.runtime.manager.enqueue_run(edition, run_input, key=_validate_key(key))
        return build_run_view(started.row, started.tree)

    async def resume_run(self, run: str) -> Run:
        """Drive `run` until it finishes or is suspended, or wait for the process that is driving it."""
        manager = self.runtime.manager
        row = await self.runtime.writer.call_store(self.queries.find_run, run)
        if row.mode == "regen":
            raise WhipError(f"{row.id} is a regeneration", "`whip suppose` or `whip settle` resumes it")
        result = await manager.drive_or_wait(row.root or row.id, manager.resume_run)
        if row.root:
            return await self.runtime.writer.call_store(self.queries.get_status, row.id)
        return await self.runtime.writer.call_store(self.queries.build_view, result)

    async def send_signal(self, run: str, name: str, data: Any = None, *, key: str | None = None) -> bool:
        """Store the signal `name` for a worker to deliver to `run`. Return False if `key` was already used."""
        from whip.history.events import SignalReceived

        payload = {} if data is None else to_json_value(data)
        row = await self.runtime.writer.call_store(self.queries.find_run, run)
        return await self.runtime.manager.send_message(row.id, SignalReceived(name, payload, _validate_key(key)))

    async def cancel_run(self, run: str, reason: str = "") -> Run:
        """Cancel `run` and its children. The outcome of an outward effect in progress is still logged."""
        from whip.history.events import CancelRequested

        row = await self.runtime.writer.call_store(self.queries.find_run, run)
        await self.runtime.manager.send_message(row.id, CancelRequested(reason.encode(errors="replace").decode()))
        await self.runtime.manager.wait_until_finished(row)
        return await self.runtime.writer.call_store(self.queries.get_status, row.id)

    async def resolve_effect(
        self,
        run: str,
        *,
        effect: str | None = None,
        completed: bool = False,
        value: Any = None,
        failed: str | None = None,
        retry: bool = False,
    ) -> Run:
        """Record the outcome of the effect that parked `run`, and resume the run.

        Pass `completed` (with `value` if the tool returns one), `failed` with a reason, or `retry` if the effect never
        executed. `effect` is an effect id or a tool name, and is required only if several outcomes are unknown.
        """
        from whip.runtime.messaging.resolution import build_resolution

        row = await self.runtime.writer.call_store(self.queries.find_run, run)
        trace = await self.runtime.writer.call_store(self.queries.read_run_tree, row)
        program = await self.runtime.writer.call_store(self.runtime.context.get_compiled_program, row.edition)
        await self.runtime.manager.send_message(
            *build_resolution(trace, program, effect, completed, to_json_value(value), failed, retry)
        )
        return await self.resume_run(row.id)

    async def run_worker(
        self,
        *,
        until_idle: bool = False,
        concurrency: int = WORKER_CONCURRENCY,
        grace: float = WORKER_GRACE_SECONDS,
        stop_on: Sequence[int] = (),
        on_run: Callable[[Run], None] | None = None,
        on_error: Callable[[WhipError], None] | None = None,
    ) -> None:
        """Process starts, signals, timers and crash recovery until the process receives a signal in `stop_on`.

        With `until_idle`, return when no work is due. On shutdown, repeatable effects get `grace` seconds to finish,
        and outward effects have no time limit.
        """
        import asyncio
        from signal import SIGINT

        def stop_worker(signal_number: int) -> None:
            worker.stop()
            # On SIGTERM, active runs still wait for an unreachable store so that their progress is saved.
            if signal_number == SIGINT or not self.runtime.manager.drivers:
                self.runtime.stop_reconnecting()

        worker, loop = self._create_worker(concurrency, on_run, on_error), asyncio.get_running_loop()
        for signal_number in stop_on:
            loop.add_signal_handler(signal_number, stop_worker, signal_number)
        try:
            await worker.process_runs(until_idle=until_idle, grace=grace)
        finally:
            for signal_number in stop_on:
                loop.remove_signal_handler(signal_number)

    @asynccontextmanager
    async def open_worker(
        self,
        *,
        concurrency: int = WORKER_CONCURRENCY,
        grace: float = WORKER_GRACE_SECONDS,
        on_run: Callable[[Run], None] | None = None,
        on_error: Callable[[WhipError], None] | None = None,
    ) -> AsyncIterator[None]:
        """Run a worker on the caller's event loop for the duration of an `async with` block."""
        import asyncio

        def notify_caller(run: Run) -> None:
            try:
                if on_run:
                    on_run(run)
            except Exception as error:  # Propagating it would stop the worker unnoticed until the block exits.
                (on_error or _log_error)(WhipError(f"`on_run` raised {error!r} for {run.id}"))

        worker = self._create_worker(concurrency, on_run and notify_caller, on_error)
        task = asyncio.create_task(worker.process_runs(until_idle=False, grace=grace))
        try:
            yield
        finally:
            worker.stop()
            await task

    def _create_worker(
        self, concurrency: int, on_run: Callable[[Run], None] | None, on_error: Callable[[WhipError], None] | None
    ) -> Worker:
        from whip.runtime.worker import Worker

        def report_run(outcome: DriveResult) -> None:
            if on_run:
                on_run(self.queries.build_view(outcome))

        return Worker(
            self.runtime.manager, require_positive("concurrency", concurrency), report_run, on_error or _log_error
        )

    def _load_program(self, program: ProgramPath, root: str | None, model: ModelSwaps, *, live: bool) -> LoadedProgram:
        """Load `program`. For a `live` run, approval is checked first, so unapproved tools are never imported."""
        return self.workspace.load_program(program, root, model, self.runtime.before_live_run if live else None)

    def _read_inputs(
        self, loaded: LoadedProgram, inputs: Iterable[Any] | str | Path, on_note: Callable[[str], None] | None
    ) -> list[DatasetRow]:
        from whip.datasets.inputs import DatasetRow, read_inputs

        if isinstance(inputs, str | Path):
            dataset = read_inputs(self.workspace.find_file(inputs), loaded.workflow)
            if on_note:
                for note in dataset.notes:
                    on_note(note)
            return dataset.rows
        if isinstance(inputs, dict):
            raise WhipError("`inputs` must be a list of inputs or a file's path, not one input", "`run` takes one")
        rows = []
        for index, value in enumerate(inputs):
            try:
                rows.append(DatasetRow(index + 1, _validate_input(loaded, value)))
            except WhipError as error:
                raise WhipError(f"inputs[{index}]: {error.message}", error.hint) from None
        return rows


def _validate_input(loaded: LoadedProgram, value: Any) -> dict[str, Any]:
    from whip.datasets.inputs import normalize_input

    return normalize_input(loaded.workflow, to_json_value(value))


def _validate_key(key: str | None) -> str | None:
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
        raise WhipError(f"a key must be printable text of 1 to {MAX_KEY_LENGTH:,} characters")
    return key


def _log_error(error: WhipError) -> None:
    import logging

    logging.getLogger("whip").error("%s", error)
