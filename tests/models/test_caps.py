"""Caps and outages stop an experiment, and resuming it repeats no model call."""

from collections import Counter

import pytest

from tests.models.sample_project import answer_request, create_support_project, pin_tickets, write_tickets
from tests.support.model_server import QUOTA, Completion, ErrorResponse
from whip import Paused

PIN = ("pin", "at", "assessed", "--from", "tickets.jsonl", "--as", "case")
SUPPOSE = ("suppose", "--all", "--program", "new.whip")
SETTLE = ("settle", "helpful", "--program", "new.whip")
CASES = 16
PRICED = {"price": {"input": 0, "output": 1000}, "max_tokens": 20}
COST_PER_CALL = 0.02  # Dollars: the server's answers have 20 tokens.

each_command = pytest.mark.parametrize("command", [PIN, SUPPOSE, SETTLE], ids=lambda command: command[0])


def prepare_project(workspace, server, command, **settings):
    whip = create_support_project(workspace, server, **settings)
    write_tickets(workspace, CASES) if command is PIN else pin_tickets(workspace, server, CASES)
    server.delay = 0.005
    return whip


def count_max_repeats(requests):
    return max(Counter(request.prompt for request in requests).values())


@pytest.mark.slow
@each_command
@pytest.mark.parametrize("cap", [("--max-calls", 7), ("--max-spend", 7.5 * COST_PER_CALL)], ids=["calls", "spend"])
def test_cap_pauses_and_same_command_resumes(workspace, server, command, cap):
    whip = prepare_project(workspace, server, command, **PRICED)
    for rounds in range(1, 12):
        before = len(server.requests)
        outcome = whip(*command, *cap, "--concurrency", 8, "--json")
        assert len(server.requests) - before <= 7
        if outcome.code == 0:
            break
        assert cap[0] in outcome.assert_exit_code(3).out + outcome.err
        assert len(server.requests) == 7 * rounds
    outcome.assert_ok()
    assert rounds > 2
    # If the last `settle` has only judges left to call, its spot check repeats one case's writer and judge.
    has_spot_check = command is SETTLE and count_max_repeats(server.requests) > 1
    assert count_max_repeats(server.requests[:-2] if has_spot_check else server.requests) == 1
    if command is PIN:
        assert len(workspace.project.pins()) == CASES
    else:
        assert {request.model for request in server.requests} == {"writer", "judge"}
    if command is SETTLE:
        assert outcome.json["verdict"] == "certified"


@pytest.mark.slow
@each_command
def test_cap_below_cost_of_one_call_is_reported(workspace, server, command):
    paused = prepare_project(workspace, server, command, **PRICED)(
        *command, "--max-spend", COST_PER_CALL / 2
    ).assert_exit_code(3)
    assert "too low for even one call" in paused.err
    assert not server.requests


@pytest.mark.slow
@each_command
def test_max_spend_rejects_unpriced_model(workspace, server, command):
    assert (
        "no known price"
        in prepare_project(workspace, server, command)(*command, "--max-spend", 1).assert_exit_code(2).err
    )
    assert not server.requests


@pytest.mark.slow
@pytest.mark.parametrize("command", [SUPPOSE, SETTLE], ids=lambda command: command[0])
def test_max_spend_rejects_unpriced_judge_before_any_request(workspace, server, command):
    whip = prepare_project(workspace, server, command)
    for name in ("default", "writer"):
        workspace.edit_file("whip.toml", f'model = "{name}"', f'model = "{name}"\nprice = 0')
    assert "[models.judge]" in whip(*command, "--max-spend", 1).assert_exit_code(2).err
    assert not server.requests


@pytest.mark.slow
@each_command
def test_dry_run_sends_no_request_and_estimates_upper_bound(workspace, server, command):
    whip = prepare_project(workspace, server, command)
    estimate = whip(*command, "--dry-run", "--json").assert_ok().json["calls"]
    assert not server.requests
    whip(*command, "--max-calls", estimate).assert_ok()
    assert estimate / 2 <= len(server.requests) <= estimate


def test_python_api_raises_paused_at_cap(workspace, server):
    prepare_project(workspace, server, PIN)
    with pytest.raises(Paused):
        workspace.project.pin_from("tickets.jsonl", name="case", at="assessed", max_calls=3)
    assert len(server.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "error_reply", [ErrorResponse(503), QUOTA, ErrorResponse(401, "Bad key.")], ids=["down", "quota", "key"]
)
@pytest.mark.parametrize("down", ["writer", "judge"])
def test_outage_gives_no_verdict_and_next_settle_repeats_no_request(workspace, server, error_reply, down):
    whip = prepare_project(workspace, server, SETTLE, retries=1)
    answered = []

    def respond_or_fail(request):
        if failing and request.model == down and sum(previous.model == down for previous in answered) >= 4:
            return error_reply
        answered.append(request)
        return Completion(answer_request(request))

    server.answer, failing = respond_or_fail, True
    stopped = whip(*SETTLE, "--concurrency", 4, "--json").assert_exit_code(4)
    assert "certified" not in stopped.out and "refuted" not in stopped.out
    assert error_reply.message in stopped.out + stopped.err

    failing = False
    settled = whip(*SETTLE, "--concurrency", 4, "--json").assert_ok().json
    assert settled["verdict"] == "certified"
    assert count_max_repeats(answered) == 1

    request_count = len(server.requests)
    assert workspace.project.settle("helpful", program="new.whip").n == settled["n"]
    assert len(server.requests) == request_count + 2  # The spot check calls the writer and the judge.
