"""Source over a limit is rejected with a specific code, and source at the limit runs."""

import pytest

from tests.language.checking import check_text, get_codes, run_program
from whip.language import limits

HEAD = "workflow W() -> int  class A { n int  a A? }  "


def build_program(body):
    return f"{HEAD} rule r when started => {{ {body} }}"


def build_doubling_program(kind, levels):
    if kind == "action":
        steps = (f"action a{n}() {{ a{n + 1}() a{n + 1}() }}" for n in range(levels))
        return build_program("a0() complete result 1") + " ".join(steps) + f"action a{levels}() {{ }}"
    steps = (f"pattern P{n} {{ apply P{n + 1} as a {{}} apply P{n + 1} as b {{}} }}" for n in range(levels))
    return build_program("complete result 1") + " ".join(steps) + f"pattern P{levels} {{ }} apply P0 as p {{}}"


def build_pattern_chain(argument, levels):
    steps = (f"pattern P{n}<T> {{ apply P{n + 1}<{argument}> as p {{}} }}" for n in range(levels))
    last = f"pattern P{levels}<T> {{ class C {{ t T }} }} apply P0<int> as p {{}}"
    return build_program("complete result 1") + " ".join(steps) + last


def build_action_chain(levels, blocks, inner="complete result 1"):
    bodies = [f"a{n + 1}()" for n in range(levels)] + [inner]
    wrapped = ("case true { _ => { " * blocks + body + " } }" * blocks for body in bodies)
    return build_program("a0()") + " ".join(f"action a{n}() {{ {body} }}" for n, body in enumerate(wrapped))


DEEP = {
    "brackets": build_program("complete result " + "(" * 10_000),
    "lists": build_program("complete result " + "[" * 10_000),
    "records": build_program("record A " + "{ a " * 10_000),
    "signs": build_program("complete result " + "- " * 10_000 + "1"),
    "sums": build_program("complete result " + "1 + " * 10_000 + "1"),
    "fields": build_program("complete result x" + ".a" * 10_000),
    "queries": build_program("complete result " + "count(A where " * 10_000),
    "exists": build_program("complete result " + "exists A where " * 10_000),
    "placeholders": build_program('complete result "{{ ' + "(" * 10_000 + ' }}"'),
    "blocks": build_program("after x succeeds { " * 10_000),
    "arms": build_program("case true { _ => { " * 10_000),
    "each": build_program("each x in y " * 10_000),
    "types": HEAD + "class B { b " + "map<" * 10_000,
    "list types": HEAD + "class B { b int" + "[]" * 10_000 + " }",
    "workflows": "workflow W { " * 10_000,
    "patterns": "pattern P { " * 10_000,
    "steps": build_program("then x <- timer 1s " * 10_000),
    "blocks beside blocks": build_program(
        "timer 1s as x0 " + " ".join(f"after x{n} succeeds {{ timer 1s as x{n + 1} }}" for n in range(1000))
    ),
    "actions": build_action_chain(1000, 0),
    "blocks in actions": build_action_chain(20, 25),
    "applications": build_pattern_chain("T", 1000),
    "types in patterns": build_pattern_chain("T" + "[]" * 50, 50),
}
LARGE = {
    "source": HEAD + " " * limits.MAX_SOURCE_CHARACTERS,
    "actions": build_doubling_program("action", 40),
    "patterns": build_doubling_program("pattern", 40),
    "types": build_pattern_chain("{ a T  b T }", 40),
    "clauses": HEAD + "rule r " + "when A " * (limits.MAX_CLAUSES + 1) + "=> { complete result 1 }",
}


@pytest.mark.parametrize("construct", DEEP)
def test_nesting_over_limit_is_rejected(construct):
    assert "too-deep" in get_codes(DEEP[construct])


@pytest.mark.slow
@pytest.mark.parametrize("construct", LARGE)
def test_size_over_limit_is_rejected(construct):
    assert get_codes(LARGE[construct]) == ["too-large"]


def test_include_depth_over_limit_is_rejected():
    files = {f"f{n}": f'include "f{n + 1}.whip"' for n in range(100)}

    assert get_codes('include "f0.whip"', **files) == ["too-deep"]


def test_command_over_length_limit_is_rejected():
    command = "x" * (limits.MAX_COMMAND_CHARACTERS + 1)

    assert get_codes(build_program(f'then x <- exec "{command}" complete result 1')) == ["bad-command"]


@pytest.mark.parametrize(
    "text",
    [
        build_program("complete result " + "(" * 60 + "1" + ")" * 60),
        build_program("then x <- timer 1s " * limits.MAX_BLOCK_DEPTH + "complete result 1"),
        build_action_chain(4, 19),
        build_action_chain(98, 0, "complete result count(" + "[" * 25 + "1" + "]" * 25 + ")"),
        build_action_chain(24, 3, "record A " + "{ n 1  a " * 25 + "null" + " }" * 25 + " complete result 1"),
        build_program("case " + " or ".join(["false"] * 5000) + " { true => { } false => { complete result 1 } }"),
    ],
    ids=["brackets", "steps", "blocks", "actions", "records", "alternatives"],
)
def test_program_at_limits_runs(text):
    assert run_program(text).result == 1


def test_checking_stops_after_max_errors():
    error_codes = get_codes(build_program("record Nothing { }\n" * 500))

    assert error_codes == ["unknown-class"] * limits.MAX_ERRORS + ["too-many-errors"]


def test_error_in_long_line_shows_truncated_excerpt():
    (error,) = check_text(build_program(" " * 100_000 + "complete result nope" + " " * 100_000)).errors

    assert error.column > 100_000
    assert len(error.render()) < 600
    assert error.source[error.column - error.source_column :].startswith("nope")


def build_growing_program(type, initial_expr, growth_expr, levels):
    steps = (f"action a{n}(x {type}) {{ a{n + 1}({growth_expr}) }}" for n in range(levels))
    last = f'action a{levels}(x {type}) {{ complete result count(["{{{{ x }}}}"]) }}'
    return build_program(f"a0({initial_expr})") + "class Tree { text string?  parts Tree[] }" + " ".join(steps) + last


@pytest.mark.parametrize(
    ("type", "initial_expr", "growth_expr"),
    [
        ("string", '"ab"', "x + x"),
        ("string", '"ab"', '"{{ x }}{{ x }}"'),
        ("string", '"ab"', '"{{ [x] }}{{ [x] }}"'),
        ("string", '"ab"', '"' + "{{ x }}" * 100 + '"'),
        ("Tree", "{ parts [] }", "{ parts [x, x] }"),
        ("Tree", "{ parts [] }", "{ parts [" + "x, " * 100 + "] }"),
        ("Tree[]", "[]", "[{ parts x }, { parts x }]"),
        ("Tree", "{ parts [] }", "[Tree { parts [x, x] }][0]"),
    ],
    ids=["joined", "template", "rendered", "wide template", "record", "wide record", "list", "item"],
)
def test_value_over_size_limit_within_commit_fails_run(type, initial_expr, growth_expr):
    state = run_program(build_growing_program(type, initial_expr, growth_expr, 60))

    assert (state.status, state.end.kind) == ("failed", "invalid_value")
    assert "grown past the limit" in state.end.reason
    assert run_program(build_growing_program(type, initial_expr, growth_expr, 1)).result == 1


def test_value_over_depth_limit_within_commit_fails_run():
    state = run_program(build_growing_program("Tree", "{ parts [] }", "{ parts [" * 12 + "x" + "] }" * 12, 90))

    assert "nests more than" in state.end.reason
