"""A run that repeats a growing history takes linear space, on both front ends, and a runaway run meets a limit."""

import json
import random
import tracemalloc

import pytest

from tests.support.model_server import Completion, ModelServer
from whip import WhipError

TOOLS = """
import random

def generate_text(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz    ", k=length))

@whip.tool(repeatable=True)
def fetch_page(number: int) -> str:
    return generate_text(number, 1000) + os.environ.get(f"PAGE_{number}", "")

@whip.tool(repeatable=True)
def count_items(items: object) -> int:
    return len(items)
"""

PYTHON = """
import whip
from tools import count_items, fetch_page

@whip.workflow
def history(count: int) -> int:
    messages = []
    while (number := count_items(messages)) < count:
        messages.append({"role": "tool", "content": fetch_page(number)})
    return len(messages)

@whip.gauge(history)
def has_every_page(record):
    return len(record["effects"][-1]["args"]["items"]) == record["result"]

@whip.workflow
def transcript(count: int) -> int:
    text = ""
    for number in range(count):
        text += fetch_page(number)
        length = count_items(text)
    return length

@whip.workflow
def chat() -> int:
    messages = []
    while text := whip.wait_for_signal("user.said", dict)["text"]:
        messages.append({"role": "user", "content": text})
        count_items(messages)
    return len(messages)
"""

RULES = """
workflow history {
  input count int  output result string
  tool fetch_page(number int) -> string via python "tools:fetch_page"
  agent researcher { tools [fetch_page]  max_turns 1000 }
  rule research when count as c => {
    then turn <- tell researcher "{{ c.value }}"
    complete result turn.summary
  }
}
workflow transcript {
  input count int  output result int
  class Transcript { text string  steps int }
  tool fetch_page(number int) -> string via python "tools:fetch_page"
  rule begin when started => { record Transcript { text ""  steps 0 } }
  rule extend when count as c when Transcript as t where t.steps < c.value => {
    then page <- call fetch_page(t.steps)
    done t -> record Transcript { text "{{ t.text }}{{ page }}"  steps t.steps + 1 }
  }
  rule finish when count as c when Transcript as t where t.steps == c.value => { complete result t.steps }
}
"""

on_both_front_ends = pytest.mark.parametrize("program", ["main.whip", "app.py"])


def answer_request(request):
    call_count = len(request.tool_results)
    return Completion(calls=[("fetch_page", {"number": call_count})]) if call_count < int(request.prompt) else "Done."


@pytest.fixture
def workspace(workspace):
    workspace.write_tools(TOOLS)
    workspace.write("app.py", PYTHON)
    workspace.write_program(RULES)
    with ModelServer(answer_request) as server:
        workspace.write("whip.toml", server.format_toml())
        yield workspace


def run_workflow(workspace, program, workflow, count):
    return workspace.project.run(program, {"count": count}, root=workflow)


def count_stored_bytes(workspace):
    with workspace.connect_database() as db:
        return sum(len(data) for (data,) in db.query("SELECT data FROM log UNION ALL SELECT data FROM blobs"))


def generate_page(number):
    return "".join(random.Random(number).choices("abcdefghijklmnopqrstuvwxyz    ", k=1000))


@pytest.mark.slow
@on_both_front_ends
@pytest.mark.parametrize("workflow", ["history", "transcript"])
def test_store_and_pin_grow_linearly(workspace, program, workflow):
    run = run_workflow(workspace, program, workflow, 40)
    workspace.cli("pin", run.id, "--as", "case").assert_ok()

    text = (workspace.root / "pins/case.json").read_text()
    assert run.status == "completed"
    assert count_stored_bytes(workspace) < 40 * 2500
    assert len(text) < 40 * 4000
    assert text.count(generate_page(20)) == 1
    assert max(map(len, text.splitlines())) < 4000
    workspace.cli("verify").assert_ok()
    workspace.cli("suppose", "case").assert_ok()


