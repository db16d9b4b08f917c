"""The quick suite's share: LangChain's core alone, which needs no model."""

import subprocess

APP = '''
import whip
from langchain_core.tools import StructuredTool
from tools import called

@whip.workflow
def answer(text: str) -> str:
    def refund(order: str) -> str:
        """Refund an order."""
        called("refund", order)
        return f"refunded {order}"

    return StructuredTool.from_function(refund).invoke({"order": text})

@whip.gauge(answer)
def is_refunded(record):
    return record["result"] == "refunded A-1"
'''


def test_undeclared_tool_is_held_even_if_only_candidate_declares_it_repeatable(workspace, record_case, suppose_case):
    def run_git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        subprocess.run(["git", *identity, *arguments], cwd=workspace.root, check=True, capture_output=True)

    workspace.write_tools("")
    workspace.write("app.py", APP)
    workspace.write("whip.toml", 'program = "app.py"')
    assert record_case()[1] == {"refund": 1}
    assert suppose_case()["result"] == "refunded A-1"
    run_git("init")
    run_git("add", "app.py", "tools.py", "whip.toml")
    run_git("commit", "-m", "Refund orders")
    workspace.write("whip.toml", 'program = "app.py"\ntools.refund.repeatable = true')

    output = workspace.cli("gate", "--baseline", "HEAD").assert_ok().out

    assert "held on both sides, because one of them declares it outward: refund" in output
    assert workspace.calls == []


JUDGE = """
@whip.gauge(answer)
def looks_up(record):
    return StructuredTool.from_function(lambda: called("lookup") >= 0, name="lookup", description="Find.").invoke({})
"""


def test_judge_runs_framework_tool_only_if_it_is_declared(workspace, record_case):
    workspace.write_tools("")
    workspace.write("app.py", APP + JUDGE)
    record_case()
    assert "the judge calls the outward tool `lookup`" in workspace.cli("suppose", "case", "--json").out
    assert workspace.calls == []

    workspace.write("whip.toml", "tools.lookup.repeatable = true")

    workspace.cli("suppose", "case").assert_ok()
    assert set(workspace.pop_call_counts()) == {"lookup"}
