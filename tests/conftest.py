import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.front_ends import PythonWorkspace
from tests.support.project_fixture import TempWorkspace

# Derandomized, so that failures are reproducible.
settings.register_profile(
    "whip", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("whip")

# A shell's background job ignores SIGINT, and subprocesses that tests interrupt would inherit that disposition.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """Unset the environment variables that would give a test the developer's store, API keys or collector."""
    for name in list(os.environ):
        if name.startswith(("WHIP_", "OPENAI_", "ANTHROPIC_", "OTEL_")) and not name.startswith("WHIP_LLAMA_"):
            monkeypatch.delenv(name)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("both_front_ends"):
        python = pytest.param(
            PythonWorkspace, id="python", marks=() if marker.kwargs.get("quick") else pytest.mark.slow
        )
        metafunc.parametrize("workspace", [pytest.param(TempWorkspace, id="whip"), python], indirect=True)


@pytest.fixture
def workspace(request, tmp_path):
    with getattr(request, "param", TempWorkspace)(tmp_path / "workspace") as workspace:
        yield workspace


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import launch_chromium

    with launch_chromium() as started:
        yield started
