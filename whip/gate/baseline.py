"""Finds and loads what a candidate is compared with: a file, a revision, the current release or the recordings."""

import os
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from msgspec import Struct

from whip.config.settings import FILE_NAME, Settings, find_settings, read_settings
from whip.effects.budget import Budget
from whip.errors import Outage, WhipError, suggest_name
from whip.gate.isolation.client import LoadRequest, start_remote_variant
from whip.gate.records import ReleaseHistory
from whip.gate.result import VariantIdentity
from whip.gate.variant import LocalVariant, Variant, load_with_root
from whip.loader.dependencies.file_hashes import FileHashes, FileSnapshot
from whip.loader.discovery import list_program_names
from whip.loader.program_loader import LoadedProgram, compile_source, split_program_name
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.receipts import git
from whip.receipts.release_files import Release
from whip.receipts.repository import VERSION_DIGITS, Receipt, ReceiptRepository
from whip.runtime.run_manager import RunManager
from whip.store.tables.runs import RunRow

_QUERY_BATCH_SIZE = 500
_RECORDINGS = VariantIdentity("recordings", "the recordings")


class Baseline(Struct):
    identity: VariantIdentity
    variant: Variant | None
    """If the baseline is the recordings, it supplies only judges."""
    settings: Settings | None = None
    """The settings at the baseline's revision, if it has one."""
    approved_gauges: dict[str, str] = {}
    """The expected digest of each gauge."""
    gauges_from: str = ""
    """If the baseline is the recordings, the source of its gauges. Empty if only the candidate's are known."""

    def iter_pins(self) -> Iterator[PinHeader]:
        """Yield the pin headers at the baseline's revision, skipping damaged pins, which may have been removed."""
        if self.settings:
            repository = PinRepository(self.settings.pins)
            for name in repository.list_names():
                with suppress(WhipError):
                    yield from repository.load_headers([name])


