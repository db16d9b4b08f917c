from textwrap import dedent

import pytest

from tests.support.llama import llama  # noqa: F401
from tests.support.model_server import ModelServer

_IMPORTS = """\
import asyncio, json
import whip
from tools import called, gate

URL = {url!r}
"""


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def write_app(workspace, server, monkeypatch):
    """A function that writes `app.py`, in which `URL` is the server. The models `large` and `small` have prices."""
    for name in ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"):  # Otherwise it fetches them.
        monkeypatch.setenv(name, "True")
    workspace.write_tools("")

    def write_app(code, api="openai", settings=""):
        tables = [
            server.format_toml(name, api, model=name, price={"input": price, "output": price})
            for name, price in (("large", 100), ("small", 1))
        ]
        workspace.write("whip.toml", "\n".join(['program = "app.py"', *tables, settings]))
        workspace.write("app.py", _IMPORTS.format(url=server.base_url("anthropic")) + dedent(code))

    return write_app
