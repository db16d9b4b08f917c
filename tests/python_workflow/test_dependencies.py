"""An edit that changes what a tool returns is never hidden behind a recorded or shared outcome."""

import pytest

from tests.support.release_project import get_finding_rules

WORKFLOW = """
{setup}

@whip.workflow
def main(number: int) -> str:
    {before}
    text = {call}
    {after}
    return text

@whip.gauge(main, at_least=0.9)
def correct(record):
    return record["result"] == "good"
"""
IDENTITY = "@whip.tool(repeatable=True)\ndef identity(value):\n    return {}\n"
CLASS = """
class Index:
    def __init__(self, words): self._words = words
    @whip.tool(repeatable=True)
    def search(self): return self._words[0]
"""

# Each program is right until `'good'` in it becomes `'bad'`.
PROGRAMS = {
    "captured variable": ("", "(lambda word: whip.tool(repeatable=True)(lambda: word)())('good')"),
    "receiver's private state": (f"{CLASS}INDEX = Index(['good'])", "INDEX.search()"),
    "receiver built in body": (CLASS, "Index(['good']).search()"),
    "function argument": (f"{IDENTITY.format('value()')}def get_word(): return 'good'", "identity(get_word)"),
    "lambda argument": (IDENTITY.format("value()"), "identity(lambda: 'good')"),
    "class argument": (f"{IDENTITY.format('value.WORD')}class Schema: WORD = 'good'", "identity(Schema)"),
    "method of argument": (
        f"{IDENTITY.format('value.render()')}class Prompt:\n    def render(self): return 'good'",
        "identity(Prompt())",
    ),
    "opaque argument": (f"import string\n{IDENTITY.format('value.template')}", "identity(string.Template('good'))"),
    "global set by body": (
        f"STATE = {{}}\n{IDENTITY.format('STATE[0]')}def configure(): STATE[0] = 'good'",
        "configure() or identity(0)",
    ),
    "context variable": (
        f"import contextvars\nWORD = contextvars.ContextVar('word')\n{IDENTITY.format('WORD.get()')}",
        "WORD.set('good') and identity(0)",
    ),
    "tool from factory": (
        "def build_tool(word):\n    @whip.tool(repeatable=True)\n    def say(): return word\n    return say\n"
        "say_word = build_tool('good')",
        "say_word()",
    ),
    "wrapped function": (
        "import functools\nsay = whip.tool(repeatable=True)(functools.partial(lambda word: word, 'good'))",
        "say()",
    ),
    "key order": (IDENTITY.format("next(iter(value))"), "identity(dict.fromkeys(['good', 'bad', 'go' + 'od']))"),
}


def pin_inputs(workspace, **options):
    for run in workspace.project.run_many("app.py", [1, 2]):
        assert run.result == "good", run.reason
        workspace.project.pin(run.id, name=run.id, critical=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("is_in_prefix", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_edit_of_what_tool_receives_is_refuted(workspace, write_app, name, is_in_prefix):
    (setup, call), marks = PROGRAMS[name], ["whip.mark('cut')", ""]
    write_app(WORKFLOW.format(setup=setup, call=call, before=marks[is_in_prefix], after=marks[not is_in_prefix]))
    pin_inputs(workspace, at="cut")
    assert workspace.project.suppose(all=True).gauges["correct"].ties == 2

    workspace.edit_file("app.py", "'good'", "'bad'")

    assert workspace.project.settle("correct").verdict == "refuted"
    assert not workspace.project.gate().passed


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        (f"{CLASS}INDEX = Index([read_word()])", "INDEX.search()"),
        (CLASS, "Index([read_word()]).search()"),
        (CLASS, "Index([load_word()]).search()"),
        ("", "(lambda word: whip.tool(repeatable=True)(lambda: word)())(read_word())"),
    ],
    ids=["at import", "by body", "by earlier tool", "captured"],
)
def test_changed_file_behind_what_tool_receives_is_refuted(workspace, write_app, setup, call):
    workspace.write("word.txt", "good")
    readers = f"def read_word(): return open({str(workspace.root / 'word.txt')!r}).read()\n"
    readers += "@whip.tool(repeatable=True)\ndef load_word(): return read_word()\n"
    write_app(WORKFLOW.format(setup=readers + setup, call=call, before="", after="whip.mark('cut')"))
    pin_inputs(workspace, at="cut")

    workspace.write("word.txt", "bad")

    assert workspace.project.settle("correct").verdict == "refuted"


