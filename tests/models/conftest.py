import pytest

from tests.support.llama import llama  # noqa: F401
from tests.support.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_ambient_provider(monkeypatch):
    """Remove provider settings from the environment, so that no test reaches a real provider."""
    for vendor in ("OPENAI", "ANTHROPIC"):
        for setting in ("API_KEY", "BASE_URL", "CUSTOM_HEADERS"):
            monkeypatch.delenv(f"{vendor}_{setting}", raising=False)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("whip.effects.model.endpoint.FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=["openai", "anthropic"])
def api(request):
    return request.param
