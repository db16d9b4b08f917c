"""`forget` erases a value wherever whip wrote it, and names what is left."""

import threading

import pytest

from tests.support.project_fixture import wait_until

EMAIL = "ann.lee@shop.example"
LOOKUP = """
workflow Lookup
input ticket Ticket
output result string
signal go { ok bool }
class Ticket { id string  customer string  wait bool? }
tool find(id string) -> string via python "lookup:find"
rule go when Ticket as t => {
  then note <- call find(t.id)
  case t.wait == true {
    true => { then signal <- wait go  complete result "done" }
    false => { complete result "done" }
  }
}
gauge fine { judge via python "lookup:judge"  expect P(ok) at least 0.9 }
"""


@pytest.fixture
def run_lookup(whip, workspace):
    """A function that runs a ticket whose tool returns `note`, and returns the run id."""
    workspace.write_program(LOOKUP)
    workspace.write("lookup.py", """
        import os, whip
        from tools import called, gate

        @whip.tool(repeatable=True)
        def find(id: str) -> str:
            return id.partition(":")[2][::-1]

        @whip.judge
        def judge(record):
            if os.environ.get("SLOW_JUDGE"):
                called("judge")
                gate("judge")
            return {"ok": False, "reason": "ANN.LEE" + "@shop.example is unhappy"}
    """)  # fmt: skip

    def run_ticket(customer, note="", wait=False):
        ticket = {"id": f"T:{note[::-1]}", "customer": customer, "wait": wait}
        return whip("run", "main.whip", "--input", ticket, "--json").assert_ok().json["run"]

    return run_ticket


def list_files_with_value(directory):
    return [path for path in directory.rglob("*") if path.is_file() and EMAIL.encode() in path.read_bytes().lower()]


def test_forget_erases_value_from_other_runs_reports_and_temporary_files(whip, workspace, run_lookup, tmp_path):
    own, other_case = run_lookup(EMAIL), run_lookup(EMAIL.upper())
    returned = run_lookup("bob@shop.example", f"see also\n{EMAIL.title()}.")
    unrelated = run_lookup("joann.lee@shop.example".replace("lee", "li"))
    whip("pin", "--all", "--as", "all", "--keep-personal-data").assert_ok()
    whip("suppose", "--all").assert_ok()
    whip("report").assert_ok()
    whip("report", "--out", tmp_path / "elsewhere" / "page.html").assert_ok()
    whip("gate", "--out", "gate")
    leftover = workspace.root / "pins" / ".old.json.4242"
    leftover.write_text(f'{{"customer": "{EMAIL}"')

    forgotten = whip("forget", f"customer={EMAIL}", "--apply", "--json").assert_ok().json
    assert (forgotten["runs"], len(forgotten["pins"]), forgotten["remaining"]) == ([own, other_case, returned], 3, [])
    assert {"report.html", "gate/report.html", "pins/.old.json.4242"} <= set(forgotten["files"])
    assert list_files_with_value(tmp_path) == []
    assert [run.id for run in workspace.project.runs()] == [unrelated]
    whip("verify").assert_ok()
    assert "[erased]" in whip("suppose", "--all", "--json").assert_ok().out  # The failing score of `unrelated` stays.


def test_forget_keeps_and_names_unfinished_run_of_another_input(whip, workspace, run_lookup):
    run_lookup(EMAIL)
    waiting = run_lookup("bob@shop.example", EMAIL, wait=True)
    workspace.write("improvements.yml", f"# requested by {EMAIL}\nimprovements: []\n")
    output = whip("forget", f"customer={EMAIL}", "--apply").assert_exit_code(3).out
    assert f"NOT ERASED:\n  run {waiting}: it has another input and is still waiting\n  improvements.yml" in output
    assert [run.id for run in workspace.project.runs()] == [waiting]


@pytest.mark.parametrize(
    ("value", "note", "exit_code"),
    [("Will", "we will call", 3), ("C-1", "C-1-2", 3), ("1042", "1042 items", 3), ("C-1", "C-10", 0), ("7", "7", 0)],
)
def test_forget_never_deletes_run_with_ambiguous_mention(whip, workspace, run_lookup, value, note, exit_code):
    run_lookup(value)
    other = run_lookup("someone", note)
    forgotten = whip("forget", f"customer={value}", "--apply", "--json").assert_exit_code(exit_code).json
    assert [other in location for location in forgotten["remaining"]] == [True] * bool(exit_code)
    assert [run.id for run in workspace.project.runs()] == [other]


def test_reason_of_judge_that_finishes_after_forget_is_not_stored(workspace, run_lookup, monkeypatch):
    run_lookup(EMAIL)
    workspace.project.pin("last", name="theirs", personal_data="keep")
    monkeypatch.setenv("SLOW_JUDGE", "1")
    experiment = threading.Thread(target=workspace.project.suppose, args=("theirs",))
    experiment.start()
    try:
        wait_until(lambda: ("judge",) in workspace.calls)
        assert workspace.project.forget("customer", EMAIL, apply=True).remaining == []
    finally:
        workspace.open_gate("judge")
        experiment.join()
    workspace.close()
    assert list_files_with_value(workspace.root) == []