@pytest.mark.parametrize("name", ["receiver's private state", "function argument", "method of argument"])
def test_edit_after_mark_keeps_prefix_with_module_level_objects(workspace, write_app, name):
    setup, call = PROGRAMS[name]
    write_app(WORKFLOW.format(setup=setup, call=call, before="", after="whip.mark('cut')"))
    workspace.project.pin(workspace.project.run("app.py", 1).id, at="cut", name="case")
    new = workspace.write_variant("return text", "return text.upper()", of="app.py", name="new.py")

    (case,) = workspace.project.suppose("case", program=new).cases

    assert (case.mode, case.unexercised, case.result) == ("prefix-replay", (), "GOOD")


def test_gauge_that_workflow_calls_is_part_of_version(workspace, write_app):
    write_app(
        WORKFLOW.format(setup="", call="pick_word({})", before="", after="")
        + """
@whip.gauge(main)
def pick_word(record):
    return 'good'
"""
    )
    pin_inputs(workspace)
    workspace.project.suppose(all=True)

    workspace.edit_file("app.py", "'good'", "'bad'")

    assert {case.result for case in workspace.project.suppose(all=True).cases} == {"bad"}


def test_tool_that_changes_its_argument_blocks_replay(workspace, write_app):
    setup = "@whip.tool(repeatable=True)\ndef extend(words): words.append('good')"
    call = "extend(words := ['bad']) or words[-1]"
    write_app(WORKFLOW.format(setup=setup, call=call, before="", after="whip.mark('cut')"))
    run = workspace.project.run("app.py", 1)

    (warning,) = workspace.project.pin(run.id, at="cut", name="case").warnings
    (case,) = workspace.project.suppose("case").cases

    assert (run.result, case.status) == ("good", "blocked")
    assert all("its argument `words` changed during the call" in text for text in (warning, case.reason))


def test_edited_outward_tool_inside_function_blocks_gate(workspace, write_app):
    nested = "@whip.tool\n    def send(): return called('send') or 'good'"
    write_app(WORKFLOW.format(setup="", call="send()", before=nested, after=""))
    workspace.project.pin(workspace.project.run("app.py", 1).id, name="case")
    workspace.edit_file("app.py", "return text", "return text.strip()")
    workspace.cli("gate").assert_ok()

    workspace.edit_file("app.py", "called('send')", "caled('send')")

    assert get_finding_rules(workspace.cli("gate", "--json").assert_exit_code(1).json) == ["tool-changed:send"]
    workspace.cli("gate", "--accept-tool-change", "send").assert_ok()
    assert workspace.calls == [("send",)]


def test_outward_call_on_existing_thread_blocks_experiment(workspace, write_app):
    setup = """
import contextlib, queue
JOBS = queue.Queue()

@whip.tool
def send(): called("send")

def serve_jobs():
    while job := JOBS.get():
        with contextlib.suppress(Exception):
            job()
        JOBS.task_done()

threading.Thread(target=serve_jobs, daemon=True).start()
"""
    write_app(WORKFLOW.format(setup=setup, call="'good'", before="JOBS.put(send); JOBS.join()", after=""))
    workspace.project.pin(workspace.project.run("app.py", 1).id, name="case")

    (case,) = workspace.project.suppose("case").cases

    assert (case.status, workspace.calls) == ("blocked", [("send",)])
    assert "`send` is called on a thread that the workflow did not start" in case.reason
