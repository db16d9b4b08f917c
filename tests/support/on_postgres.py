"""`pytest -p tests.support.on_postgres` runs the tests that use the `workspace` fixture against PostgreSQL.

Tests marked `sqlite` depend on the SQLite file and are deselected.
"""

import os

import pytest

from tests.support.postgres import PostgresServer


def pytest_collection_modifyitems(config, items):
    def uses_store(item):
        return "workspace" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("sqlite")

    config.hook.pytest_deselected(items=[item for item in items if not uses_store(item)])
    items[:] = filter(uses_store, items)


@pytest.fixture(scope="session")
def shared_database():
    with PostgresServer() as server:
        yield server.create_database()


@pytest.fixture(autouse=True)
def store_on_postgres(shared_database, no_outside_settings, monkeypatch):
    monkeypatch.setenv("WHIP_STORE", f"{shared_database}?options=-csearch_path%3Dtest_{os.urandom(6).hex()}")
