"""Model calls as seen by a program, its log and its gauges."""

import pytest

from tests.models.sample_project import TICKET, answer_request, create_support_project, pin_tickets, write_tickets
from tests.support.model_server import QUOTA, Completion, ErrorResponse, Hang, RawResponse, Refusal, Truncated

FAILURE_HANDLING_PROGRAM = """
workflow Careful
output result string
class Verdict { priority "urgent" | "routine" }
coerce classify(text string) -> Verdict "Classify: {{ text }}"
rule ask when started => {
  coerce classify("a ticket") as verdict
  after verdict succeeds as v { complete result v.priority }
  after verdict fails as f { complete result f.kind }
}
"""


def get_gauge_means(whip):
    return {row["gauge"]: row["mean"] for row in whip("gauges", "--json").assert_ok().rows}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "kind"),
    [(Refusal(), "refusal"), (Truncated(), "truncated"), (Completion('{"priority": "soon"}'), "invalid_output")],
)
def test_program_sees_failure_kind_and_log_keeps_text_and_usage(workspace, server, api, reply, kind):
    whip = create_support_project(workspace, server, api)
    server.queue_replies(reply)
    assert whip("run", workspace.write_program(FAILURE_HANDLING_PROGRAM), "--json").assert_ok().json["result"] == kind
    (effect,) = whip("effects", "last", "--json").assert_ok().rows
    assert effect["failure"]["raw"] == reply.text
    assert get_gauge_means(whip)["std.tokens"] == 120
    assert len(server.requests) == 1


def test_unhandled_failure_fails_run_with_reason(workspace, server):
    whip = create_support_project(workspace, server)
    server.queue_replies(Refusal("Not this ticket."))
    assert "Not this ticket." in whip("run", "--input", TICKET).assert_exit_code(1).out
    assert workspace.project.status("last").failure_kind == "refusal"


def test_each_retry_is_logged(workspace, server, api):
    whip = create_support_project(workspace, server, api)
    server.queue_replies(
        ErrorResponse(429, code="rate_limit"), ErrorResponse(503), RawResponse({"error": {"message": "overloaded"}})
    )
    assert whip("run", "--input", TICKET, "--json").assert_ok().json["status"] == "completed"
    retried = [event for event in whip("log", "last", "--json").rows if event["type"] == "effect.retried"]
    assert [event["attempt"] for event in retried] == [1, 2, 3]
    for event, cause in zip(retried, ("429", "503", "overloaded"), strict=True):
        assert cause in event["reason"]


@pytest.mark.parametrize(
    ("error_reply", "timeout", "expected_message"),
    [(ErrorResponse(503), 60, "503"), (Hang(), 0.05, "no answer within")],
)
def test_live_outage_exits_4_unless_program_handles_it(workspace, server, error_reply, timeout, expected_message):
    whip = create_support_project(workspace, server, retries=1, timeout=timeout)
    server.answer = lambda _: error_reply
    assert expected_message in whip("run", "--input", TICKET).assert_exit_code(4).out
    assert (
        whip("run", workspace.write_program(FAILURE_HANDLING_PROGRAM), "--json").assert_ok().json["result"] == "outage"
    )


@pytest.mark.parametrize("resume_command", [("worker", "--until-idle"), ("run", "--input", TICKET, "--key", "T-1")])
def test_exhausted_quota_suspends_run_and_resume_keeps_completed_calls(workspace, server, api, resume_command):
    whip = create_support_project(workspace, server, api)
    server.queue_replies({"priority": "routine"}, QUOTA)
    stopped = whip("run", "--input", TICKET, "--key", "T-1", "--json").assert_exit_code(4).json
    assert (stopped["status"], len(server.requests)) == ("waiting", 2)
    assert "no quota left" in stopped["reason"]

    resumed = whip(*resume_command, "--json").assert_ok().json
    assert (resumed["run"], resumed["result"]["priority"]) == (stopped["run"], "routine")
    assert [request.model for request in server.requests] == ["default", "writer", "writer"]


