"""Builds store writes for runs and commits without executing a program."""

from whip.history import events as ev
from whip.store.log import Stream, Write
from whip.store.tables.runs import RunRow, row_values


def build_fact_commit(value, at=1):
    return ev.Commit(at, [ev.FactRecorded("f", "Note", value)])


def build_start_write(run, *, value=None, **columns):
    """Return the `Write` that starts `run` with input `value`. `columns` override fields of its `RunRow`."""
    row = RunRow(run, "W", "e", "v", "live", 1, "h", None, None)
    for name, column_value in columns.items():
        setattr(row, name, column_value)
    write = Write(new_runs=[row_values(row)])
    Stream(run).append_commits([ev.Commit(1, [ev.RunStarted(run, "W", "e", {"in": value})])], write)
    return write


def build_append_write(run, seq, *commits):
    write = Write()
    Stream(run, seq).append_commits(list(commits), write)
    return write