class BaselineLoader:
    """Loads baselines. Their processes and checkouts last until `stack` closes."""

    def __init__(
        self,
        stack: AsyncExitStack,
        run_manager: RunManager,
        candidate: LoadedProgram,
        pins: PinRepository,
        budget: Budget,
    ) -> None:
        self._stack, self._run_manager, self._candidate, self._pins, self._budget = (
            stack,
            run_manager,
            candidate,
            pins,
            budget,
        )
        self._loader = run_manager.context.loader
        self._root = candidate.settings.root

    async def load_named(self, name: str | Path, *, same_path: bool) -> Baseline:
        """Load the baseline `name`, which is a file or a git revision.

        In a revision, `same_path` prefers the program at the candidate's path to the one that its `whip.toml` names.
        """
        name = split_program_name(name)[0] or name  # The baseline's workflow is the one with the candidate's name.
        file = next((path for path in (Path(name), self._root / name) if os.path.isfile(path)), None)  # noqa: PTH113
        revision, _, program = str(name).partition(":")
        commit = None if file else git.resolve_commit(self._root, revision)
        try:
            if file:
                return await self._load_file(Path(os.path.normpath(file.absolute())))
            if commit:
                variant, settings = await self._load_revision(commit, program, same_path=same_path)
                label = f"{revision}:{variant.profile.program}"
                return Baseline(VariantIdentity("revision", label, variant.profile.version, commit), variant, settings)
        except Outage:
            raise
        except WhipError as error:
            raise WhipError(f"the baseline {name} cannot be loaded: {error.message}", error.hint) from None
        suggestion = suggest_name(str(name), list_program_names(self._root))
        hint = suggestion or "in a shallow clone, fetch it first; a branch may be there only as origin/NAME"
        raise WhipError(f"the baseline `{name}` is neither a file nor a git revision", hint)

    async def load_release(self, release: Release) -> Baseline:
        """Load the first copy of `release` that matches its receipt, else one that differs only in its gauges."""
        receipt, errors, partial_matches = release.receipt, list[str](), list[Baseline]()
        async for commit, variant, settings in self._iter_copies(receipt, release.file, release.edition, errors):
            identity = VariantIdentity("release", receipt.program, release.version, commit)
            baseline, profile = Baseline(identity, variant, settings, receipt.gauges), variant.profile
            source = f"revision {commit[:VERSION_DIGITS]}" if commit else "the stored program with today's tools"
            if profile.version != release.version:
                errors.append(f"{source} is another version")
            elif changed := FileHashes(settings.root if settings else self._root).find_changed_paths(receipt.reads):
                errors.append(f"{source} has another {changed[0]}")
            elif receipt.gauges == profile.digests:
                return baseline
            else:
                partial_matches.append(baseline)
        if partial_matches:
            return partial_matches[0]
        message = f"the baseline, release {release.version[:VERSION_DIGITS]}, cannot be loaded: {'; '.join(errors)}"
        raise WhipError(message, "name a file or a git revision with --baseline")

    async def load_recordings(self, headers: Sequence[PinHeader], gauges: dict[str, str]) -> Baseline:
        """Return a baseline that consists of the pins' recordings, with the judges of an earlier program, if any.

        `gauges` has the digests of the candidate's gauges.
        """
        candidate, call = self._candidate, self._run_manager.writer.call_store
        sources = {header.recorded.program for header in headers}
        if len(sources) == 1 and (path := sources.pop()) != candidate.source.path:
            with suppress(WhipError):
                variant = self._create_local_variant(load_with_root(self._loader, path, candidate.workflow.name))
                return Baseline(_RECORDINGS, variant, gauges_from=path)
        # Exclude the candidate's own snapshot, so that repeating the command gives the same verdict.
        own_snapshot = ((await self._run_manager.get_executable(candidate)).id, gauges)
        history = ReleaseHistory(self._run_manager.store.db, candidate.settings)
        snapshots = await call(history.list_snapshots, candidate.workflow.name, candidate.source.path)
        if last := next(
            (snapshot for snapshot in snapshots if (snapshot.edition, snapshot.gauges) != own_snapshot), None
        ):
            source = f"{last.program} at an earlier gate"
            return Baseline(_RECORDINGS, self._load_judges(last.edition, gauges), None, last.gauges, source)
        if approvals := list(ReceiptRepository(candidate.settings).iter_unverified(candidate.workflow.name)):
            file, receipt = max(approvals, key=lambda approval: approval[1].order)
            return Baseline(_RECORDINGS, await self._load_approved(receipt, file, gauges), None, receipt.gauges, file)
        if row := await call(self._find_newest_run, headers):
            source = f"the program that made run {row.id}"
            return Baseline(_RECORDINGS, self._load_judges(row.edition, gauges), gauges_from=source)
        return Baseline(_RECORDINGS, None)

    def _find_newest_run(self, headers: Sequence[PinHeader]) -> RunRow | None:
        runs, rows = [header.recorded.run for header in headers], list[RunRow]()
        for chunk in (runs[start : start + _QUERY_BATCH_SIZE] for start in range(0, len(runs), _QUERY_BATCH_SIZE)):
            rows += self._run_manager.store.runs.select_where(f"id IN ({', '.join('?' * len(chunk))})", chunk)
        return max(rows, key=lambda row: row.started_at, default=None)

    def _load_judges(self, program_id: str, gauges: dict[str, str]) -> Variant | None:
        """Load a stored program for its judges. Return None if it cannot be loaded, or its digests equal `gauges`."""
        if not self._run_manager.store.has_edition(program_id):  # `whip forget` may have erased it.
            return None
        source, candidate = self._run_manager.context.get_source(program_id), self._candidate
        if source.is_python:  # Its judges are functions in its stored text.
            try:
                loaded = self._loader.restore_program(source)
            except WhipError:
                return None
        else:
            program, snapshot = compile_source(source), FileSnapshot(candidate.files)
            loaded = LoadedProgram(candidate.settings, source, program, candidate.importer, snapshot, imports=False)
        variant = self._create_local_variant(loaded)
        return None if variant.profile.digests == gauges else variant

    async def _load_approved(self, receipt: Receipt, file: str, gauges: dict[str, str]) -> Variant | None:
        if not receipt.gauges.items() <= gauges.items():
            async for _, variant, _ in self._iter_copies(receipt, file, None, []):
                if variant.profile.digests == receipt.gauges:
                    return variant
        return None

    async def _iter_copies(
        self, receipt: Receipt, file: str, program_id: str | None, errors: list[str]
    ) -> AsyncIterator[tuple[str | None, Variant, Settings | None]]:
        if receipt.revision is None:
            errors.append("its receipt names no git revision")
        # A version approved before it was committed is in the commit that added its receipt.
        receipts = ReceiptRepository(self._candidate.settings).iter_unverified(receipt.workflow)
        files = dict.fromkeys((file, *(name for name, other in receipts if other.version == receipt.version)))
        commits = (git.find_adding_commit(self._root, name) for name in files)
        for name in dict.fromkeys(filter(None, (receipt.revision, *commits))):
            try:
                if (commit := git.resolve_commit(self._root, name)) is None:
                    raise WhipError("it is not in this repository")
                yield (
                    commit,
                    *await self._load_revision(commit, receipt.program, receipt.models, workflow=receipt.workflow),
                )
            except WhipError as error:
                errors.append(f"revision {name[:VERSION_DIGITS]}: {error.message}")
        try:
            if program_id and self._run_manager.store.has_edition(program_id):
                yield (
                    None,
                    self._create_local_variant(
                        self._loader.restore_program(self._run_manager.context.get_source(program_id))
                    ),
                    None,
                )
        except WhipError as error:
            errors.append(f"the stored program: {error.message}")

    async def _load_file(self, file: Path) -> Baseline:
        candidate = self._candidate
        if file.parent.resolve() == (self._root / candidate.source.path).parent.resolve():
            variant = self._create_local_variant(load_with_root(self._loader, str(file), candidate.workflow.name))
        else:  # It may have its own tool modules, or belong to another project.
            root = find_settings(file).root
            root = root if (root / FILE_NAME).exists() else self._root
            variant = await self._start_remote_variant(
                LoadRequest(str(root), str(file), candidate.workflow.name, (), str(root))
            )
        return Baseline(
            VariantIdentity("program", self._loader.get_relative_path(file), variant.profile.version), variant
        )

    async def _load_revision(
        self, commit: str, program: str, models: tuple[str, ...] = (), *, workflow: str = "", same_path: bool = False
    ) -> tuple[Variant, Settings]:
        scratch = tempfile.TemporaryDirectory(prefix="whip-baseline-", ignore_cleanup_errors=True)
        checkout_directory = Path(self._stack.enter_context(scratch)).resolve()
        root = git.export_commit(self._root, commit, checkout_directory)
        settings, candidate_path = read_settings(root), self._candidate.source.path
        configured_file, _ = split_program_name(settings.program)
        configured = [os.path.relpath(configured_file, root)] if configured_file else []
        choices = (
            [program] if program else [candidate_path, *configured] if same_path else [*configured, candidate_path]
        )
        if (path := next((choice for choice in choices if (root / choice).is_file()), None)) is None:
            suffix = Path(candidate_path).suffix
            raise WhipError(f"it has no {choices[0]}", f"name its program too, as in --baseline main:old{suffix}")
        redirect = (str(git.get_repository_root(self._root)), str(checkout_directory / git.CHECKOUT_NAME))
        workflow = workflow or self._candidate.workflow.name
        return await self._start_remote_variant(
            LoadRequest(str(root), path, workflow, models, commit, redirect)
        ), settings

    def _create_local_variant(self, loaded: LoadedProgram) -> Variant:
        return LocalVariant(self._run_manager, loaded, self._pins, self._budget)

    async def _start_remote_variant(self, load_request: LoadRequest) -> Variant:
        store = self._candidate.settings.store
        return await self._stack.enter_async_context(
            start_remote_variant(load_request, store, self._pins.directory, self._budget)
        )