def test_every_version_of_a_transcript_can_be_read(workspace):
    expected = ["".join(map(generate_page, range(count))) for count in range(41)]
    facts = workspace.project.facts(run_workflow(workspace, "main.whip", "transcript", 40).id, consumed=True)
    assert [fact.value["text"] for fact in facts if fact.name == "Transcript"] == expected
    effects = workspace.project.effects(run_workflow(workspace, "app.py", "transcript", 40).id)
    assert [effect.request.args["items"] for effect in effects if effect.target == "count_items"] == expected[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "workflow"), [("main.whip", "transcript"), ("app.py", "transcript"), ("app.py", "history")]
)
def test_memory_follows_live_state(workspace, program, workflow):
    run_workflow(workspace, program, workflow, 1)
    tracemalloc.start()
    try:
        run = run_workflow(workspace, program, workflow, 200)  # All versions together take 20 MB.
        assert workspace.project.status(run.id).status == "completed"
        assert workspace.project.verify().ok
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_reopened", [False, True])
def test_resumed_run_copies_from_its_stored_events(workspace, is_reopened):
    run = workspace.project.run("app.py", root="chat")
    for text in [*map(generate_page, range(20)), ""]:
        workspace.project.signal(run.id, "user.said", {"text": text})
        run = workspace.project.resume(run.id)
        if is_reopened:
            workspace.close()

    last_request = [effect for effect in workspace.project.effects(run.id) if effect.target == "count_items"][
        -1
    ].request
    assert run.result == 20
    assert last_request.args["items"] == [{"role": "user", "content": generate_page(number)} for number in range(20)]
    assert count_stored_bytes(workspace) < 20 * 3500


@pytest.mark.slow
@on_both_front_ends
@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("logged_mb", "over 1 MB of events with no signal or timer in between"),
        ("stored_mb", "over 1 MB stored for one"),
    ],
)
def test_runaway_run_fails_at_size_limit(workspace, monkeypatch, program, limit, reason):
    workspace.write("whip.toml", f"[limits]\n{limit} = 1")
    for number in range(30) if limit == "stored_mb" else ():
        monkeypatch.setenv(f"PAGE_{number}", random.Random(number).randbytes(50_000).hex())
    run = run_workflow(workspace, program, "transcript", 10**9)
    assert (run.status, run.failure_kind) == ("failed", "loop")
    assert run.reason.startswith(reason)


@on_both_front_ends
@pytest.mark.parametrize("workflow", ["history", "transcript"])
def test_redaction_and_erasure_reach_copied_values(workspace, monkeypatch, program, workflow):
    email, secret = "kim.lee@mail.test", "s3cret-" + "9f8e7d6c" * 3
    monkeypatch.setenv("SERVICE_API_KEY", secret)
    monkeypatch.setenv("PAGE_9", f" {email} {secret} ")
    run = run_workflow(workspace, program, workflow, 14)

    with pytest.raises(WhipError, match="email address"):
        workspace.project.pin(run.id, name="case")
    workspace.cli("pin", run.id, "--as", "case", "--redact").assert_ok()
    log = json.dumps([entry.data for entry in workspace.project.log(run.id)])
    assert log.count(email) == log.count(f"{email} [redacted]") > 4
    assert email not in (workspace.root / "pins/case.json").read_text()

    workspace.cli("forget", f"count={email}", "--apply").assert_ok()
    assert count_stored_bytes(workspace) == 0


def test_forget_finds_value_that_spans_two_steps(workspace, monkeypatch):
    monkeypatch.setenv("PAGE_30", " kim.lee@mail.test/")
    identifier = f"kim.lee@mail.test/{generate_page(31).split()[0]}"
    run_workflow(workspace, "app.py", "transcript", 35)
    workspace.cli("forget", f"count={identifier}", "--apply").assert_ok()
    assert count_stored_bytes(workspace) == 0
