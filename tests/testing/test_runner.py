"""The semantics of each line of a `test` block, including the failure of each kind of expectation."""

import pytest

PROGRAM = """
workflow Shop
input order Order
output result string
class Order { id string  cents int }
class Paid { id string  receipt string }
class Note { text string }
class Job { kind "ask" | "write" | "list" | "tick" | "slow" }
signal order.approved { by string }
agent writer
tool pay(id string) -> string via python "no_such_module:pay"

rule ask when Order as o => {
  wait order.approved as approval timeout 1h
  after approval times out { complete result "expired" }
  after approval succeeds {
    call pay(o.id) as first
    after first succeeds { done o -> record Paid { id o.id  receipt first } }
    after first fails {
      then second <- call pay(o.id)
      done o -> record Paid { id o.id  receipt second }
    }
  }
}
rule close when Paid as p => { complete result p.receipt }
rule work when Job as j => {
  case j.kind {
    "ask" => { then a <- decide "Sure?" -> { sure bool }  record Note { text "{{ a.sure }}" } }
    "write" => { then t <- tell writer "Write."  record Note { text t.summary } }
    "list" => { then o <- exec "ls {{ j.kind }}"  record Note { text o.stdout } }
    "tick" => { then t <- timer 1s  done j -> record Job { kind "tick" } }
    "slow" => { then t <- tell writer "Think." timeout 1m  record Note { text t.summary } }
  }
}
"""
ORDER = 'given input { order { id "A"  cents 5 } }'
APPROVE = 'send order.approved { by "ann" }'


@pytest.fixture
def run_block(workspace):
    def run_block(*lines):
        workspace.write_program(PROGRAM + 'test "it" {\n' + "\n".join(lines) + "\n}\n")
        [result] = workspace.project.test("main.whip").tests
        return result

    return run_block


def assert_passed(result):
    assert result.status == "passed", result.message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("expect workflow completed", "the workflow is waiting for `order.approved` in rule `ask` (1h left)"),
        ("expect workflow failed", "the workflow is waiting for `order.approved` in rule `ask` (1h left)"),
        ("expect rule close fired", "`close` did not fire"),
        ("expect rule ask did not fire", "`ask` fired once"),
        ("expect rule ask fired 2 times", "`ask` fired once"),
        ("expect effect tool.call completed", "no tool.call was requested"),
        ("expect effect schema.coerce failed", "`decide` in rule `work` completed"),
        ("expect no schema.coerce", "`decide` in rule `work` completed"),
        ("expect Paid exists", "no `Paid` was recorded"),
        ("expect Order where cents > 5", 'none matches; live: {"id":"A","cents":5}'),
        ("expect Order count where cents == 5 is 2", '1 matches; live: {"id":"A","cents":5}'),
        ("expect Order count is 0", '1 matches; live: {"id":"A","cents":5}'),
        ("expect no Order", '1 matches; live: {"id":"A","cents":5}'),
        ("expect Order where cents / 0 == 1", "the condition could not be evaluated: division by zero"),
        ("expect diagnostic nonzero_exit", "the diagnostics are: none"),
        ("run until workflow failed", 'the workflow completed with "expired"'),
    ],
)
def test_failed_expectation_reports_location_and_actual_state(run_block, line, message):
    result = run_block(ORDER, 'given fact Job { kind "ask" }', "run until idle", line)

    [problem] = result.problems
    assert (result.status, problem.source, problem.message) == ("failed", line, message)
    assert (problem.file, problem.line) == ("main.whip", PROGRAM.count("\n") + 5)
    assert "rules fired: ask, work" in result.message


def test_every_failed_expectation_is_reported(run_block):
    result = run_block(ORDER, "run until idle", "expect Paid exists", "expect Order exists", "expect Note exists")

    assert [problem.source for problem in result.problems] == ["expect Paid exists", "expect Note exists"]


def test_consumed_fact_is_reported_as_not_live(run_block):
    result = run_block(ORDER, 'stub tool pay returns "r"', APPROVE, "run until idle", "expect Order exists")

    assert result.problems[0].message == 'no `Order` is live; consumed: {"id":"A","cents":5}'


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([ORDER, APPROVE], "needs tool pay, which has no stub"),
        (['given fact Job { kind "list" }'], 'needs exec "ls {{ j.kind }}", which has no stub'),
        (['given fact Job { kind "list" }', 'stub exec "cat *" succeeds'], "which has no stub"),
        (['given fact Job { kind "ask" }', "stub decide returns { sure 3 }"], "sure: expected true or false"),
        (['given fact Job { kind "write" }', "stub agent writer returns 3"], "only a summary"),
        (['given fact Job { kind "write" }', "stub agent writer times out"], "no `timeout`"),
        (["run until idle", ORDER], "the run has started"),
        (["run until idle", 'given clock at "2001-01-01T00:00:00Z"'], "cannot go back"),
        (["stub tool pey succeeds"], "pey"),
        (["stub tool pay returns 3"], "string"),
        (["expect rule clsoe did not fire"], "clsoe"),
        (["expect Order where price == 1"], "price"),
        (["expect no agent.tel"], "there is no kind of effect `agent.tel`"),
        (["expect no order.aproved"], "order.aproved"),
    ],
)
def test_invalid_setup_makes_test_invalid_even_if_expectations_hold(run_block, lines, cause):
    result = run_block(*lines, "run until idle", "expect workflow waiting")

    assert result.status == "invalid"
    assert cause in result.message


