import pytest

from tests.reports.sample_project import HOSTILE, create_project, run_and_pin

PARENT_CHILD_PROGRAM = """
workflow Top {
  input job Job
  output result Job
  class Job { text string }
  rule first when Job as j => {
    then one <- invoke Child { job { text j.text } }
    done j -> record Next { text one.text }
  }
  mark "half" after first
  class Next { text string }
  rule second when Next as n => {
    then two <- invoke Child { job { text "old" } }
    complete result { text two.text }
  }
}
workflow Child {
  input job Job
  output result Job
  class Job { text string }
  tool send(body string) via python "tools:send"
  rule go when Job as j => {
    then sent <- call send(j.text)
    complete result { text j.text }
  }
}
"""


@pytest.fixture
def pinned(workspace):
    run_and_pin(create_project(workspace), "case", "refund please")
    return workspace


def test_pin_is_compared_with_latest_regeneration_or_selected_program(pinned):
    pinned.project.suppose("case", program="new.whip")
    pinned.project.suppose("case")
    pinned.pop_call_counts()

    assert pinned.cli("diff", "case", "--json").assert_ok().json["same"] is True
    output = pinned.cli("diff", "case", "--program", "new.whip").assert_ok().out

    assert 'result.team: "general" -> "billing"\n' in output
    assert '+   send(body "billing will answer: refund please") (held)\n' in output
    assert output == pinned.cli("diff", "case", "new.whip").assert_ok().out
    assert pinned.pop_call_counts() == {}


def test_two_runs_differ_in_input_result_and_steps(pinned):
    first = pinned.project.run("main.whip", {"text": "parcel a"})
    pinned.project.run("main.whip", {"text": "parcel b"})

    difference = pinned.cli("diff", first.id[:12], "last", "--json").assert_ok().json

    assert difference["changes"] == [
        {"path": "input.ticket.text", "a": "parcel a", "b": "parcel b"},
        {"path": "result.body", "a": "shipping will answer: parcel a", "b": "shipping will answer: parcel b"},
    ]
    assert [aligned["side"] for aligned in difference["steps"] if aligned["step"]["text"].startswith("route")] == [
        "both"
    ]


def test_long_text_is_truncated_around_difference_and_escaped(pinned):
    runs = [pinned.project.run("main.whip", {"text": f"{'word ' * 2000}{end} {HOSTILE}"}).id for end in ("ONE", "TWO")]

    brief, full = (pinned.cli("diff", *runs, *flags).assert_ok().out for flags in ([], ["--full"]))

    assert "word ONE" in brief and "word TWO" in brief and max(map(len, brief.splitlines())) < 160
    assert "word " * 2000 in full
    assert not set("\x1b\x07\x9b\u202e") & set(brief + full)


def test_child_steps_are_compared_before_and_after_cut(workspace):
    create_project(workspace).write_program(PARENT_CHILD_PROGRAM)
    workspace.write_variant('"old"', '"new"')
    workspace.project.pin(workspace.project.run("main.whip", {"text": "hi"}, root="Top").id, at="half", name="case")
    workspace.project.suppose("case", program="new.whip", root="Top")

    sends = [
        (aligned.side, aligned.step.text, aligned.step.world)
        for aligned in workspace.project.diff("case").steps
        if aligned.step.world
    ]

    assert sends == [
        ("both", 'send(body "hi")', "executed"),
        ("a", 'send(body "old")', "executed"),
        ("b", 'send(body "new")', "held"),
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["case"], "`whip suppose case` makes one"),
        (["caes"], "did you mean `case`?"),
        (["last"], "name a second run"),
        (["case", "last", "--program", "new.whip"], "no second run"),
        (["case", "../nowhere"], "nowhere"),
    ],
)
def test_invalid_arguments_exit_2_with_explanation(pinned, arguments, expected_message):
    assert expected_message in pinned.cli("diff", *arguments).assert_exit_code(2).err
