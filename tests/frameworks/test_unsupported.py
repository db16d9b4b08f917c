"""A framework that whip cannot intercept. A small package of the framework's name stands for another release."""

import pytest

APP = """
import whip
from tools import called

@whip.tool(repeatable=True)
def consult(text: str) -> str:
    try:
        from langchain_core.tools.base import BaseTool
    except Exception:
        return "caught"
    return BaseTool().run(lambda: called("refund"))

@whip.workflow
def answer(text: str) -> str:
    return consult(text)
"""
WITH_HOOKS = """
class BaseTool:
    def run(self, function):
        return function()
    arun = _run = _arun = _filter_injected_args = run
"""


@pytest.mark.parametrize(
    ("version", "source", "cause"),
    [("1.99", "class BaseTool: pass", "_filter_injected_args"), ("2.0", WITH_HOOKS, "only version 1 is supported")],
    ids=["missing hook", "unknown version"],
)
def test_experiment_stops_and_names_framework(workspace, tmp_path, version, source, cause):
    packages = tmp_path / "site-packages"
    files = {
        "langchain_core/__init__.py": "",
        "langchain_core/tools/base.py": source,
        f"langchain_core-{version}.dist-info/METADATA": f"Name: langchain-core\nVersion: {version}\n",
    }
    for name, text in files.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    workspace.write_tools("")
    workspace.write("whip.toml", 'program = "app.py"')
    workspace.write("app.py", APP.replace("return consult(text)", "return text"))
    workspace.cli("run", "--input", {"text": "A-1"}).assert_ok()
    workspace.cli("pin", "last", "--as", "case").assert_ok()
    workspace.write("app.py", APP)

    result = workspace.cli.run_subprocess("suppose", "case", "--json", env={"PYTHONPATH": str(packages)})

    reason = result.assert_exit_code(3).json["cases"][0]["reason"]
    assert f"whip cannot hold the tools of langchain-core {version}" in reason
    assert cause in reason
    assert workspace.calls == []
