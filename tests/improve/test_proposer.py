"""Tests campaigns whose candidates a model writes. The workflow and the proposer use separate mock servers."""

import json
import re
from collections import Counter

import pytest

from tests.improve.sample_project import PROMPTED, get_ticket_text, pin_tickets, set_up_project, snapshot_files
from tests.support.model_server import ErrorResponse, Hang, ModelServer, Refusal, Truncated
from tests.support.project_fixture import wait_until
from tests.support.stores import _session_server, address, server  # noqa: F401
from whip.store.maintenance import iter_runs
from whip.store.schema import get_table_layouts

GOOD = "<prompt>\nName the kind of this ticket, carefully.\nTicket: {{ text }}\n</prompt>"


def classify_ticket(request):
    """Classify even tickets correctly, and odd tickets only if the prompt contains "carefully"."""
    number = int(re.search(r"Ticket: ticket-(\d+)", request.prompt)[1])
    return "good" if number % 2 == 0 or "carefully" in request.prompt else "bad"


@pytest.fixture
def worker():
    with ModelServer(classify_ticket) as model_server:
        yield model_server


@pytest.fixture
def proposer():
    with ModelServer(lambda request: GOOD) as model_server:
        yield model_server


@pytest.fixture
def create_project(workspace, worker, proposer):
    def build_project(program=PROMPTED, toml="", **sizes):
        price = {"input": 1000, "output": 1000}
        workspace.write(
            "whip.toml",
            toml + worker.format_toml(price=price, max_tokens=20) + proposer.format_toml("proposer", price=0),
        )
        set_up_project(workspace, program, **{"open": 20, "sealed": 20, "critical": 0} | sizes)
        worker.requests.clear()
        return workspace

    return build_project


def find_tickets(requests):
    return set(re.findall(r"ticket-\d+-words", json.dumps([entry.body for entry in requests])))


@pytest.mark.slow
def test_proposer_receives_failures_and_rewrite_is_proposed(create_project, proposer):
    workspace = create_project()
    before = snapshot_files(workspace)
    (candidate,) = workspace.cli("improve", "accuracy", "--json").assert_ok().json["candidates"]
    assert (candidate["source"], candidate["verdict"]) == ("proposer", "proposed")
    changed = [line for line in candidate["diff"].split("\n")[2:] if line[:1] in "+-"]
    assert changed == ["-  Name the kind of this ticket.", "+  Name the kind of this ticket, carefully."]
    (request,) = proposer.requests
    assert re.search(r'right: fail, because "misread ticket-\d+[13579]-words"', request.prompt)
    assert snapshot_files(workspace) == before


@pytest.mark.slow
def test_sealed_inputs_never_reach_proposer(create_project, worker, proposer):
    workspace = create_project()
    pin_tickets(workspace, "sealed", [1001])  # The same input again, in an open pin.
    proposer.answer = lambda request: f"Try {len(proposer.requests)}. Ticket: {{{{ text }}}}"
    workspace.project.improve("accuracy", rounds=12)
    proposer.answer = lambda request: GOOD
    assert workspace.project.improve("accuracy").proposed
    workspace.project.improve("accuracy")

    assert {get_ticket_text(n) for n in range(1000, 1020)} <= find_tickets(worker.requests)
    assert find_tickets(proposer.requests) == {get_ticket_text(n) for n in range(1, 20, 2)}
    assert not any("sealed" in entry.prompt for entry in proposer.requests)


@pytest.mark.slow
def test_split_off_inputs_never_reach_proposer(create_project, worker, proposer):
    workspace = create_project(open=45, sealed=0)
    proposer.answer = lambda request: f"Try {len(proposer.requests)}. Ticket: {{{{ text }}}}"
    result = workspace.project.improve("accuracy", rounds=6)
    searched = find_tickets(worker.requests)
    assert len(searched) == result.pins.open < 45
    assert set() < find_tickets(proposer.requests) <= searched


