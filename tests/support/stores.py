"""Fixtures for tests that run against both SQLite and PostgreSQL."""

import pytest

from tests.support.postgres import PostgresServer


@pytest.fixture(scope="session")
def _session_server():
    with PostgresServer() as postgres:
        yield postgres


@pytest.fixture
def server(_session_server):
    """The session's PostgreSQL server. Teardown restarts it if the test stopped it, and drops the test's databases."""
    yield _session_server
    if not _session_server.is_running:
        _session_server.start()
    _session_server.drop_databases()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def address(request, tmp_path):
    """The SQLite path or PostgreSQL URL of an uninitialized store."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("server").create_database()
