"""Whole programs: bundles, contracts, includes, patterns, gauges, tests and prompts."""

import pickle

import pytest

from tests.language.checking import check_text, compile_text, get_codes, run_program
from whip.errors import WhipError
from whip.language import tests
from whip.language.compiler import compile_program
from whip.program import spec
from whip.program.diagnostics import CheckFailedError


def build_workflow(name, body="complete result 1", signature="() -> int", declarations=""):
    return f"workflow {name}{signature} {{ {declarations} rule go when started => {{ {body} }} }}\n"


PARENT = build_workflow("Parent", "then n <- invoke Child { }  complete result n")


def test_default_root_is_only_uninvoked_workflow():
    program = compile_text(build_workflow("Child") + PARENT)

    assert (program.get_root().name, program.get_root("Child").name) == ("Parent", "Child")


def test_ambiguous_root_raises():
    with pytest.raises(WhipError, match=r"(?s)`One` or `Two`.*--root"):
        compile_text(build_workflow("One") + build_workflow("Two")).get_root()


def test_unknown_root_error_suggests_name():
    with pytest.raises(WhipError, match="did you mean `Parent`"):
        compile_text(build_workflow("Child") + PARENT).get_root("Parnet")


def test_unused_included_workflow_is_not_root():
    assert (
        compile_text('include "lib.whip"' + build_workflow("Main"), lib=build_workflow("Spare")).get_root().name
        == "Main"
    )


def test_compile_error_contains_all_diagnostics():
    with pytest.raises(CheckFailedError) as raised:
        compile_program("a.whip", "workflow W class A { b B  c C }", lambda path: "")

    assert raised.value.exit_code == 1
    assert [diagnostic.code for diagnostic in pickle.loads(pickle.dumps(raised.value)).diagnostics] == [
        "cannot-end",
        "unknown-type",
        "unknown-type",
    ]


def test_values_between_workflows_are_typed_structurally():
    text = """
    workflow Parent(job: Job) -> Done {
      enum Size { Small }  class Who { name string  size Size }  class Job { who Who }  class Done { who Who }
      rule go when Job as j => { then out <- invoke Child { task { who j.who } }  complete result { who out.by } }
    }
    workflow Child(task: Task) -> { by Person } {
      enum Scale { Small }  class Person { name string  size Scale }  class Task { who Person  note string? }
      rule go when Task as t => { complete result { by t.who } }
    }
    """
    who = {"name": "Ada", "size": "Small"}

    assert run_program(text, {"job": {"who": who}}, lambda request: {"by": request.args["task"]["who"]}).result == {
        "who": who
    }
    assert get_codes(text.replace("Person { name string", "Person { name int")) == ["wrong-type", "wrong-type"]


def test_shared_class_can_reference_private_agent():
    shared = "class Job { owner AgentRef<writer> }"
    tell_rule = 'rule ask when Job as j => { then turn <- tell j.owner "Go" }'

    assert (
        get_codes(shared + build_workflow("One", declarations="agent writer " + tell_rule) + build_workflow("Two"))
        == []
    )
    assert get_codes(
        shared + build_workflow("One", declarations="agent writer") + build_workflow("Two", declarations=tell_rule)
    ) == ["unknown-agent"]


def test_shared_rules_join_every_workflow_in_source_order():
    text = (
        "rule before when started => { }"
        + build_workflow("One")
        + "rule later when started => { }"
        + build_workflow("Two")
    )
    names = {name: [rule.name for rule in workflow.rules] for name, workflow in compile_text(text).workflows.items()}

    assert names == {"One": ["before", "go", "later"], "Two": ["before", "later", "go"]}


def test_shared_gauge_applies_to_compatible_workflows():
    text = build_workflow("One", "complete result { n 1 }", "() -> { n int }") + build_workflow("Two")
    applicable_gauge = "gauge h { judge via expr result.n == 1 }"
    program = compile_text(text + "campaign c { ascend g } gauge g { judge via expr 1 inputs h } " + applicable_gauge)

    assert [(list(w.gauges), list(w.campaigns)) for w in program.workflows.values()] == [(["h", "g"], ["c"]), ([], [])]
    assert get_codes(text + "gauge g { judge via expr result.m == 1 }") == ["unknown-field"]


@pytest.mark.parametrize(
    ("contract", "clause", "value", "input_value"),
    [
        ("input n int", "n as x", "x", 3),
        ("input n int", "int as x", "x.value", 3),
        ("input n { size int }", "n as x", "x.size", {"size": 3}),
        ("input n Box  class Box { size int }", "Box as x", "x.size", {"size": 3}),
    ],
)
def test_input_becomes_fact(contract, clause, value, input_value):
    text = f"workflow W {contract} output out int rule r when {clause} => {{ done x  complete out {value} * 2 }}"

    assert run_program(text, {"n": input_value}).result == 6


def test_include_is_relative_and_deduplicated():
    files = {"lib/a": 'include "deep/b.whip"  include "../c.whip"', "lib/deep/b": "class B { c C }", "c": "class C { }"}
    program = compile_text('include "./lib/a.whip"  include "c.whip"' + build_workflow("W"), **files)

    assert list(program.sources) == ["main.whip", "lib/a.whip", "lib/deep/b.whip", "c.whip"]
    assert {"B", "C"} <= program.get_root().facts.keys()


def test_include_inside_workflow_is_private():
    include = 'include "lib.whip"'
    text = (
        build_workflow("One", declarations=include)
        + build_workflow("Two", declarations=include)
        + build_workflow("Three", "record A { }")
    )

    assert get_codes(text, lib="class A { }") == ["cannot-end", "unknown-class"]


