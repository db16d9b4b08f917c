import csv
import io

import pytest

from whip.errors import WhipError

PROGRAM = """
workflow Triage(ticket: Ticket) -> Routing
class Ticket  { id string  text string }
class Routing { team string  priority int }
rule route when Ticket as t => { complete result { team "general"  priority 1 } }
gauge team_correct { judge via expr result.team == expected.team  expect P(ok) at least 0.9 }
"""


@pytest.fixture
def runs(workspace):
    workspace.write_program(PROGRAM)
    tickets = [
        {"id": "T-1", "text": "A refund, please"},
        {"id": "T-2", "text": "Hello"},
        {"id": "T-3", "text": "Refund"},
    ]
    return [workspace.project.run("main.whip", ticket).id for ticket in tickets]


def test_exported_csv_is_read_back_as_labels(workspace, runs):
    project = workspace.project
    project.pin(runs[0], name="first")
    project.label_run(runs[2], {"team": "=general", "priority": -2})
    rows = list(csv.DictReader(io.StringIO(workspace.cli("runs", "--csv").assert_ok().out.removeprefix("\ufeff"))))
    assert (rows[0]["expected.team"], rows[0]["expected.priority"]) == ("'=general", "-2")
    rows[2] |= {"expected.team": "billing", "expected.priority": "3"}
    with (workspace.root / "review.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=";").writerows(
            [[name.replace("_", " ").title() for name in rows[0]], *(row.values() for row in rows)]
        )

    summary = workspace.cli("label", "review.csv", "--key", "run", "--json").assert_ok().json
    assert summary == {"rows": 3, "pins": 1, "runs": 2, "unmatched": []}
    assert [pin.expected for pin in project.pins()] == [{"team": "billing", "priority": 3}]
    assert project.pin(runs[2], name="third").expected == {"team": "=general", "priority": -2}
    assert project.pin(runs[1], name="second").expected is None


def test_label_run_scores_the_run_and_updates_its_pins(workspace, runs):
    project = workspace.project
    project.pin(runs[0], name="first", expected={"priority": 2})
    assert project.label_run(runs[0][:12], {"team": "billing"}).pins == 1
    assert project.pins()[0].expected == {"priority": 2, "team": "billing"}
    assert [run.id for run in project.runs(failing="team_correct")] == runs[:1]
    with pytest.raises(WhipError, match="`expected` is None"):
        project.label_run(runs[0], None)


def test_key_that_no_input_has_exits_2(workspace, runs):
    file = workspace.write("labels.csv", "ticket_id,team\nT-1,billing\n")
    error = workspace.cli("label", file, "--key", "ticket_id").assert_exit_code(2).err
    assert "no input of a run or a pin has the field `ticket_id`" in error
    assert "ticket.id" in error


def test_pin_selects_with_the_search_filters(workspace, runs):
    pins = workspace.cli("pin", "--contains", "refund", "--as", "refund", "--json").assert_ok().rows
    assert [(pin["run"], pin["chosen"]) for pin in pins] == [(runs[0], "hand"), (runs[2], "hand")]
    corpus = workspace.project.pin_runs(name="one", contains="refund", where={"id": "T-3"})
    assert [pin.run for pin in corpus.pins] == runs[2:]
    assert "no runs match" in workspace.cli("pin", "--contains", "absent", "--as", "none").assert_exit_code(2).err
