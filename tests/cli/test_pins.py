import json

import pytest


def read_pin_file(whip, name):
    return json.loads((whip.directory / "pins" / f"{name}.json").read_text())


def test_pin_reports_cut_sequence_number(whip, ticket):
    run = ticket()
    (mark,) = [event for event in whip("log", run, "--json").rows if event["type"] == "mark.reached"]
    output = whip("pin", run[:10], "at", "assessed", "--as", "login-case").assert_ok()
    assert output.out == f"pinned `login-case` from run {run[:10]}… at mark `assessed` (cut seq {mark['seq']})\n"
    assert output.err == ""
    result = whip("pin", "last", "at", "assessed", "--as", "again", "--json").assert_ok().json
    assert [result[key] for key in ("scenario", "run", "mark", "cut_seq")] == ["again", run, "assessed", mark["seq"]]


def test_labels_appear_in_pin_file_and_listing(whip, ticket):
    ticket()
    whip(
        "pin", "last", "--as", "a", "--expect", {"priority": "urgent"}, "--critical", "--tag", "x", "--tag", "y"
    ).assert_ok()
    whip("pin", "last", "--as", "b", "--sealed").assert_ok()
    file = read_pin_file(whip, "a")
    assert (file["expected"], file["critical"], file["tags"]) == ({"priority": "urgent"}, True, ["x", "y"])
    listed = whip("pins", "--json").assert_ok().rows
    assert [(pin["scenario"], pin["mark"], pin["sealed"]) for pin in listed] == [("a", None, False), ("b", None, True)]
    (line,) = whip("pins", "--tag", "y").assert_ok().out.splitlines()[1:]
    assert line.endswith('critical  x, y  {"priority": "urgent"}')


def test_live_trigger_warning_goes_to_stderr(whip, workspace):
    workspace.edit_file("main.whip", "done t -> record", "record")
    whip("run", "--input", {"id": "T", "text": ""}).assert_ok()
    result = whip("pin", "last", "at", "assessed", "--as", "a", "--json").assert_ok()
    assert result.json["scenario"] == "a"
    assert "input replay" in result.err.lower()


def test_replacing_pin_of_another_run_requires_force(whip, ticket):
    first, second = ticket(), ticket()
    whip("pin", first, "--as", "a").assert_ok()
    assert "--force" in whip("pin", second, "--as", "a").assert_exit_code(2).err
    assert read_pin_file(whip, "a")["recorded"]["run"] == first
    assert whip("pin", second, "--as", "a", "--force", "--json").assert_ok().json["run"] == second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("last", "--as"),
        ("--as a", "nothing to pin"),
        ("at assessed --as a", "nothing to pin"),
        ("last at --as a", "RUN at MARK"),
        ("last assessed --as a", "RUN at MARK"),
        ("last at asessed --as a", "it reached: assessed"),
        ("last at assessed --occurrence 2 --as a", "no occurrence 2"),
        ("last --occurrence 1 --as a", "needs a mark"),
        ("last --as ../a", "cannot name a pin"),
        ("--all --as ../a", "cannot name a pin"),
        ("last --as a --expect {", "--expect is not valid JSON"),
        ("last --all --as a", "--all does not go with a RUN"),
        ("last --sample 2 --as a", "--sample does not go with a RUN"),
        ("last --dry-run --as a", "--dry-run does not go with a RUN"),
        ("--all --sample 2 --as a", "--all does not go with --sample"),
        ("--all --expect-column priority --as a", "--expect-column does not go with"),
        ("--all --seal 1.5 --as a", "from 0 to 1"),
        ("--all --seal nan --as a", "from 0 to 1"),
        ("--all --since soon --as a", "soon"),
        ("--sample 0 --as a", "--sample"),
        ("--failing corect --as a", "corect"),
        ("at nope --all --as a", "assessed"),
        ("--from tickets.csv --since 7d --as a", "--since does not go with --from"),
        ("--from tickets.csv --expect-column priorty --as a", "priorty"),
        ("--from tickets.csv --max-calls -1 --as a", "--max-calls"),
        ("at nope --from tickets.csv --as a", "assessed"),
        ("--from absent.csv --as a", "absent.csv"),
    ],
)
def test_invalid_arguments_are_reported_and_create_no_pin(whip, ticket, tickets, line, expected):
    ticket()
    assert expected in whip("pin", *line.split()).assert_exit_code(2).err
    assert whip("pins", "--json").assert_ok().out == ""