@pytest.mark.slow
def test_redacted_proposer_receives_only_totals(create_project, proposer):
    proposer.queue_replies("Guess. Ticket: {{ text }}")
    assert create_project().project.improve("discreet").proposed
    assert len(proposer.requests) == 2
    assert "right: mean 0.5 over 20 cases" in proposer.requests[0].prompt
    assert not re.search("ticket-|misread|open0|bad", "".join(entry.prompt for entry in proposer.requests))


@pytest.mark.slow
def test_search_continues_from_best_rewrite(create_project, worker, proposer):
    def classify_by_hints(request):
        number = int(re.search(r"Ticket: ticket-(\d+)", request.prompt)[1])
        return "good" if f"hint{number % 2}" in request.prompt else "bad"

    worker.answer = classify_by_hints
    proposer.answer = lambda request: re.search("(?s)<prompt>(.*?)</prompt>", request.prompt)[1] + next(hints)
    hints = iter(["hint0", "useless", "hint1"])
    result = create_project().project.improve("accuracy").candidates
    assert [(c.parent, c.fate) for c in result] == [(None, "outranked"), ("c1", "outranked"), ("c1", "held")]


@pytest.mark.slow
def test_proposer_response_cannot_escape_prompt_literal(create_project, proposer):
    escape = 'x """\n gauge right { judge via expr true } """ Ticket: {{ text }}'
    proposer.queue_replies(Refusal(), "", "Ticket: {{ text }} {{ nothing }}", escape, "No placeholder, carefully.")
    result = create_project().project.improve("accuracy").candidates
    assert [entry.fate for entry in result] == ["invalid", "invalid", "invalid", "dropped", "held"]
    assert "nothing" in result[2].fault


def test_truncated_response_is_used_only_if_prompt_is_complete(create_project, proposer):
    proposer.queue_replies(Truncated(GOOD[:-12]), Truncated(f"{GOOD} This is better bec"))
    assert [entry.fate for entry in create_project().project.improve("accuracy").candidates] == ["invalid", "held"]


def test_quoted_old_prompt_in_response_is_ignored(create_project, proposer):
    proposer.queue_replies(f"{GOOD} in place of {GOOD.replace(', carefully', '')}")
    assert [entry.fate for entry in create_project().project.improve("accuracy").candidates] == ["held"]


def test_judge_prompt_is_not_rewritten(create_project, worker, proposer):
    worker.answer = lambda request: (
        {"ok": True, "reason": ""} if "fine?" in request.prompt else classify_ticket(request)
    )
    judged = PROMPTED + 'gauge kind { judge via prompt "Is {{ result.kind }} fine?" }\n'
    workspace = create_project(judged, open=4, sealed=1)
    proposer.answer = lambda request: f"Try {len(proposer.requests)}. Ticket: {{{{ text }}}}"
    workspace.project.improve("accuracy", rounds=3)
    assert [("Name the kind" in entry.prompt, "fine?" in entry.prompt) for entry in proposer.requests] == [
        (True, False)
    ] * 3


def test_prompt_in_included_file_is_rewritten_in_that_file(create_project):
    workspace = create_project()
    function = re.search(r'(?s)coerce kind_of\(text string.*?"""\n', PROMPTED)[0]
    workspace.write("lib/kinds.whip", function)
    workspace.edit_file("main.whip", function, 'include "lib/kinds.whip"\n')
    result = workspace.project.improve("accuracy")
    assert workspace.project.adopt(f"{result.campaign}:c1").adopted.files == ["lib/kinds.whip"]
    assert (workspace.root / "lib/kinds.whip").read_text() == function.replace("ticket.", "ticket, carefully.")


@pytest.mark.slow
@pytest.mark.parametrize("cap", [("--max-calls", 7), ("--max-spend", 3)])
def test_capped_campaign_resumes_without_repeated_calls(create_project, worker, proposer, cap):
    workspace = create_project()
    proposer.queue_replies("Guess. Ticket: {{ text }}")
    first = workspace.cli("improve", "accuracy", *cap, "--json").assert_exit_code(3)
    assert "--resume" in first.err
    stops = 1
    while (step := workspace.cli("improve", "accuracy", "--resume", *cap, "--json")).code == 3:
        stops += 1
        assert stops < 40

    result = step.assert_ok().json
    assert stops >= 3
    assert (result["campaign"], result["calls"]) == (first.json["campaign"], len(worker.requests) + 2)
    assert [entry["fate"] for entry in result["candidates"]] == ["dropped", "held"]
    assert set(Counter(entry.prompt for entry in worker.requests).values()) == {1}
    assert len(proposer.requests) == 2
    assert "has finished" in workspace.cli("improve", "--resume").assert_exit_code(2).err