def test_block_without_expectation_is_invalid(run_block):
    assert run_block(ORDER, "run until idle").status == "invalid"


def test_endless_timer_loop_is_stopped(run_block, monkeypatch):
    monkeypatch.setattr("whip.testing.stubs.MAX_TIMERS", 50)
    result = run_block('given fact Job { kind "tick" }', "run until workflow completed")

    assert (result.status, result.problems[0].message) == ("invalid", "over 50 timers have fired in this test")


@pytest.mark.parametrize(("wait", "paid"), [("3599999ms", 1), ("1h", 0), ("2h", 0)])
def test_signal_wins_only_if_earlier_than_deadline(run_block, wait, paid):
    lines = [ORDER, 'stub tool pay returns "r"', f"advance {wait}", APPROVE, "run until idle"]
    assert_passed(run_block(*lines, f"expect Paid count is {paid}", "expect workflow completed"))


def test_timeout_after_advance_starts_at_new_time(run_block):
    later = ["run until idle", "advance 5h", 'given fact Order { id "B"  cents 1 }', "advance 59m"]
    assert_passed(run_block(*later, "expect workflow waiting", "advance 1m", "expect workflow completed"))


def test_advance_fires_every_intermediate_timer(run_block):
    assert_passed(run_block('given fact Job { kind "tick" }', "advance 1m", "expect rule work fired 61 times"))


def test_later_clock_line_advances_clock(run_block):
    lines = ['given clock at "2030-01-01T00:00:00Z"', ORDER, "run until idle", 'given clock at "2030-01-01T01:00:00Z"']
    assert_passed(run_block(*lines, "expect workflow completed"))


def test_stubs_for_one_target_apply_in_order(run_block):
    stubs = ["stub tool pay fails", 'stub tool pay returns "again"']
    assert_passed(
        run_block(ORDER, *stubs, APPROVE, 'expect Paid where receipt == "again"', "expect effect tool.call failed")
    )


def test_stub_after_run_replaces_earlier_stubs(run_block):
    lines = [ORDER, "stub tool pay fails", "run until idle", 'stub tool pay returns "new"', APPROVE]
    assert_passed(run_block(*lines, 'expect Paid where receipt == "new"', "expect no tool.call where status == failed"))


@pytest.mark.parametrize(
    ("job", "stub", "note"),
    [
        ("ask", "", "true"),
        ("ask", "stub decide returns { sure false }", "false"),
        ("write", "", "fixture"),
        ("write", "stub agent writer succeeds", "fixture"),
        ("write", 'stub agent writer returns "words"', "words"),
        ("write", 'stub agent writer returns { summary "words" }', "words"),
        ("list", "stub exec succeeds", ""),
        ("list", 'stub exec "ls {{ j.kind }}" returns "a"', "a"),
        ("list", 'stub exec fails  stub exec "ls l*" returns { stdout "b" }', "b"),
    ],
)
def test_stub_or_fixture_supplies_value(run_block, job, stub, note):
    assert_passed(run_block(f'given fact Job {{ kind "{job}" }}', stub, f'expect Note where text == "{note}"'))


@pytest.mark.parametrize(
    ("job", "stub", "code"),
    [
        ("list", "stub exec returns { exit_code 3 }", "nonzero_exit"),
        ("write", "stub agent writer fails", "nonzero_exit"),
        ("slow", "stub agent writer times out", "timeout"),
    ],
)
def test_stub_can_fail_run(run_block, job, stub, code):
    assert_passed(
        run_block(f'given fact Job {{ kind "{job}" }}', stub, "run until workflow failed", f"expect diagnostic {code}")
    )


def test_block_uses_no_tool_command_or_store(workspace, monkeypatch):
    monkeypatch.setenv("WHIP_EXEC_ALLOW", "*")
    workspace.write_tools('called("imported")\n@whip.tool\ndef act() -> None: called("act")')
    workspace.write_program("""
        workflow W() -> int
        tool act() via python "tools:act"
        rule go when started => { then a <- call act()  then b <- exec "touch touched"  complete result 1 }
        test "stubbed" { stub tool act succeeds  stub exec succeeds  run until workflow completed }
        test "not stubbed" { stub tool act succeeds  run until workflow completed }
    """)

    assert [test.status for test in workspace.project.test().tests] == ["passed", "invalid"]
    assert workspace.calls == []
    assert sorted(path.name for path in workspace.root.iterdir()) == ["main.whip", "tools.py", "whip.toml"]


@pytest.mark.parametrize("kind", ["capability.call", "human.ask", "effect agent.tell"])
def test_expect_no_holds_for_unrequested_or_unsupported_effect_kind(run_block, kind):
    assert_passed(run_block(ORDER, f"expect no {kind}"))
