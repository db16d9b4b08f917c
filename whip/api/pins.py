"""Creates, lists and removes pins."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from whip.api.arguments import (
    DEFAULT_CONCURRENCY,
    ModelSwaps,
    ProgramPath,
    Progress,
    Since,
    parse_since,
    require_positive,
    to_json_value,
)
from whip.api.redaction import create_pin_screen
from whip.api.resources import LazyStore, Runtime
from whip.api.run_queries import Contains, RunQueryService, Where
from whip.api.workspace import Workspace
from whip.errors import WhipError, suggest_name

if TYPE_CHECKING:
    from whip.config.file_schema import RedactionMode
    from whip.datasets.inputs import DatasetRow
    from whip.pins.builder import Corpus, PinLabels, Pinned
    from whip.pins.model import Definitions, SelectionMethod
    from whip.privacy.screening import PinScreen
    from whip.store.tables.runs import RunRow


class PinService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    queries: RunQueryService

    def pin_run(
        self,
        run: str,
        *,
        name: str,
        at: str | None = None,
        occurrence: int | None = None,
        expected: Any = None,
        critical: bool = False,
        sealed: bool = False,
        tags: Sequence[str] = (),
        force: bool = False,
        personal_data: RedactionMode | None = None,
    ) -> Pinned:
        """Pin `run` at the mark `at`, or only its input if `at` is None. `force` replaces another pin named `name`."""
        from msgspec.structs import replace

        from whip.pins.builder import save_pin
        from whip.pins.capture import capture_run
        from whip.pins.repository import check_name

        labels, row = build_labels(expected, critical, tags, float(sealed)), self.queries.find_run(run)
        screen = create_pin_screen(self.workspace, self.runtime, personal_data)
        occurrence = _validate_occurrence(at, occurrence)
        frozen = capture_run(self.runtime.context, row, at, occurrence, "hand", self.workspace.receipts.require_trust)
        definitions = None
        run_label = self.queries.read_labels([row.id]).get(row.id)
        with self.workspace.pins.lock_pins():
            if self.workspace.pins.has_pin(check_name(name)) and not force:
                (existing,) = self.workspace.pins.load_headers([name])
                is_same_run = existing.recorded.run in (row.id, screen.hash_run_id(row.id))
                if not is_same_run or existing.recorded.cut_seq != frozen.recording.cut_seq:
                    hint = "choose another name, or replace it with --force"
                    raise WhipError(f"there is a pin `{name}` already, of run {existing.recorded.run}", hint)
                # Pinning the same run at the same cut again merges the labels.
                definitions = existing.definitions
                expected, tags = existing.expected if expected is None else expected, [*existing.tags, *labels.tags]
                labels = build_labels(expected, critical or existing.critical, tags, float(sealed or existing.sealed))
            if labels.expected is None:
                labels = replace(labels, expected=run_label)
            definitions = definitions or self._create_definition_reader()(row.edition)
            return save_pin(self.workspace.pins, name, frozen, labels, screen.screen_pin, definitions)

    def pin_runs(
        self,
        *,
        name: str,
        at: str | None = None,
        sample: int | None = None,
        failing: str | None = None,
        contains: Contains = None,
        where: Where = None,
        since: Since = None,
        workflow: str | None = None,
        occurrence: int | None = None,
        seal: float = 0.0,
        expected: Any = None,
        critical: bool = False,
        tags: Sequence[str] = (),
        personal_data: RedactionMode | None = None,
        progress: Progress | None = None,
    ) -> Corpus:
        """Pin the runs that pass the filters, or a `sample` of them chosen without regard to outcome, as `NAME-<run>`.

        `seal` is the fraction of pins to exclude from `suppose --all` and reserve for `settle --sealed`.
        """
        from msgspec.structs import replace

        from whip.pins.builder import CorpusBuilder, select_sample
        from whip.store.tables.runs import RunFilter

        labels = build_labels(expected, critical, tags, seal)
        screen = create_pin_screen(self.workspace, self.runtime, personal_data)
        occurrence = _validate_occurrence(at, occurrence)
        collector = CorpusBuilder(
            self.runtime.context,
            self.workspace.pins,
            at,
            occurrence,
            screen.screen_pin,
            self.workspace.receipts.require_trust,
        )
        run_filter = RunFilter(workflow=workflow, since=parse_since(since))
        rows = self.queries.select_runs(run_filter, contains, where, None)[::-1]
        if not rows and (contains or where):
            raise WhipError("no runs match `contains` and `where`", "`whip runs` takes the same filters")
        rows = self._list_pinnable_runs(rows, at, screen, collector.corpus.notes)
        if failing is not None:
            failed = self.queries.find_failing_runs(failing)
            rows = [row for row in rows if row.id in failed]
        rows = select_sample(rows, None if sample is None else require_positive("sample", sample), lambda row: row.id)
        rows_by_name = {
            f"{validate_prefix(name)}-{screen.get_pinned_run_id(row.id).removeprefix('ins_')[:12]}": row for row in rows
        }
        existing, run_labels = collector.keep_existing(rows_by_name), self.queries.read_labels([row.id for row in rows])
        read_definitions = self._create_definition_reader()
        chosen: SelectionMethod = "all" if sample is None else "sample"
        if failing or contains or where:  # Such runs do not represent production, even as a sample.
            chosen = "failing" if failing else "hand"
        with screen.undo_on_refusal(self.workspace.pins):
            for count, (pin, row) in enumerate(rows_by_name.items(), 1):
                if pin not in existing:
                    pin_labels = replace(labels, expected=run_labels.get(row.id)) if expected is None else labels
                    method = chosen if row.mode == "live" else "dataset"
                    collector.add_run(pin, row, method, pin_labels, read_definitions(row.edition))
                if progress:
                    progress(count, len(rows_by_name))
        return collector.build_corpus(rows_by_name)

    async def pin_dataset(
        self,
        file: str | Path,
        *,
        name: str,
        at: str | None = None,
        program: ProgramPath = None,
        root: str | None = None,
        model: ModelSwaps = None,
        sample: int | None = None,
        expect_columns: Sequence[str] = (),
        occurrence: int | None = None,
        seal: float = 0.0,
        critical: bool = False,
        tags: Sequence[str] = (),
        concurrency: int = DEFAULT_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        dry_run: bool = False,
        personal_data: RedactionMode | None = None,
        progress: Progress | None = None,
    ) -> Corpus:
        """Rehearse and pin each row of the data set `file`. Rows that are already pinned are skipped."""
        from msgspec.structs import replace

        from whip.datasets.inputs import read_inputs
        from whip.effects.budget import Budget
        from whip.errors import Paused
        from whip.experiments.definitions import build_definitions
        from whip.pins.builder import CorpusBuilder, Unpinned, name_rows, select_sample
        from whip.runtime.concurrency import map_concurrently
        from whip.scoring.gauge_set import GaugeSet

        labels, budget = build_labels(None, critical, tags, seal), Budget(max_calls, max_spend)
        loaded = self.workspace.load_program(program, root, model)
        if at is not None and at not in loaded.workflow.marks:
            raise _build_unknown_mark_error(at, f"`{loaded.workflow.name}` has", loaded.workflow.marks)
        columns = [expect_columns] if isinstance(expect_columns, str) else expect_columns
        dataset = read_inputs(self.workspace.find_file(file), loaded.workflow, expect_columns=columns)
        if not dataset.rows:
            raise WhipError(f"{file} has no rows")
        size = None if sample is None else require_positive("sample", sample)
        all_rows = name_rows(validate_prefix(name), dataset.rows)
        rows = select_sample(all_rows, size, lambda row: row[0][len(name) :])
        screen = create_pin_screen(self.workspace, self.runtime, personal_data)
        redacted_names = dict(zip((pin for pin, _ in all_rows), screen.list_redacted_names(all_rows), strict=True))
        screen.require_same_key(self.workspace.pins, name, {*redacted_names, *redacted_names.values()})
        order = [candidate for pin, _ in rows for candidate in (pin, redacted_names[pin])]
        stored_names = set(self.workspace.pins.list_names())
        rows = [(redacted_names[pin] if redacted_names[pin] in stored_names else pin, row) for pin, row in rows]
        occurrence = _validate_occurrence(at, occurrence)
        collector = CorpusBuilder(self.runtime.context, self.workspace.pins, at, occurrence, screen.screen_pin)
        corpus, existing = collector.corpus, collector.keep_existing(pin for pin, _ in rows)
        corpus.notes += dataset.notes
        if differing := sum(pin in existing and existing[pin].expected != record.expected for pin, record in rows):
            corpus.notes.append(f"{differing} existing pins keep labels that are not the file's: see `whip label`")
        pending = [row for row in rows if row[0] not in existing]
        corpus.rehearsals = len(pending)
        edition = await self.runtime.prepare_program(loaded, live=False, budget=budget)
        manager = self.runtime.manager
        if dry_run:
            corpus.model_calls = len(pending) * edition.model_call_sites
            return corpus

        definitions = build_definitions(edition.manifest, GaugeSet(loaded, self.runtime.context.dispatcher))

        async def rehearse_row(row: tuple[str, DatasetRow]) -> None:
            pin, record = row
            outcome = await manager.execute_run(
                edition, record.input, key=f"{pin} {edition.id}", rehearse=True, budget=budget
            )
            if isinstance(outcome.stalled, Paused):
                raise outcome.stalled
            if outcome.row.status in ("blocked", "error"):
                corpus.unpinned.append(
                    Unpinned(record.line, outcome.row.id, outcome.row.status, outcome.row.reason or "")
                )
            else:
                pin_labels = replace(labels, expected=record.expected, critical=critical or record.critical)
                await self.runtime.writer.call_store(
                    collector.add_run, pin, outcome.row, "dataset", pin_labels, definitions
                )

        await map_concurrently(manager, rehearse_row, pending, require_positive("concurrency", concurrency), progress)
        corpus.model_calls, corpus.spend = budget.calls, budget.spend
        return collector.build_corpus(order)

    def list_pins(self, *, tag: str | None = None) -> list[Pinned]:
        """Return all pins, or only those with `tag`."""
        from whip.pins.builder import build_pinned

        return [
            build_pinned(header) for header in self.workspace.pins.load_headers() if tag is None or tag in header.tags
        ]

    def remove_pins(
        self, names: str | Iterable[str] = (), *, tag: str | None = None, reason: str | None = None
    ) -> list[str]:
        """Remove the pins in `names` and those with `tag`, or none if a name is unknown.

        A removed pin that has failed counts against every version unless it has a `reason`, which can be added later.
        """
        from whip.experiments.removed_pins import RemovalLog

        if reason is not None and not reason.strip():
            raise WhipError("`reason` is empty", "say why the pins do not belong in the sample")
        tagged = [] if tag is None else [pin.scenario for pin in self.list_pins(tag=tag)]
        if tag is not None and not tagged:
            raise WhipError(f"no pin has the tag `{tag}`", "`whip pins` lists them")
        repository = self.workspace.pins
        log = RemovalLog(self.store.db if self.store.exists else None, repository.directory)
        return log.remove_pins(repository, [*([names] if isinstance(names, str) else names), *tagged], reason or "")

    def _create_definition_reader(self) -> Callable[[str], Definitions]:
        """Return a cached function from a stored program's id to its outward tools and its file's current gauges."""
        from whip.experiments.definitions import build_definitions, decode_manifest
        from whip.live_scores.program_resolver import ProgramResolver
        from whip.scoring.gauge_set import GaugeSet

        context = self.runtime.context
        resolver = ProgramResolver(context)

        @cache
        def read_definitions(edition: str) -> Definitions:
            stored = context.store.get_edition(edition)
            loaded = resolver.resolve_program(edition, stored.version)
            gauge_set = GaugeSet(loaded, context.dispatcher) if loaded else None
            return build_definitions(decode_manifest(stored.manifest), gauge_set)

        return read_definitions

    def _list_pinnable_runs(
        self, rows: list[RunRow], mark: str | None, screen: PinScreen, notes: list[str]
    ) -> list[RunRow]:
        """Return those of `rows` that can be pinned at `mark`, regardless of success. Adds to `notes`."""
        if any(row.mode != "live" for row in rows):  # Exclude the rehearsals that `pin --from` has pinned.
            headers = self.workspace.pins.load_headers()
            pinned_runs = {header.recorded.run for header in headers if header.recorded.chosen == "dataset"}
            rows = [row for row in rows if pinned_runs.isdisjoint((row.id, screen.hash_run_id(row.id)))] or rows
        if not rows:
            raise WhipError("there are no runs to pin", "`whip runs` lists them, and `whip run` makes more")
        programs = {(row.edition, row.workflow) for row in rows} if mark else ()
        marks = {
            (edition, name): self.runtime.context.get_compiled_program(edition).workflows[name].marks
            for edition, name in programs
        }
        marked = [row for row in rows if mark is None or mark in marks[row.edition, row.workflow]]
        if mark and not marked:
            raise _build_unknown_mark_error(
                mark, "these runs have", {name: "" for names in marks.values() for name in names}
            )
        pinnable = [row for row in marked if row.status in ("completed", "failed", "waiting")]
        if len(marked) < len(rows):
            notes.append(f"left out {len(rows) - len(marked)} whose program has no mark `{mark}`")
        if len(pinnable) < len(marked):
            notes.append(f"left out {len(marked) - len(pinnable)} that are running, parked, blocked or cancelled")
        return pinnable


def build_labels(
    expected: Any = None, critical: bool = False, tags: Sequence[str] = (), seal: float = 0.0
) -> PinLabels:
    from whip.pins.builder import PinLabels
    from whip.schema.types import ANY
    from whip.schema.validation import InvalidValueError, check_size, get_validator

    if not 0 <= seal <= 1:
        raise WhipError(f"`seal` is a share from 0 to 1, not {seal}")
    tags = tuple(dict.fromkeys([tags] if isinstance(tags, str) else tags))
    for tag in tags:
        if not (isinstance(tag, str) and tag.strip() and tag.isprintable()):
            raise WhipError(f"{tag!r} cannot be a tag")
    try:
        check_size(expected := get_validator(ANY)(to_json_value(expected)))
    except InvalidValueError as error:
        raise WhipError(f"`expected` is invalid: {error.message}") from None
    return PinLabels(expected, bool(critical), tags, seal)


def validate_prefix(name: str) -> str:
    from whip.pins.repository import check_name

    check_name(f"{check_name(name)}-{'0' * 12}-000000")
    return name


def _validate_occurrence(mark: str | None, occurrence: int | None) -> int | None:
    if occurrence is not None and mark is None:
        raise WhipError("an occurrence needs a mark", "add `at MARK`")
    return None if occurrence is None else require_positive("occurrence", occurrence)


def _build_unknown_mark_error(mark: str, subject: str, marks: Collection[str]) -> WhipError:
    return WhipError(
        f"there is no mark `{mark}`; {subject}: {', '.join(marks) or 'none'}", suggest_name(mark, set(marks))
    )
