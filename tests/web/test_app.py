import socket
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from tests.reports.sample_project import create_project
from tests.web.sample_project import pin_tickets
from whip.web.context import AppContext
from whip.web.server import create_app

ORIGIN = "http://127.0.0.1:8000"
PAGES = ("/", "/pins", "/review", "/experiments")


@pytest.fixture
def connect(workspace):
    """Yield a function that returns an in-process client of the app, with the token."""
    contexts = []

    def create_client():
        contexts.append(AppContext(workspace.project, "secret"))
        client = TestClient(create_app(contexts[-1]), base_url=ORIGIN)
        client.params = {"token": "secret"}
        return client

    yield create_client
    for context in contexts:
        context.close()


def get_page(client, path, **parameters):
    response = client.get(path, params=parameters)
    assert response.status_code == 200, response.text
    return response.text.partition("<main>")[2].partition("</main>")[0]


@pytest.mark.parametrize(
    ("token", "headers"),
    [
        ("", {}),
        ("sécret", {}),
        ("secret", {"Origin": "http://example.com"}),
        ("secret", {"Origin": "http://127.0.0.1:8001"}),
        ("secret", {"Origin": "null"}),
        ("secret", {"Host": "example.com:8000", "Origin": "http://example.com:8000"}),
        ("secret", {"Host": "localhost.example.com"}),
    ],
)
def test_request_without_token_or_from_another_site_changes_nothing(workspace, connect, token, headers):
    run = create_project(workspace).project.run("main.whip", {"text": "refund order 1"})
    client, form = connect(), {"run": run.id, "name": "refund"}

    assert client.post("/run/pin", json=form, params={"token": token}, headers=headers).status_code == 403
    assert client.get("/", params={"token": token}, headers=headers).status_code == 403
    assert workspace.project.pins() == []
    assert "location" in client.post("/run/pin", json=form, headers={"Origin": ORIGIN}).json()


def test_empty_project_has_every_page_and_gets_no_store(workspace, connect):
    client = connect()

    pages = [get_page(client, path) for path in PAGES]

    assert "no runs yet" in pages[0] and "no pins yet" in pages[1]
    assert all("There is no program here" in page for page in pages[2:])
    assert not (workspace.root / ".whip/store.db").exists()


def test_runs_are_paged_and_filtered(workspace, connect):
    project = create_project(workspace).project
    runs = [project.run("main.whip", {"text": f"refund order {number}"}).id for number in range(51)]
    parcel = project.run("main.whip", {"text": "parcel isn’t here"}).id
    client = connect()

    first_page = get_page(client, "/", search="order REFUND")
    assert [run for run in runs if run not in first_page] == runs[:1] and f"before={runs[1]}" in first_page
    assert get_page(client, "/", search="refund", before=runs[1]).count('class="item"') == 1
    for filters in ({"where": "result.team=shipping"}, {"search": '"isn\'t here"'}):
        page = get_page(client, "/", **filters)
        assert page.count('class="item"') == 1 and parcel in page
    assert "did you mean <code>result.team</code>" in get_page(client, "/", where="result.taem=x")


def test_invalid_input_gets_a_message(workspace, connect):
    run = create_project(workspace).project.run("main.whip", {"text": "refund order 1"})
    client = connect()

    def get_error(path, **form):
        return client.post(path, json=form).json()["error"]

    assert "`expected` is not valid JSON" in get_error("/run/label", run=run.id, previous="null", expected="{team")
    assert "cannot name a pin" in get_error("/run/pin", run=run.id, name="../escape")
    assert "from 0 to 1, not 2" in get_error("/run/pin", run=run.id, name="a", mark_number="2")
    assert "needs a cap" in get_error("/experiments/start", command="suppose", max_spend="")
    assert "missing required field `run`" in get_error("/run/pin")
    assert "there is no pin <code>absent</code>" in client.get("/pin", params={"name": "absent"}).text


def test_sealed_pin_hides_its_recording(workspace, connect):
    project = create_project(workspace).project
    project.pin(project.run("main.whip", {"text": "refund holdout-text"}).id, name="sealed", sealed=True)
    client = connect()

    pages = get_page(client, "/pins"), get_page(client, "/pin", name="sealed")

    assert all("sealed" in page and "holdout-text" not in page for page in pages)


def test_cap_covers_whole_review_session(workspace, model_server, connect):
    pin_tickets(workspace, 20)
    model_server.requests.clear()
    client = connect()
    session = client.app.state.context.review
    client.post("/review/start", json={"command": "settle", "program": "new.whip", "gauge": "helpful", "max_calls": 30})

    for number in range(20):
        session.jobs.wait_for_job(60)
        if not (pending := session.jobs.job.result.pending_reviews):
            break
        form = {"gauge": "helpful", "run": pending[0].run, "passed": number % 2 == 1}
        assert "location" in client.post("/review/verdict", json=form).json()

    assert len(model_server.requests) == 30 and "<h1>Paused</h1>" in get_page(client, "/review")


def test_port_in_use_is_reported(workspace):
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        result = workspace.cli("ui", "--port", listener.getsockname()[1]).assert_exit_code(2)

    assert "cannot listen on 127.0.0.1" in result.err


def test_verdict_from_command_line_is_not_replaced(workspace, model_server, connect):
    pin_tickets(workspace, 16)
    client = connect()
    jobs = client.app.state.context.review.jobs
    client.post("/review/start", json={"command": "settle", "gauge": "helpful", "max_spend": 1})
    jobs.wait_for_job(60)
    run = jobs.job.result.pending_reviews[0].run
    workspace.cli("review", "helpful", run, "--fail").assert_ok()

    reply = client.post("/review/verdict", json={"gauge": "helpful", "run": run, "passed": True}).json()

    jobs.wait_for_job(60)
    assert "has already reviewed" in reply["error"] and jobs.job.result.failed == 1


def test_python_program_is_offered_settled_and_compared(workspace, connect):
    (workspace.root / "whip.toml").unlink()
    workspace.cli("init").assert_ok()
    workspace.project.pin_from("tickets.csv", name="ticket", at="assessed", expect_columns=["team"])
    client = connect()
    page = get_page(client, "/experiments")
    assert "<option>new.py</option>" in page and 'value="team_correct"' in page

    form = {"command": "settle", "program": "new.py", "gauge": "team_correct", "max_spend": 0}
    client.post("/experiments/start", json=form)
    client.app.state.context.jobs.wait_for_job(60)

    assert "<h1>Certified</h1>" in get_page(connect(), "/comparison", program="new.py")
    assert "assessed" in get_page(client, "/run", id="last")


def test_experiment_form_keeps_configured_workflow_name(workspace, connect):
    workspace.write("whip.toml", 'program = "app.py:second"')
    workflows = "".join(
        f"@whip.workflow\ndef {name}(text: str) -> str:\n    return text\n" for name in ("first", "second")
    )
    workspace.write(
        "app.py", f"import whip\n{workflows}@whip.gauge(second)\ndef is_ok(record) -> bool:\n    return True\n"
    )
    workspace.project.pin(workspace.project.run(None, {"text": "hello"}).id, name="case")

    page = get_page(connect(), "/experiments")

    assert "<option>app.py:second</option>" in page and 'value="is_ok"' in page
