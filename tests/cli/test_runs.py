import json

import pytest

from tests.support.cli import Cli

TICKET = {"id": "T-1", "text": "site down"}
REPLY = {"text": "site down", "priority": "urgent"}


def test_run_prints_id_status_and_result(whip):
    result = whip("run", "main.whip", "--input", {"ticket": TICKET}, "--json").assert_ok().json
    assert (result["status"], result["result"]) == ("completed", REPLY)
    assert whip("status", result["run"], "--json").assert_ok().json == result
    assert f"result: {json.dumps(REPLY)}" in whip("status", result["run"][:9]).assert_ok().out


def test_tool_prints_go_to_stderr(whip):
    result = whip.run_subprocess("run", "--input", TICKET, "--json").assert_ok()
    assert result.json["result"] == REPLY
    assert "a tool's own print" in result.err


def test_input_is_read_from_file_or_stdin(whip):
    whip.write("one.json", "\ufeff" + json.dumps(TICKET))
    assert whip("run", "--input", "@one.json", "--json").assert_ok().json["result"] == REPLY
    assert whip("run", "--input", "-", "--json", stdin=json.dumps(TICKET)).assert_ok().json["result"] == REPLY


def test_paths_resolve_against_working_directory_first(whip):
    whip.write(
        "deep/main.whip", 'workflow Deep\noutput result string\nrule r when started => { complete result "deep" }'
    )
    deep = Cli(whip.directory / "deep")
    assert deep("run", "main.whip", "--json").assert_ok().json["result"] == "deep"
    assert deep("run", "--input", TICKET, "--json").assert_ok().json["result"] == REPLY
    assert len(whip("runs", "--json").rows) == 2


@pytest.mark.parametrize(
    ("line", "code", "status", "expected"),
    [
        (["--input", {"id": "T", "text": "boom"}], 1, "failed", "boom"),
        (["--input", {"id": "T", "text": "forbidden"}], 1, "completed", "false assertion"),
        (["approval.whip", "--input", "5"], 0, "waiting", "waits for the signal refund.decision, until 2"),
        (["payment.whip", "--input", "5", "--rehearse"], 3, "blocked", "stand_in"),
    ],
)
def test_exit_code_reflects_run_status(whip, line, code, status, expected):
    assert whip("run", *line, "--json").assert_exit_code(code).json["status"] == status
    assert expected in whip("run", *line).assert_exit_code(code).out
    assert expected in whip("status", "last").assert_ok().out


def test_rehearsal_lists_held_effects(whip, workspace):
    out = whip("run", "--input", TICKET, "--rehearse").assert_ok().out
    assert 'held: send(id "T-1", text "site down") was not executed' in out
    assert workspace.pop_call_counts() == {"classify": 1}


def test_run_key_is_idempotent(whip, workspace):
    first, second = (whip("run", "--input", TICKET, "--key", "k", "--json").assert_ok().json for _ in range(2))
    assert first["run"] == second["run"]
    assert "another input" in whip("run", "--input", TICKET | {"id": "T-2"}, "--key", "k").assert_exit_code(2).err
    assert workspace.pop_call_counts() == {"classify": 1, "send": 1}


def test_batch_prints_one_line_per_row_in_order(whip, tickets):
    result = whip("run", "--inputs", tickets, "--concurrency", 4, "--json").assert_ok()
    assert [row["result"]["text"][-1] for row in result.rows] == list("0123456789")
    assert result.err.count("`priority`") == 1


