"""Creating, labelling and removing pins."""

import json

import pytest

from tests.replay.test_prefix import TICKET, TOOLS, TRIAGE, run_and_pin, suppose_pin
from whip import WhipError


@pytest.fixture
def project(workspace):
    workspace.write_tools(TOOLS)
    workspace.write_program(TRIAGE)
    return workspace.project


def build_tickets(count):
    return [{"id": f"T-{n}", "text": f"text {n}"} for n in range(count)]


@pytest.mark.both_front_ends
def test_unreached_mark_error_lists_reached_marks(project):
    run = project.run("main.whip", TICKET)

    with pytest.raises(WhipError, match="never reached the mark `asessed`; it reached: assessed"):
        project.pin(run.id, at="asessed", name="case")


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".hidden", "x" * 200])
@pytest.mark.both_front_ends
def test_pin_name_cannot_escape_directory(project, name):
    project.run("main.whip", TICKET)

    with pytest.raises(WhipError, match="cannot name a pin"):
        project.pin("last", name=name)


@pytest.mark.both_front_ends
def test_repinning_keeps_labels_and_rejects_other_run(project):
    first = project.run("main.whip", TICKET)
    project.pin(first.id, at="assessed", name="case", expected={"body": "x"}, critical=True, tags=["a"])
    second = project.run("main.whip", TICKET)

    with pytest.raises(WhipError, match="already"):
        project.pin(second.id, at="assessed", name="case")
    repinned = project.pin(first.id[:10], at="assessed", name="case", tags=["b"])

    assert (repinned.expected, repinned.critical, repinned.tags) == ({"body": "x"}, True, ("a", "b"))
    assert project.pin(second.id, name="case", force=True).run == second.id


@pytest.mark.both_front_ends
def test_checksum_covers_recording_but_not_labels_or_formatting(workspace):
    run_and_pin(workspace)
    path = workspace.root / "pins/case.json"
    content = json.loads(path.read_text()) | {"expected": {"body": "mine"}, "tags": ["edited"]}
    path.write_text(json.dumps(content, indent=4, sort_keys=True).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert [pin.tags for pin in workspace.project.pins()] == [("edited",)]
    assert suppose_pin(workspace).status == "completed"

    path.write_text(json.dumps(content).replace('"pro"', '"free"'))

    with pytest.raises(WhipError, match=r"case\.json is damaged"):
        suppose_pin(workspace)


@pytest.mark.both_front_ends
def test_newer_pin_format_is_rejected(workspace):
    run_and_pin(workspace)
    workspace.edit_file("pins/case.json", '"format": 2', '"format": 3')

    with pytest.raises(WhipError, match="upgrade whip"):
        workspace.project.pins()


@pytest.mark.both_front_ends
def test_repeated_pin_runs_adds_only_new_runs(project):
    project.run_many("main.whip", build_tickets(3))
    first = project.pin_runs(name="all", at="assessed")
    project.run("main.whip", TICKET)

    second = project.pin_runs(name="all", at="assessed")

    assert (len(first.pins), len(second.pins), second.already, len(project.pins())) == (3, 4, 3, 4)


@pytest.mark.both_front_ends
def test_sampling_and_sealing_are_deterministic(project):
    project.run_many("main.whip", build_tickets(40))

    small = project.pin_runs(name="a", at="assessed", sample=10, seal=0.5).pins
    large = project.pin_runs(name="b", at="assessed", sample=30, seal=0.5).pins

    assert {(pin.run, pin.sealed) for pin in small} < {(pin.run, pin.sealed) for pin in large}
    assert {(pin.chosen, pin.sealed) for pin in large} == {("sample", True), ("sample", False)}


@pytest.mark.both_front_ends
def test_run_that_failed_before_mark_is_pinned_without_mark(workspace, project):
    workspace.edit_file("tools.py", 'return "pro"', 'return {"T-0": "pro"}[id]')
    project.run_many("main.whip", build_tickets(2), concurrency=1)

    corpus = project.pin_runs(name="all", at="assessed")

    assert [pin.mark for pin in corpus.pins] == ["assessed", None]
    assert "1 never reached `assessed`" in corpus.notes[0]


@pytest.mark.both_front_ends
def test_data_set_is_rehearsed_once_with_labels(workspace, project):
    file = workspace.write("rows.csv", "id,text,body,critical,other\nT-1,a,A,yes,x\nT-2,b,B,,x\nT-2,b,B,,x\n")

    corpus = project.pin_from(file, name="set", at="assessed", program="main.whip", expect_columns=["body"])
    assert workspace.pop_call_counts() == {"lookup": 3, "draft": 3}
    second_corpus = project.pin_from(file, name="set", at="assessed", program="main.whip", expect_columns=["body"])

    assert [(pin.expected["body"], pin.critical) for pin in corpus.pins] == [("A", True), ("B", False), ("B", False)]
    assert "`other`" in corpus.notes[0]
    assert ([pin.scenario for pin in second_corpus.pins], second_corpus.already) == (
        [pin.scenario for pin in corpus.pins],
        3,
    )
    assert workspace.pop_call_counts() == {}


@pytest.mark.both_front_ends
def test_invalid_row_or_mark_fails_before_any_rehearsal(workspace, project):
    file = workspace.write("rows.jsonl", '{"id": "T-1", "text": "a"}\n{"id": 2, "text": "b"}\n')

    with pytest.raises(WhipError, match="did you mean `assessed`"):
        project.pin_from(file, name="set", at="asessed", program="main.whip")
    with pytest.raises(WhipError, match=r"line 2|:2"):
        project.pin_from(file, name="set", at="assessed", program="main.whip")

    assert (workspace.pop_call_counts(), project.runs()) == ({}, [])


@pytest.mark.both_front_ends
def test_labels_apply_to_existing_and_later_pins(workspace, project):
    runs = project.run_many("main.whip", build_tickets(2))
    project.pin(runs[0].id, at="assessed", name="early", expected={"tone": "calm"})

    result = project.label(workspace.write("labels.csv", "id,body\nT-0,zero\nT-1,one\nT-9,nine\n"), key="id")
    project.pin(runs[1].id, at="assessed", name="late")

    assert (result.pins, result.runs, result.unmatched) == (1, 2, [(4, "T-9")])
    assert [pin.expected for pin in project.pins()] == [{"tone": "calm", "body": "zero"}, {"body": "one"}]


@pytest.mark.both_front_ends
def test_unpin_removes_all_or_nothing(workspace):
    run_and_pin(workspace)

    with pytest.raises(WhipError, match="there is no pin `other`"):
        workspace.project.unpin(["case", "other"])

    assert workspace.project.unpin("case") == ["case"]
    assert workspace.project.pins() == []


@pytest.mark.both_front_ends
def test_regeneration_is_readable_but_cannot_be_pinned(workspace):
    run_and_pin(workspace)
    suppose_pin(workspace, workspace.write_variant("old", "new"))
    (regeneration,) = workspace.project.runs(regen=True)

    assert workspace.project.status(regeneration.id).result == {"body": "NEW PRO: HELP"}
    assert "mark.reached" not in [entry.type for entry in workspace.project.log(regeneration.id)]
    with pytest.raises(WhipError, match="cannot be pinned"):
        workspace.project.pin(regeneration.id, name="again")
