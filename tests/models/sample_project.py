"""A support workflow with one model call before its mark, one after it, and a model judge."""

import json

PROGRAM = """
workflow Desk(ticket: Ticket) -> Reply

class Ticket     { text string }
class Verdict    { priority "urgent" | "routine" }
class Assessment { text string  priority "urgent" | "routine" }
class Reply      { priority "urgent" | "routine"  body string }
class Grade      { ok bool }

coerce classify(text string) -> Verdict "Classify: {{ text }}"
coerce grade(body string) -> Grade { prompt "Grade: {{ body }}"  provider judge }

rule triage when Ticket as t => {
  then verdict <- coerce classify(t.text)
  done t -> record Assessment from t { priority verdict.priority }
}

mark "assessed" after triage

rule respond when Assessment as a => {
  then body <- prompt "Answer: {{ a.text }}" using writer
  complete result { priority a.priority  body body }
}

gauge helpful { judge via coerce grade(result.body)  expect P(ok) at least 0.7 }
"""
TICKET = {"text": "The site is down."}


def create_support_project(workspace, server, api="openai", **settings):
    """Write the project. Each model is named after its table, and replies echo the prompt, so all are distinct."""
    names = ("default", "writer", "judge", "other")
    tables = [server.format_toml(name, api, model=name, **settings) for name in names]
    workspace.write("whip.toml", "\n".join(['program = "main.whip"', *tables]))
    workspace.write_program(PROGRAM)
    workspace.write_variant("Answer:", "Answer kindly:")
    server.answer = answer_request
    return workspace.cli


def answer_request(request):
    if request.prompt.startswith("Classify"):
        return {"priority": "urgent"}
    return {"ok": True} if request.prompt.startswith("Grade") else request.prompt


def write_tickets(workspace, count):
    return workspace.write("tickets.jsonl", "".join(json.dumps({"text": f"Ticket {n}"}) + "\n" for n in range(count)))


def pin_tickets(workspace, server, count):
    workspace.cli("pin", "at", "assessed", "--from", write_tickets(workspace, count), "--as", "case").assert_ok()
    server.requests.clear()