@pytest.mark.parametrize(
    ("swaps", "expected_models"),
    [
        ([], ["default", "writer"]),
        (["other"], ["other", "other"]),
        (["writer=other"], ["default", "other"]),
        (["default=writer", "writer=default"], ["writer", "default"]),
        (["fixture"], []),
    ],
)
def test_model_swap_selects_model(workspace, server, swaps, expected_models):
    whip = create_support_project(workspace, server)
    whip("run", "--input", TICKET, *(f"--model={swap}" for swap in swaps)).assert_ok()
    assert [request.model for request in server.requests] == expected_models


def test_gauges_names_model_swap_of_each_version(workspace, server):
    whip = create_support_project(workspace, server)
    whip("run", "--input", TICKET).assert_ok()
    whip("run", "--input", TICKET, "--model", "writer=other").assert_ok()
    headings = [
        line.split(" · ")[1] for line in whip("gauges").assert_ok().out.splitlines() if line.endswith("(current)")
    ]
    assert sorted(headings) == ["main.whip", "main.whip --model writer=other"]


def test_model_swap_does_not_affect_judges(workspace, server):
    create_support_project(workspace, server)
    pin_tickets(workspace, server, 1)
    workspace.project.suppose(all=True, model="other", from_start=True)
    assert [request.model for request in server.requests][:2] == ["other", "other"]
    assert {request.model for request in server.requests if request.prompt.startswith("Grade")} == {"judge"}


@pytest.mark.parametrize(("swap", "expected_message"), [("othr", "did you mean `other`"), ("nobody=other", "nobody")])
def test_swap_with_unknown_name_is_rejected_before_any_request(workspace, server, swap, expected_message):
    assert (
        expected_message
        in create_support_project(workspace, server)("run", "--input", TICKET, "--model", swap).assert_exit_code(2).err
    )
    assert not server.requests


def test_standard_gauges_sum_calls_of_run(workspace, server, api):
    whip = create_support_project(workspace, server, api, price={"input": 2, "output": 10, "cache_read": 1})
    server.queue_replies(
        Completion({"priority": "urgent"}, usage=(1000, 50), cached=800), Completion("Sorry.", usage=(600, 150))
    )
    whip("run", "--input", TICKET).assert_ok()
    gauge_means = get_gauge_means(whip)
    assert (gauge_means["std.tokens"], gauge_means["std.cache_hit"]) == (1800, 0.5)
    assert gauge_means["std.spend"] == pytest.approx((800 * 2 + 800 * 1 + 200 * 10) / 1e6)
    assert len(server.requests) == 2  # A model judge never runs on its own after a live run.


def test_suppose_shows_mean_difference_below_display_precision(workspace, server):
    whip = create_support_project(workspace, server)
    whip("run", "--inputs", write_tickets(workspace, 4)).assert_ok()
    whip("pin", "at", "assessed", "--all", "--as", "case").assert_ok()
    server.answer = lambda request: Completion(
        answer_request(request), usage=(100, 20 - request.prompt.endswith("Ticket 0"))
    )
    output = whip("suppose", "--all", "--program", "new.whip").assert_ok().out
    assert "std.tokens: 240 -> 240 (rounded)" in output and "mean -0.25)" in output


def test_unknown_spend_is_not_zero(workspace, server):
    whip = create_support_project(workspace, server)
    whip("run", "--input", TICKET).assert_ok()
    gauge_means = get_gauge_means(whip)
    assert (gauge_means["std.tokens"], gauge_means.get("std.spend")) == (240, None)


def test_run_does_not_start_without_configured_model(workspace):
    assert (
        "[models.default]"
        in workspace.cli("run", workspace.write_program(FAILURE_HANDLING_PROGRAM)).assert_exit_code(2).err
    )
    assert workspace.project.runs() == []