def test_large_batch_lists_failures_and_exits_1(whip):
    whip.write("rows.csv", "id,text\n" + "".join(f"T-{n},{'boom' if n == 7 else 'fine'}\n" for n in range(30)))
    failed, summary = whip("run", "--inputs", "rows.csv").assert_exit_code(1).out.splitlines()
    assert "boom" in failed
    assert summary == "30 runs: 29 completed, 1 failed"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (["--input", "{id: 1}"], "--input is not valid JSON"),
        (["--input", ""], "--input is not valid JSON"),
        (["--input", "NaN"], "--input is not valid JSON"),
        (["--input", '"\udcff"'], "not UTF-8"),
        (["--input", "[" * 100_000], "nested too deeply"),
        (["--input", "@absent.json"], "absent.json: No such file"),
        (["--input", "@bad.jsonl"], "bad.jsonl is not valid JSON: trailing characters (line 2)"),
        (["--input", "@."], "Is a directory"),
        (["--input", {"id": 1, "text": "x"}], "ticket.id"),
        (["--input", TICKET | {"txet": ""}], "txet"),
        ([], "missing"),
        (["mian.whip"], "did you mean `main.whip`?"),
        ([""], "empty"),
        (["."], "is a directory"),
        (["--input", TICKET, "--root", "Nope"], "Nope"),
        (["--input", TICKET, "--model", "nope"], "nope"),
        (["--input", TICKET, "--key", ""], "key"),
        (["--input", TICKET, "--inputs", "bad.csv"], "not both"),
        (["--inputs", "absent.csv"], "absent.csv"),
        (["--inputs", "empty.csv"], "empty.csv"),
        (["--inputs", "bad.jsonl"], "2"),
        (["--inputs", "bad.jsonl", "--concurrency", "0"], "--concurrency"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_invalid_input_is_reported_and_starts_no_run(whip, workspace, line, expected):
    whip.write("empty.csv", "id,text\n")
    whip.write("bad.jsonl", '{"id": "a", "text": "fine"}\n{"id": "b"}\n')
    refused = whip("run", *line, "--json").assert_exit_code(2)
    assert expected in refused.err
    assert refused.out == whip("runs", "--json").out == ""
    assert workspace.calls == []


def test_compile_error_exits_1_with_diagnostic(whip, workspace):
    workspace.edit_file("main.whip", "classify(t.text)", "classify(t.txet)")
    err = whip("run", "--input", TICKET).assert_exit_code(1).err
    assert err.startswith("error[")
    assert "did you mean `text`?" in err


def test_runs_are_listed_newest_first_and_filtered(whip, ticket):
    completed, failed = ticket(), ticket("boom")
    parent = whip("run", "family.whip", "--input", {"id": "O", "buyer": "x"}, "--json").assert_ok().json

    def list_run_ids(*options):
        return [row["run"] for row in whip("runs", "--json", *options).assert_ok().rows]

    assert list_run_ids() == list_run_ids("--since", "1h") == [parent["run"], failed, completed]
    assert list_run_ids("--status", "failed") == [failed]
    assert list_run_ids("--workflow", "Desk", "-n", 1) == [failed]
    assert list_run_ids("--children", "--workflow", "Child") == parent["children"]
    assert list_run_ids("--since", "2999-01-01") == list_run_ids("--regen") == []
    assert [line.split()[0] for line in whip("runs").out.splitlines()] == ["RUN", parent["run"], failed, completed]


def test_run_list_is_truncated_except_as_json(whip, workspace):
    workspace.project.run_many("family.whip", [{"id": str(n), "buyer": "x"} for n in range(52)])
    truncated = whip("runs").assert_ok()
    assert (len(truncated.out.splitlines()), "--all" in truncated.err) == (51, True)
    assert len(whip("runs", "--all").out.splitlines()) - 1 == len(whip("runs", "--json").rows) == 52


@pytest.mark.parametrize("option", [("--status", "faild"), ("--since", "yesterday"), ("--limit", "0")])
def test_invalid_filter_is_rejected(whip, option):
    assert option[1] in whip("runs", *option).assert_exit_code(2).err


def test_log_numbers_events_and_includes_mark_in_its_commit(whip, ticket):
    ticket()
    events = whip("log", "last", "--json").assert_ok().rows
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert (events[0]["type"], events[-1]["type"]) == ("run.started", "run.completed")
    (mark,) = [event for event in events if event["type"] == "mark.reached"]
    commit_events = [event["type"] for event in events if event["commit"] == mark["commit"]]
    assert (mark["mark"], commit_events) == (
        "assessed",
        ["rule.committed", "fact.consumed", "fact.recorded", "mark.reached"],
    )
    assert len(whip("log", "last").assert_ok().out.splitlines()) == len(events) + 1


def test_facts_lists_consumed_facts_only_with_all(whip, ticket):
    ticket("x" * 500)
    (live,) = whip("facts", "last", "--json").assert_ok().rows
    assert (live["name"], live["value"]["priority"]) == ("Assessment", "routine")
    assert [fact["name"] for fact in whip("facts", "last", "--all", "--json").rows] == ["Ticket", "Assessment"]
    assert "x" * 500 not in whip("facts", "last").assert_ok().out
    assert "x" * 500 in whip("facts", "last", "--full").assert_ok().out


def test_effects_show_each_request_with_its_outcome(whip, ticket):
    run = ticket()
    actual = [
        (e["run"], e["target"], e["status"], e["outward"]) for e in whip("effects", run, "--json").assert_ok().rows
    ]
    assert actual == [(run, "classify", "completed", False), (run, "send", "completed", True)]
    assert 'completed  classify(text "hello")\n           -> "routine"' in whip("effects", run).assert_ok().out


@pytest.mark.parametrize("command", ["status", "log", "facts", "effects", "cancel", "resolve"])
def test_unknown_or_ambiguous_run_exits_2(whip, ticket, command):
    assert "no runs yet" in whip(command, "last").assert_exit_code(2).err
    ticket(), ticket()
    assert "several" in whip(command, "ins_").assert_exit_code(2).err
    for unknown in ("", "nope", "%", "ins_' OR 1=1 --", "\udcff"):
        assert "there is no run" in whip(command, unknown).assert_exit_code(2).err
