"""A run's start may share a sync with its first outcome, but only if that effect is repeatable."""

import sqlite3
from contextlib import closing

import pytest

from whip.effects import thread_pool

APP = """
import sqlite3
import whip

store = sqlite3.connect({store!r}, check_same_thread=False)

@whip.tool(repeatable={repeatable})
def is_stored(ctx: whip.Context) -> bool:
    return bool(store.execute("SELECT 1 FROM runs WHERE id = ?", (ctx.run_id,)).fetchall())

@whip.workflow
def probe() -> bool:
    return is_stored()
"""


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("repeatable", "keys", "expected"),
    [(True, [None, None], [True, False]), (False, [None, None], [True, True]), (True, [None, "k"], [True, True])],
)
def test_only_fast_repeatable_effect_starts_before_sync(workspace, monkeypatch, repeatable, keys, expected):
    monkeypatch.setattr(thread_pool, "EAGER_WAIT_SECONDS", 5)
    store = workspace.root / ".whip/store.db"
    store.parent.mkdir(exist_ok=True)
    workspace.write("app.py", APP.format(store=str(store), repeatable=repeatable))

    assert [workspace.project.run("app.py", {}, key=key).result for key in keys] == expected
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("SELECT status FROM runs").fetchall() == [("completed",), ("completed",)]