PATTERNS = """
workflow W() -> string
class A { n int }  class B { n int }
table a as A [ { n 1 } ]  table b as B [ { n 2 } ]
pattern Keep<T> { class Kept { item T }  rule keep when T as t => { done t -> record Kept { item t } } }
pattern Twice<T> { apply Keep<T> as inner { } }
"""


def test_pattern_rules_are_prefixed_with_application_name():
    text = f"""{PATTERNS}
    apply Keep<A> as first {{ }}  apply Twice<B> as second {{ }}
    mark "kept" after second.inner.keep
    rule end when first.Kept as a when second.inner.Kept as b => {{ complete result "{{{{ a.item.n + b.item.n }}}}" }}
    """

    assert [rule.name for rule in compile_text(text).get_root().rules] == ["first.keep", "second.inner.keep", "end"]
    assert run_program(text).result == "3"


def test_class_of_pattern_applied_once_keeps_short_name():
    state = run_program(
        PATTERNS + 'apply Keep<A> as a { }  rule end when Kept as k => { complete result "{{ k.item }}" }'
    )

    assert state.result == '{"n":1}'
    assert "Kept" in {fact.name for fact in state.facts.values()}


def test_pattern_accepts_type_and_agent_arguments():
    text = """
    workflow W() -> string[]
    agent writer
    pattern Ask<Who, T> { rule ask when Who is available => { then x <- tell Who "Go" -> T  complete result x } }
    apply Ask<writer, string[]> as ask { }
    """

    assert run_program(
        text, respond=lambda request: {"content": "", "calls": [], "value": [request.target]}
    ).result == ["writer"]


GAUGED_PROGRAM = """
workflow W(t: Ticket) -> { body string }
class Ticket { text string }  class Grade { ok bool }
agent writer { instructions "Be brief." }
coerce draft(text string) -> Grade { prompt "Draft {{ text }}"  provider small }
coerce grade(a string, b string, c string, d string) -> Grade \"\"\"
  Grade {{ a }}
  \"\"\"
rule r when Ticket as t => {
  then a <- coerce draft(t.text)
  then b <- tell writer "Tell"
  then c <- decide "Decide" -> { ok bool }
  then body <- prompt "Prompt" using large
  complete result { body body }
}
gauge derived { judge via expr inputs.graded > 0 and inputs.std.latency < 9  inputs graded, std.latency }
gauge graded on r {
  judge via coerce grade(input.t.text, result.body, facts.Ticket.text, record)
  range 0 to 10
  expect mean at least 7
}
gauge asked { judge via prompt "Good? {{ result.body }}"  expect P(passed) at most 0.2 }
gauge ran { judge via exec "python3 'my judge.py'"  expect p99.5 at most 800ms }
campaign c { ascend graded, asked  reach std.latency at most 2s  guard ran within 5 percent  proposer redacted }
"""


def test_gauges_are_sorted_by_dependency_and_keep_bars():
    root = compile_text(GAUGED_PROGRAM).get_root()

    assert {name: gauge.bar for name, gauge in root.gauges.items()} == {
        "graded": spec.Bar("mean", "at least", 7),
        "derived": None,
        "asked": spec.Bar("rate", "at most", 0.2, "ok"),
        "ran": spec.Bar("quantile", "at most", 800, quantile=99.5),
    }
    assert list(root.gauges)[:2] == ["graded", "derived"]
    assert (root.gauges["graded"].on, root.gauges["graded"].range) == ("r", (0, 10))
    assert root.gauges["ran"].judge.argv == ("python3", "my judge.py")
    assert root.campaigns["c"] == spec.Campaign(
        "c", ("graded", "asked"), (spec.Reach("std.latency", "at most", 2000),), (("ran", 5),), (), True
    )


def test_prompts_have_offsets_and_judge_flag():
    text = "\ufeff" + GAUGED_PROGRAM.replace("\n", "\r\n")
    prompts = [(p.kind, p.owner, text[p.start : p.end], p.text, p.judge) for p in compile_text(text).prompts]

    assert prompts == [
        ("instructions", "writer", '"Be brief."', "Be brief.", False),
        ("coerce", "draft", '"Draft {{ text }}"', "Draft {{ text }}", False),
        ("coerce", "grade", '"""\r\n  Grade {{ a }}\r\n  """', "Grade {{ a }}", True),
        ("tell", "r", '"Tell"', "Tell", False),
        ("decide", "r", '"Decide"', "Decide", False),
        ("prompt", "r", '"Prompt"', "Prompt", False),
        ("prompt", "asked", '"Good? {{ result.body }}"', "Good? {{ result.body }}", True),
    ]


def test_step_values_are_plain_data():
    block = """
    test "a" {
      given input { t { text "{{ raw }}" } }  stub coerce draft returns { ok true }  advance 2m  run for 3 steps
    }
    """
    given, stub, advance, steps = compile_text(GAUGED_PROGRAM + block).tests[0].steps

    assert given.input == {"t": {"text": "{{ raw }}"}}
    assert stub == tests.Stub(stub.location, stub.text, "schema.coerce", "draft", "returns", {"ok": True})
    assert (advance.millis, steps.steps, steps.text) == (120_000, 3, "run for 3 steps")


def test_invalid_test_block_leaves_program_and_other_tests_usable():
    result = check_text(GAUGED_PROGRAM + 'test "bad" { expect rule s fired }  test "good" { expect rule r fired }')

    assert [diagnostic.code for diagnostic in result.errors] == ["unknown-rule"]
    assert [test.problems for test in result.program.tests] == [result.errors, ()]


def test_test_block_requires_workflow_when_ambiguous():
    text = build_workflow("One") + build_workflow("Two", declarations='test "inside" { run }')

    assert [test.workflow for test in compile_text(text + 'test "named" { workflow One }').tests] == ["Two", "One"]
    assert get_codes(text + 'test "vague" { run }') == ["unknown-workflow"]