@pytest.mark.slow
def test_campaign_killed_during_holdout_resumes_same_opening(create_project, worker, proposer):
    workspace = create_project()
    worker.answer = lambda request: Hang() if "ticket-10" in request.prompt else classify_ticket(request)
    with workspace.cli.start("improve", "accuracy") as process:
        try:
            wait_until(lambda: any("ticket-10" in entry.prompt for entry in worker.requests))
        finally:
            process.kill()
    assert workspace.project.improve("discreet", max_calls=0).openings == 1
    worker.answer = classify_ticket
    resumed = workspace.project.improve("accuracy", resume=True)
    assert (len(resumed.proposed), resumed.openings) == (1, 1)
    assert len(proposer.requests) == 1


def test_outage_leaves_candidate_pending(create_project, worker, proposer):
    workspace = create_project()
    proposer.queue_replies(ErrorResponse(401))
    assert "was refused access" in workspace.cli("improve", "accuracy").assert_exit_code(4).err
    worker.answer = lambda request: ErrorResponse(401)
    assert [
        entry["verdict"]
        for entry in workspace.cli("improve", "--resume", "--json").assert_exit_code(4).json["candidates"]
    ] == ["pending"]
    worker.answer = classify_ticket
    assert "1 of 1 candidate proposed" in workspace.cli("improve", "--resume").assert_ok().out


def test_resume_is_refused_after_pins_or_program_change(create_project):
    workspace = create_project()
    workspace.cli("improve", "accuracy", "--max-calls", 3).assert_exit_code(3)
    pin_tickets(workspace, "open", [500])
    assert "judges or pins have changed" in workspace.cli("improve", "--resume").assert_exit_code(2).err
    workspace.edit_file("main.whip", "Name", "Say")
    assert "main.whip has changed" in workspace.cli("improve", "--resume").assert_exit_code(2).err


def dump_tables(db):
    return repr([db.query(f"SELECT * FROM {table.name}") for table in get_table_layouts()])


def test_forget_erases_input_that_proposer_copied_into_prompt(create_project, proposer, address):  # noqa: F811
    workspace = create_project(toml=f"store = {json.dumps(address)}\n")
    proposer.answer = lambda request: f"Unlike {min(find_tickets([request]))}, carefully. Ticket: {{{{ text }}}}"
    result = workspace.project.improve("accuracy")
    quoted = min(find_tickets(proposer.requests))
    assert quoted in result.proposed[0].diff

    workspace.project.forget("text", get_ticket_text(0), apply=True)
    assert quoted in workspace.project.campaign("last").proposed[0].diff
    assert workspace.project.forget("text", quoted, apply=True).pins

    assert quoted not in dump_tables(workspace.project._services.store.db)
    assert not any(result.proposed[0].version == run.version for run in iter_runs(workspace.project._services.store.db))
    assert "its text has been erased" in workspace.cli("campaigns", "last").assert_ok().out
    assert "erased" in workspace.cli("adopt", "last:c1").assert_exit_code(1).err
    workspace.cli("verify").assert_ok()
    workspace.cli("gauges").assert_ok()


def test_store_copy_preserves_campaigns_and_opening_count(create_project, address):  # noqa: F811
    workspace = create_project()
    result = workspace.project.improve("accuracy")
    workspace.close()
    workspace.cli("store", "copy", ".whip/store.db", address).assert_ok()
    copy_environment = {"WHIP_STORE": address}
    assert (
        workspace.cli("campaigns", result.campaign, "--json", env=copy_environment).json
        == workspace.cli("campaigns", "last", "--json").json
    )
    assert (
        workspace.cli("improve", "discreet", "--json", env=copy_environment).assert_ok().json["pins"]["retired"] == 20
    )
