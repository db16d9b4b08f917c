"""A LangChain agent against a real llama-server. `.ci/llama` provides the server and a small model."""

import pytest

from tests.frameworks.agents import write_app

pytestmark = pytest.mark.llama

# The small model cannot call tools, so it chooses through a structured output and the workflow invokes the tool.
APP = '''
MODEL = ChatOpenAI(model="small", base_url=BASE_URL, api_key="none", temperature=0, max_tokens=24)
CHOICE = {
    "title": "choice",
    "type": "object",
    "properties": {"position": {"enum": ["window", "aisle"]}},
    "required": ["position"],
    "additionalProperties": False,
}

@tool
@whip.tool(stand_in=lambda position: f"moved to {position}")
def change_seat(position: str) -> str:
    """Move the passenger."""
    called("change_seat", position)
    return f"moved to {position}"

greeter = build_agent("Greet the passenger.")

@whip.workflow
async def answer(text: str) -> list[str]:
    greeting = await ask_streaming(greeter, text)
    whip.mark("greeted")
    choice = await MODEL.with_structured_output(CHOICE).ainvoke([("system", "Choose a seat."), ("user", text)])
    return [greeting, await change_seat.ainvoke(choice)]
'''


def test_edited_instruction_costs_one_call_and_changes_no_seat(workspace, llama, suppose_case):
    write_app(workspace, "langchain", f"{llama.address}/v1", APP)
    run = workspace.project.run("app.py", {"text": "A window seat, please."})
    assert (llama.count_new_requests(), workspace.pop_call_counts()) == (2, {"change_seat": 1})
    workspace.cli("pin", run.id, "at", "greeted", "--as", "case").assert_ok()
    workspace.edit_file("app.py", "Choose a seat.", "Choose a position.")

    case = suppose_case()

    assert case["result"][0] == run.result[0] != ""
    assert [held["target"] for held in case["held"]] == ["change_seat"]
    assert (llama.count_new_requests(), workspace.calls) == (1, [])
