"""PostgreSQL stores: parity with SQLite, shutdown during an outage, and password redaction."""

import json
import signal
import sys

import pytest

from tests.support.postgres import PASSWORD, find_free_port
from tests.support.project_fixture import wait_until
from tests.support.release_project import EXPECTED, ReleaseProject


def find_files_containing(root, text):
    return [path.name for path in root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def start_without_reconnect_timeout(release_project, url, *command):
    """Start `command` with a reconnect timeout so long that only a signal ends its wait for the store."""
    script = "import whip.store.backends.postgres as p, whip.cli.main as m; "
    script += "p.RECONNECT_TIMEOUT_SECONDS = 1e6; exit(m.main())"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.cli.COMMAND", [sys.executable, "-c", script])
        return release_project.whip.start(*command, env={"WHIP_STORE": url})


@pytest.mark.postgres
def test_releases_claims_and_flags_survive_round_trip_through_sqlite(server, workspace, monkeypatch):
    first, file, second = server.create_database(), str(workspace.root / "copy.db"), server.create_database()
    monkeypatch.setenv("WHIP_STORE", first)
    release_project = ReleaseProject(workspace)
    workspace.edit_file("main.whip", "result.text == expected.text", 'result.text != "hi"')
    release_project.pin(["sum", "safety"]).require_approval()
    release_project.release("--claim", "gauges.correct.mean", "up", "--note", "a first release")
    for name in EXPECTED:
        release_project.run_question(name)
    workspace.close()
    release_project.whip("report").assert_ok()

    def read_command_outputs(store, parse_float=float):
        commands = ("runs", "releases", "flags", "claims", "gauges", "trust", "verify")
        rows = [
            release_project.whip(command, "--json", env={"WHIP_STORE": store}).assert_ok().rows for command in commands
        ]
        return json.loads(json.dumps(rows), parse_float=parse_float)

    # The databases sum floats differently, which changes the last digit of a mean.
    before = read_command_outputs(first, lambda text: pytest.approx(float(text), rel=1e-12))
    release_project.whip("store", "copy", first, file).assert_ok()
    release_project.whip("store", "copy", file, second).assert_ok()

    assert all(before)
    assert read_command_outputs(file) == before
    assert read_command_outputs(second) == before
    assert find_files_containing(workspace.root, PASSWORD) == []
    monkeypatch.setenv("WHIP_STORE", second)
    release_project.run_question("greet")
    workspace.close()
    assert [row["open"] for row in release_project.whip("flags", "--json").rows] == [2]
    release_project.whip("forget", "question.id=greet", "--apply").assert_ok()
    assert not any(row["open"] for row in release_project.whip("flags", "--json").rows)
    release_project.whip("verify").assert_ok()


@pytest.mark.postgres
def test_store_url_returned_by_tool_is_redacted_in_pin(server, workspace, monkeypatch):
    monkeypatch.setenv("WHIP_STORE", server.create_database())
    release_project = ReleaseProject(workspace)
    workspace.edit_file("tools.py", 'ANSWERS[id.partition("#")[0]]', 'os.environ["WHIP_STORE"]')

    release_project.pin(["sum"])

    assert find_files_containing(workspace.root, "[redacted]") == ["sum.json"]
    assert find_files_containing(workspace.root, PASSWORD) == []


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("command", "stop"),
    [
        (["worker"], signal.SIGINT),
        (["worker"], signal.SIGTERM),
        (["run", "--input", {"id": "slow"}], signal.SIGINT),
    ],
)
def test_signal_stops_process_during_store_outage(server, workspace, command, stop):
    release_project, url = ReleaseProject(workspace), server.create_database()
    workspace.edit_file("tools.py", 'ANSWERS[id.partition("#")[0]]', 'gate("answer") or "late"')
    process = start_without_reconnect_timeout(release_project, url, *command)
    try:
        if command == ["worker"]:
            wait_until(
                lambda: server.execute_as_admin(
                    "SELECT 1 FROM pg_stat_activity WHERE usename = 'whip' AND query ~ 'wake_at'"
                )
            )
        else:
            wait_until(lambda: workspace.calls)
        server.stop()
        workspace.open_gate("answer")
        assert any("waiting for the store" in line for line in process.stderr)
        process.send_signal(stop)
        process.wait(60)
        assert "Traceback" not in process.stderr.read()
    finally:
        process.kill()
        process.communicate()
        server.start()


@pytest.mark.postgres
def test_signal_stops_worker_during_schema_creation(server, workspace):
    import psycopg

    url = server.create_database()
    with psycopg.connect(url, autocommit=True) as lock_holder:
        lock_holder.execute("SELECT pg_advisory_lock(hashtext('whip'), hashtext('whip'))")
        process = start_without_reconnect_timeout(ReleaseProject(workspace), url, "worker")
        try:
            wait_until(lambda: server.execute_as_admin("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'advisory'"))
            server.stop()
            assert any("waiting for the store" in line for line in process.stderr)
            process.terminate()
            process.wait(30)
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
            process.communicate()
            server.start()


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://whip:hunter2?a@{location}?sslpassword=x",
        "postgresql://{location}&password=hunter2",
        "postgresql://{location} password=hunter2",
        "postgresql://{location}?Password=a@hunter2",
        "postgresql://whip:hunter2%40{location}",
        "postgresql:///whip:hunter2@{location}",
        "postgresql//whip:hunter2@{location}",
        "Postgresql:/whip:hunter2@{location}",
        "whip:hunter2@{location}",
        "Host=127.0.0.1;Password=hunter2",
    ],
)
@pytest.mark.postgres
def test_malformed_store_url_is_rejected_without_echoing_password(workspace, monkeypatch, template):
    monkeypatch.setattr("whip.store.backends.postgres._INITIAL_TIMEOUT_SECONDS", 0)
    address = template.format(location=f"127.0.0.1:{find_free_port()}/db")

    for command in (["doctor"], ["worker"], ["store", "copy", address, "copy.db"]):
        result = workspace.cli(*command, env={"WHIP_STORE": address})
        assert result.code
        assert "hunter2" not in result.out + result.err


def test_misplaced_url_argument_is_not_echoed(workspace):
    assert "hunter2" not in workspace.cli("store", "postgresql://whip:hunter2@127.0.0.1/db").assert_exit_code(2).err
