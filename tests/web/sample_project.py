"""A support workflow whose replies and lenient judge come from a mock model, and the app that serves it."""

import json
from contextlib import contextmanager

from tests.support.model_server import Completion, ModelServer

PROGRAM = """
workflow Support
input ticket Ticket
output result Reply
class Ticket { text string }
class Read   { text string  topic string }
class Reply  { team string  body string }

tool classify(text string) -> string via python "tools:classify"
tool send(body string) via python "tools:send"

rule read
  when Ticket as t
=> {
  then topic <- call classify(t.text)
  done t -> record Read { text t.text  topic topic }
}

mark "read" after read

rule answer
  when Read as r
=> {
  done r
  then body <- prompt "Answer briefly: {{ r.text }}"
  then sent <- call send(body)
  complete result { team r.topic  body body }
}

gauge helpful {
  judge via prompt "Is this reply helpful? {{ result.body }}"
  expect P(ok) at least 0.5
}
"""

TOOLS = """
@whip.tool(repeatable=True)
async def classify(text: str) -> str:
    return "billing" if "refund" in text else "general"

@whip.tool
async def send(body: str) -> None:
    called("send")
"""


def answer_request(request):
    if request.schema:
        return {"ok": True, "reason": "the judge found it courteous"}
    instruction, _, text = request.prompt.partition(": ")
    greeting = "Dear customer, thank you" if "warmly" in instruction else "Thank you"
    return Completion(f"{greeting} for your message.\n\nWe are looking into this: {text}")


@contextmanager
def create_project(workspace):
    """Write `main.whip` and `new.whip` to `workspace`, and yield their model server."""
    with ModelServer(answer_request) as server:
        workspace.write_tools(TOOLS)
        workspace.write_program(PROGRAM)
        workspace.write_variant("briefly", "warmly")
        workspace.write("whip.toml", 'program = "main.whip"\n' + server.format_toml(price={"input": 1, "output": 4}))
        yield server


def pin_tickets(workspace, count):
    for number in range(count):
        run = workspace.project.run("main.whip", {"text": f"Please refund order {number}."})
        workspace.project.pin(run.id, at="read", name=f"order-{number:02}", expected={"team": "billing"})


@contextmanager
def start_app(workspace):
    """Run `whip ui` in a subprocess, and yield its URL."""
    with workspace.cli.start("ui", "--json") as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()
            errors = process.communicate(timeout=30)[1]
    assert "Traceback" not in errors, errors
