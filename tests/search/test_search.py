import csv
import io
import shutil
import sqlite3
from contextlib import closing

import pytest

import whip
from tests.formats.sample import SAMPLES
from tests.support.model_server import Completion, ModelServer

PROGRAM = """
workflow Triage
input ticket Ticket
output result Routing

class Ticket  { id string  text string  tags string[]?  amount float? }
class Routing { id string  team string }

rule route when Ticket as t => {
  done t
  complete result { id t.id  team "general" }
}

gauge is_first { judge via expr result.id == "T-1"  expect P(ok) at least 0.9 }
"""
TICKETS = [
    {"id": "T-1", "text": "Die STRASSE ist\n  gesperrt", "tags": ["vip", "eu"], "amount": 3.0},
    {"id": "T-10", "text": "100% of my_order is missing"},
    {"id": "T-2", "text": '=HYPERLINK("x") 1000 of my order \x1b[2J'},
]
CHAT_PROGRAM = """
workflow Chat(question: string) -> string
signal reply { text string }
class Asked { text string }
agent clerk { instructions "Mention the loyalty scheme." }

rule ask when started => {
  then turn <- tell clerk "Greet the customer"
  then answer <- wait reply
  complete result "closed"
}
"""


@pytest.fixture
def runs(workspace):
    workspace.write_program(PROGRAM)
    return {ticket["id"]: workspace.project.run("main.whip", ticket).id for ticket in TICKETS}


def find_tickets(workspace, **filters):
    return [run.input["ticket"]["id"] for run in workspace.project.runs(**filters)]


def test_list_shows_input_and_result(workspace, runs):
    row = workspace.cli("runs").assert_ok().out.splitlines()[-1]
    assert "T-1 · Die STRASSE ist gesperrt" in row
    assert row.endswith("T-1 · general")
    assert workspace.cli("runs", "-n", 1, "--json").json["result"] == {"id": "T-2", "team": "general"}


def test_filters_select_runs(workspace, runs):
    for filters, expected in [
        ({"contains": "straße ist gesperrt"}, ["T-1"]),
        ({"contains": "100%"}, ["T-10"]),
        ({"contains": "my_order"}, ["T-10"]),
        ({"contains": ["general", "ORDER"]}, ["T-2", "T-10"]),
        ({"contains": "ticket"}, []),
        ({"where": "id=T-1"}, ["T-1"]),
        ({"where": "id=t-1"}, []),
        ({"where": {"input.ticket.tags": "vip", "ticket.amount": 3}}, ["T-1"]),
        ({"where": {"amount": None}}, ["T-2", "T-10"]),
        ({"where": "result.team=general", "contains": "missing"}, ["T-10"]),
        ({"where": "result.team=general", "status": "failed"}, []),
        ({"failing": "is_first"}, ["T-2", "T-10"]),
        ({"failing": "is_first", "contains": "order", "limit": 1}, ["T-2"]),
    ]:
        assert find_tickets(workspace, **filters) == expected, filters


@pytest.mark.parametrize("filters", [{}, {"contains": "general"}])
def test_pages_cover_each_run_once_while_runs_start(workspace, runs, filters):
    assert find_tickets(workspace, limit=2, **filters) == ["T-2", "T-10"]
    workspace.project.run("main.whip", {"id": "T-3", "text": "new"})
    assert find_tickets(workspace, limit=2, before=runs["T-10"], **filters) == ["T-1"]
    assert find_tickets(workspace, limit=1, **filters) == ["T-3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--where", "result.taem=general"], "result.team"),
        (["--where", "id"], "'id' is not PATH=VALUE"),
        (["--contains", " "], "`contains` must have 1 to 1,000 characters"),
        (["--failing", "unknown"], "there is no gauge `unknown`"),
        (["--csv", "--json"], "not both"),
    ],
)
def test_invalid_filter_exits_2(workspace, runs, arguments, message):
    assert message in workspace.cli("runs", *arguments).assert_exit_code(2).err


def test_search_covers_messages_and_signals_that_arrive_after_indexing(workspace):
    with ModelServer(lambda request: Completion("Good morning from the bakery")) as server:
        workspace.write("whip.toml", server.format_toml())
        project = workspace.project
        run = project.run(workspace.write_program(CHAT_PROGRAM), "hello").id

        def count_matches(*texts):
            return [len(project.runs(contains=text)) for text in texts]

        assert count_matches("greet the", "bakery", "loyalty", "croissant", "closed") == [1, 1, 0, 0, 0]
        project.signal(run, "reply", {"text": "One croissant"})
        project.resume(run)
        assert count_matches("croissant", "closed") == [1, 1]


def test_runs_write_no_documents_and_forget_erases_them(workspace, runs):
    def read_documents():
        with workspace.connect_database() as db:
            return [text for (text,) in db.query("SELECT content FROM search_documents")]

    assert read_documents() == []
    assert find_tickets(workspace, contains="my_order") == ["T-10"]
    workspace.cli("forget", "id=T-10", "--apply").assert_ok()
    assert find_tickets(workspace, contains="my_order") == []
    assert len(read_documents()) == 2
    assert not any(
        b"my_order" in file.read_bytes() for file in workspace.root.glob(".whip/store.db*") if file.is_file()
    )


def test_root_run_matches_the_text_of_its_children(workspace):
    program = """
    workflow Parent(name: string) -> int {
      rule start when started => {
        then size <- invoke Child { text "child secret" }
        complete result size
      }
    }
    workflow Child(text: string) -> int {
      rule start when started => { complete result 1 }
    }
    """
    project = workspace.project
    project.run(workspace.write_program(program), "x", root="Parent")
    assert [run.workflow for run in project.runs(contains="secret")] == ["Parent"]
    assert [run.workflow for run in project.runs(where="text=child secret", children=True)] == ["Child"]


def test_search_covers_a_format_1_store(tmp_path):
    directory = shutil.copytree(SAMPLES / "1", tmp_path / "sample")
    (directory / ".whip").mkdir()
    with closing(sqlite3.connect(directory / ".whip/store.db")) as store:
        store.executescript((directory / "store.sql").read_text())
    with whip.Project(directory) as project:
        for filters in ({"contains": "p-3"}, {"where": "order=P-3"}):
            (run,) = project.runs(**filters)
            assert [value["order"] for value in run.input.values()] == ["P-3"]


def test_csv_is_safe_in_a_spreadsheet(workspace, runs):
    text = workspace.cli("runs", "--where", "id=T-2", "--csv").assert_ok().out
    (row,) = csv.DictReader(io.StringIO(text.removeprefix("\ufeff")))
    assert row["run"] == runs["T-2"]
    assert row["input.ticket.text"] == '\'=HYPERLINK("x") 1000 of my order \\u001b[2J'
    assert (row["result.team"], row["expected.team"]) == ("general", "")
