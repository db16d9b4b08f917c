"""Finds runs, newest first. A search indexes the runs that it visits, so running a program does no indexing."""

from collections.abc import Iterator, Sequence
from itertools import batched

from whip.errors import WhipError, suggest_name
from whip.schema.types import Json
from whip.search import documents
from whip.store.backends.base import ConflictError
from whip.store.store import Store
from whip.store.tables import search as tables
from whip.store.tables.runs import RunFilter, RunRow

MAX_TEXT_LENGTH = 1000
# A search holds the store's connection for one window or one batch at a time, so concurrent runs can commit.
_WINDOW_SIZE = 4000
_INDEX_BATCH_SIZE = 250
_MAX_RUN_NUMBER = 2**63 - 1
_MAX_LISTED_PATHS = 20


def search_runs(
    store: Store, run_filter: RunFilter, texts: Sequence[str], fields: Sequence[tuple[str, Json]]
) -> Iterator[RunRow]:
    """Yield the runs that pass `run_filter`, contain all of `texts` and have each (path, value) of `fields`."""
    normalized = [documents.normalize_text(text) for text in texts]
    for text in normalized:
        if not 0 < len(text) <= MAX_TEXT_LENGTH:
            raise WhipError(f"`contains` must have 1 to {MAX_TEXT_LENGTH:,} characters, not {len(text):,}")
    tokens = [
        [prefix + documents.hash_value(value) for prefix in documents.list_path_tokens(path)] for path, value in fields
    ]
    row = None
    for row in _iter_matching_runs(store, run_filter, normalized, tokens):
        yield row
    for path, _ in fields if row is None else ():
        _require_path(store, RunFilter(modes=run_filter.modes, children=run_filter.children), path)


def iter_inputs_and_results(store: Store, runs: Sequence[str]) -> Iterator[tuple[str, dict[str, Json], Json]]:
    """Yield (run id, input, result) for each of `runs`, in order. A damaged log gives an empty input and no result."""
    for batch in batched(runs, _INDEX_BATCH_SIZE, strict=False):
        logs = store.log.read_logs(batch)
        for run in batch:
            yield run, *documents.get_input_and_result(logs.get(run, []))


def _iter_matching_runs(
    store: Store, run_filter: RunFilter, texts: Sequence[str], tokens: Sequence[Sequence[str]]
) -> Iterator[RunRow]:
    db, condition = store.db, run_filter.build_condition()
    first = run_filter.before or _MAX_RUN_NUMBER
    while (last := tables.find_newest_number(db, first)) is not None:
        first = last - _WINDOW_SIZE + 1
        if tables.list_stale_runs(db, condition, first, last):
            with store.index_lock:
                stale_runs = tables.list_stale_runs(db, condition, first, last)
                for batch in batched(stale_runs, _INDEX_BATCH_SIZE, strict=False):
                    _index_runs(store, dict(batch))
        yield from tables.list_matching_runs(db, condition, first, last, texts, tokens)


def _index_runs(store: Store, revisions: dict[str, int | None]) -> None:
    """Store the documents of the runs in `revisions`. A root run's text includes that of its descendants."""
    descendants = tables.list_descendants(store.db, list(revisions))
    logs = store.log.read_logs([*revisions, *(run for _, run in descendants)])
    readable = [run for run in revisions if run in logs]
    fields = {run: documents.build_field_tokens(*documents.get_input_and_result(logs[run])) for run in readable}
    texts = {run: [documents.build_text(logs[run])] for run in readable}
    for root, run in descendants:
        if root in texts and run in logs:
            texts[root].append(documents.build_text(logs[run]))
    rows = [(revisions[run], fields[run], "\n".join(texts[run]), run) for run in readable]
    try:
        tables.save_documents(store.db, rows)
    except ConflictError:  # A run was deleted during the transaction. The second attempt skips it.
        tables.save_documents(store.db, rows)


def _require_path(store: Store, run_filter: RunFilter, path: str) -> None:
    """Raise if no run has the field `path`, so that a misspelled path is not reported as an empty result."""
    if any(_iter_matching_runs(store, run_filter, (), [documents.list_path_tokens(path)])):
        return
    runs = [row.id for row in store.runs.select_runs(run_filter, _MAX_LISTED_PATHS)]
    paths = {
        known: None
        for _, inputs, result in iter_inputs_and_results(store, runs)
        for root, value in ((documents.INPUT, inputs), (documents.RESULT, result))
        for known, _ in documents.iter_fields(value, root)
    }
    if paths:
        hint = suggest_name(path, paths) or f"the newest runs have {', '.join(list(paths)[:_MAX_LISTED_PATHS])}"
        raise WhipError(f"no input or result of a run has the field `{path}`", hint)