def test_runs_are_selected_by_all_sample_or_failing(whip, tickets):
    runs = [row["run"] for row in whip("run", "--inputs", tickets, "--json").assert_ok().rows]

    def pin_runs(*options):
        return {pin["run"] for pin in whip("pin", "at", "assessed", *options, "--json").assert_ok().rows}

    assert pin_runs("--all", "--since", "7d", "--as", "all") == set(runs)
    assert len(pin_runs("--sample", 4, "--as", "some")) == 4
    assert pin_runs("--failing", "urgent", "--as", "bad") == set(runs[3:])
    assert "pinned nothing new" in whip("pin", "at", "assessed", "--all", "--as", "all").assert_ok().out
    assert len(whip("pins", "--json").rows) == 10 + 4 + 7


def test_dataset_is_rehearsed_once_without_outward_effects(whip, workspace, tickets):
    line = ("pin", "at", "assessed", "--from", tickets, "--expect-column", "priority", "--as", "t")
    assert "would rehearse 10 rows" in whip(*line, "--dry-run").assert_ok().out
    assert workspace.calls == []
    first, second = (whip(*line, "--json").assert_ok().rows for _ in range(2))
    assert [pin["expected"]["priority"] for pin in first] == ["urgent"] * 3 + ["routine"] * 7
    assert second == first
    assert workspace.pop_call_counts() == {"classify": 10}


def test_blocked_rows_are_reported_with_hint(whip):
    whip.write("amounts.csv", "amount\n1\n2\n")
    err = whip("pin", "--from", "amounts.csv", "--program", "payment.whip", "--as", "p").assert_exit_code(3).err
    assert "line 3: blocked" in err
    assert err.count("stand_in") == 1


def test_cap_pauses_dataset_and_same_command_resumes(whip, workspace, tickets):
    workspace.edit_file("main.whip", "then sent <-", 'then draft <- prompt "Answer {{ a.text }}"  then sent <-')
    line = ("pin", "--from", tickets, "--as", "t", "--model", "fixture", "--concurrency", 1, "--max-calls", 6)
    assert whip(*line, "--dry-run", "--json").assert_ok().json["calls"] == 10
    assert "paused: " in whip(*line).assert_exit_code(3).err
    assert len(whip("pins", "--json").rows) == 6
    assert len(whip(*line, "--json").assert_ok().rows) == 10
    assert workspace.pop_call_counts() == {"classify": 10}


def test_label_updates_pins_and_reports_unmatched_rows(whip, ticket):
    ticket()
    whip("pin", "last", "--as", "a").assert_ok()
    whip.write("labels.csv", "id,priority\nT-1,urgent\nT-9,routine\n")
    result = whip("label", "labels.csv", "--key", "id", "--json").assert_ok()
    assert result.json == {"rows": 2, "pins": 1, "runs": 1, "unmatched": [{"line": 3, "key": "T-9"}]}
    assert "T-9" in result.err
    assert read_pin_file(whip, "a")["expected"] == {"priority": "urgent"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("id,priority\nT-1,urgent\nT-1,routine\n", "conflict"), ("ref,priority\nT-1,urgent\n", "`id`")],
)
def test_invalid_label_file_changes_nothing(whip, ticket, text, expected):
    ticket()
    whip("pin", "last", "--as", "a").assert_ok()
    whip.write("labels.csv", text)
    assert expected in whip("label", "labels.csv", "--key", "id").assert_exit_code(2).err
    assert read_pin_file(whip, "a")["expected"] is None


def test_unpin_is_atomic(whip, ticket):
    ticket()
    for name in ("alpha", "beta", "gamma"):
        whip("pin", "last", "--as", name, "--tag", name[0]).assert_ok()
    whip("unpin").assert_exit_code(2)
    assert "did you mean `beta`?" in whip("unpin", "alpha", "betta").assert_exit_code(2).err
    assert whip("unpin", "alpha", "--tag", "b", "--json").assert_ok().rows == [
        {"scenario": "alpha"},
        {"scenario": "beta"},
    ]
    assert [pin["scenario"] for pin in whip("pins", "--json").rows] == ["gamma"]
