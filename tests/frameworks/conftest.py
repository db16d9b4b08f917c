import pytest

from tests.frameworks import agents
from tests.support.llama import llama  # noqa: F401
from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_calls_out(monkeypatch):
    """Turn off the frameworks' version checks and hosted tracing."""
    for name, value in agents.OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def server():
    with ModelServer(agents.follow_plan) as server:
        yield server


@pytest.fixture(params=agents.ADAPTERS)
def framework(request):
    return request.param


@pytest.fixture
def write_app(workspace, server, framework):
    return lambda code: agents.write_app(workspace, framework, server.base_url(), code)


@pytest.fixture
def record_case(workspace):
    """A function that runs `app.py` live, pins the run as `case`, and returns the run with its tool call counts."""

    def run_and_pin(at=None):
        run = workspace.project.run("app.py", {"text": "A-1"})
        assert run.status == "completed", run
        pinned = workspace.cli("pin", run.id, *(("at", at) if at else ()), "--as", "case").assert_ok()
        assert "differ" not in pinned.err
        return run, workspace.pop_call_counts()

    return run_and_pin


@pytest.fixture
def suppose_case(workspace):
    """A function that regenerates the pin `case`, checks the exit code and returns the case's JSON."""
    return lambda code=0: workspace.cli("suppose", "case", "--json").assert_exit_code(code).json["cases"][0]
