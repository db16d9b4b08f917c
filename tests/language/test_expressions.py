"""Expression values, assignability and type errors."""

import pytest

from tests.language.checking import get_codes, run_program

DECLARATIONS = """
enum Genre { Fiction  Reference }
enum Review { Approved { score float }  Blocked }
agent writer
agent editor
class Person { name string  boss Person? }
class Row { id string  n int  note string?  tags string[] }
class Given {
  n int  x float  text string  note string?  none string?  genre Genre  size "s" | "l"  owner AgentRef<writer | editor>
  numbers int[]  labels map<string>  at time  later time?  never time?  wait duration  person Person  review Review
}
table rows as Row [ { id "a" n 1 tags [] } { id "b" n 2 note "x" tags ["t"] } ]
"""
INPUT = {
    "n": 7, "x": 0.5, "text": "hello", "note": "hi", "genre": "Fiction", "size": "s", "owner": "writer",
    "numbers": [1, 2], "labels": {"size": "l", "bad": "xl"}, "at": "2027-01-31T09:00:00Z",
    "later": "2027-01-31T10:00:00+01:00", "wait": "90s", "person": {"name": "Ada"},
    "review": {"variant": "Approved", "score": 1},
}  # fmt: skip


def build_program(type, expr):
    return f"workflow W(g: Given) -> {type} {DECLARATIONS} rule r when Given as g => {{ complete result {expr} }}"


@pytest.mark.parametrize(
    ("type", "expr", "value"),
    [
        ("int", "1 + 2 * 3 - -g.n", 14),
        ("int", "g.n / 2", 3),
        ("float", "1.0 * g.n / 2", 3.5),
        ("float", "g.n / 2.0", 3.5),
        ("float[]", "g.numbers", [1.0, 2.0]),
        ("bool", "not true == false", True),
        ("bool", "true or true and false", True),
        ("bool", "!false && (false || true)", True),
        ("bool", '2 in g.numbers and "size" in g.labels and "ell" in g.text and 3 not in g.numbers', True),
        ("bool", '"a" in { a 1 } and empty({ })', True),
        ("bool", "g.genre in [Fiction, Reference] and g.owner not in [editor]", True),
        ("bool", 'Fiction == g.genre and g.genre == Genre.Fiction and g.genre == "Fiction"', True),
        ("bool", 'g.owner == writer and g.owner == "writer" and g.size == s and g.n == 7.0', True),
        ("bool", 'empty("") and empty(g.none) and empty([]) and not empty(g.labels) and empty(g.person.boss)', True),
        ("bool", "exists g.note and not exists(g.none) and g.none == null", True),
        ("bool", 'exists g.note and "h" in g.note', True),
        ("bool", 'g.none == null or g.none < "a"', True),
        ("bool", "g.review != Blocked and g.review.variant == Approved and g.review == Approved { score 1 }", True),
        ("bool", 'g.at == g.later and g.at != g.never and g.at < "2027-02-01T00:00:00Z"', True),
        ("bool", "g.wait > 1m and g.wait == 90000ms and g.wait in [1m, 1.5m]", True),
        ("time", "g.at + g.wait * 2", "2027-01-31T09:03:00Z"),
        ("duration", "g.at - (g.at - 1h) + -30m", "30m"),
        ("string?", "g.person.boss.name", None),
        ("string", "g.owner", "writer"),
        ("string", "editor", "editor"),
        ("string", "g.size", "s"),
        ('"s" | "m" | "l"', "g.size", "s"),
        ('"s" | "l"', 'g.labels["size"]', "l"),
        ("Person[]", "[]", []),
        ("Person", '{ name "Bo" }', {"name": "Bo", "boss": None}),
        ("{ name string  boss Person? }", "g.person", {"name": "Ada", "boss": None}),
        ("map<float>", '{ a 1, "b c" g.x }', {"a": 1.0, "b c": 0.5}),
        ("Review[]", "[Blocked, Review.Approved { score 1 }]", [{"variant": "Blocked"}, INPUT["review"]]),
        ("Review", '{ variant "Blocked" }', {"variant": "Blocked"}),
        ("int", "count(g.numbers) + count(g.labels) + count(Row) + g.numbers[1]", 8),
        ("int", 'count(Row where n < g.n and exists note and "t" in tags)', 1),
        ("int", "count(Row where exists Given where n > count(tags))", 2),
        ("string", "collect(Row where n > 0)[1].id", "b"),
        ("int", "count(effect kind tool.call where status == completed) + count(effect kind other.thing)", 0),
        ("string", '"{{ g.n }} {{ g.numbers }} {{ g.person }}"', '7 [1,2] {"name":"Ada","boss":null}'),
        ("string", r'"\u00e9\n\"{{ \"{{\" }} # // \ud83d\ude00"', 'é\n"{{ # // 😀'),
        ("string", '"""markdown\n    a\n      {{ g.labels["size"] }}\\n\n  """', "a\n  l\\n"),
        ("string", '"""two words\n  next"""', "two words\nnext"),
        ("string", '"""word"""', "word"),
        ("string", '"{ {{ g.labels["size"] }}{{ g.numbers[0] }} }"', "{ l1 }"),
        ("string", "g.review.variant", "Approved"),
        ("bool", 'exists g.labels["size"] and not exists g.labels["absent"] and not exists(g.numbers[2])', True),
    ],
)
def test_expression_evaluates_to_expected_value(type, expr, value):
    state = run_program(build_program(type, expr), {"g": INPUT})

    assert (state.status, state.result) == ("completed", value)
    assert isinstance(state.result, float) == isinstance(value, float)


@pytest.mark.parametrize(
    ("type", "expr"),
    [
        ("int", "g.x"),
        ("int", "1.0"),
        ("int[]", "[1, 0.5]"),
        ("string", "g.n"),
        ("string", "g.genre"),
        ("string", "g.at"),
        ("string", "g.note"),
        ("string", "null"),
        ("string", "g.person.boss.name"),
        ("bool", "1"),
        ("bool", "not g.n == 7"),
        ("bool", 'g.note < "a"'),
        ("bool", 'exists g.note or "h" in g.note'),
        ("bool", "g.genre == g.size"),
        ("time", "g.text"),
        ("time", '"2027-01-31T09:00:00"'),
        ("duration", "30"),
        ("duration", "g.at + g.at"),
        ("Genre", '"Fiction"'),
        ("Genre", 'g.labels["size"]'),
        ('"s" | "l"', "g.text"),
        ('"s"', "g.size"),
        ("AgentRef<writer>", "g.owner"),
        ("Row", "g.person"),
        ("map<int>", "g.labels"),
        ("string[]", "g.text"),
        ("int", "count(g.text)"),
        ("int[]", "collect(g.numbers)"),
    ],
)
def test_unsupported_conversion_is_type_error(type, expr):
    assert get_codes(build_program(type, expr)) == ["wrong-type"]


@pytest.mark.parametrize("expr", ['g.labels["bad"]', 'g.labels["absent"]'])
def test_map_lookup_assigned_to_union_is_validated_at_commit(expr):
    state = run_program(build_program('"s" | "l"', expr), {"g": INPUT})

    assert (state.status, state.end.kind) == ("failed", "invalid_value")


def test_query_resolves_outer_binding_shadowed_by_field():
    text = """
    workflow W(ticket: Ticket) -> int
    class Ticket { id string }  class Note { ticket string }
    table notes as Note [ { ticket "a" } { ticket "b" } ]
    rule r when Ticket as ticket => { complete result count(Note where ticket == ticket.id) }
    """

    assert run_program(text, {"ticket": {"id": "b"}}).result == 1


def test_guard_on_null_time_does_not_match():
    text = """
    workflow W(c: Change) -> int
    class Change { kind "deploy" | "undo"  at time when kind is "deploy" }
    rule late when Change as c where c.at > "2027-01-01T00:00:00Z" => { complete result 1 }
    rule other when Change as c => { complete result 2 }
    """

    assert run_program(text, {"c": {"kind": "undo"}}).result == 2


WORDS = """
done source prompt at agent kind rule class input output record complete fail case after then cancel count empty
collect exists as is where from to with timeout limit each wait tell call true null string map effect fact test
description mark file label until started in not and or when größe gro\u0308sse 名前 नाम
"""


@pytest.mark.parametrize("word", WORDS.split())
def test_any_word_is_valid_field_name(word):
    comma = "," if word in ("in", "not", "and", "or", "when") else ""
    bare = word not in ("true", "null", "not")
    text = f"""
    workflow W(a: A) -> {{ first int{comma} {word} int  last int }}
    class A {{ first int{comma} {word} int  last int }}
    class B {{ {word} int }}
    signal some.thing {{ first int{comma} {word} int }}
    table rows as A [ {{ first 0{comma} {word} 0  last 0 }} ]
    coerce f(first int, {word} int) -> B "{{{{ first }}}}"
    rule r when A as a where a.{word} > 0 and count(A where {word if bare else "first"} > 0) == 1 => {{
      record B from a {{ }}
      then v <- decide "{{{{ a.{word} }}}}" -> {{ first int{comma} {word} int }}
      complete result {{ first a.first{comma} {word} a.{word} + v.{word}  last a.last }}
    }}
    gauge g {{ judge via expr result.{word} == expected.{word} }}
    test "t" {{ given fact B {{ {word} 1 }}  send some.thing {{ first 1{comma} {word} 2 }}  expect B exists }}
    """
    state = run_program(text, {"a": {"first": 1, word: 2, "last": 3}}, lambda request: {"first": 0, word: 40})

    assert state.result == {"first": 1, word: 42, "last": 3}


@pytest.mark.parametrize(
    "word", ["result", "failure", "timeout", "cancel", "started", "log", "done", "count", "input", "prompt", "until"]
)
def test_keyword_is_valid_binding_name(word):
    text = f"""
    workflow W(a: A) -> int
    class A {{ n int }}  class B {{ n int }}
    tool f(n int) -> B via python "m:f"
    rule one when A as {word} where {word}.n > 0 => {{ done {word} -> record B from {word} {{ }} }}
    rule two when B as b => {{
      call f(b.n) as {word} timeout 1s
      after {word} completes {{ case {word} {{ Completed as {word} => {{ complete result {word}.n }}  _ => {{ }} }} }}
    }}
    """

    assert run_program(text, {"a": {"n": 1}}, lambda request: {"n": request.args["n"] + 1}).result == 2


def build_copy_program(fields):
    return f"""
    workflow W(a: A) -> B
    class A {{ id string  title string  status string }}
    class B {{ id string  title string  status string }}
    rule r when A as a => {{ then title <- prompt "Name it."  record B from a {{ {fields} }} }}
    rule end when B as b => {{ complete result b }}
    """


@pytest.mark.parametrize(
    ("fields", "changed"),
    [
        ("id, title", {}),
        ("id\n status\n", {}),
        ('id\n status "done"', {"status": "done"}),
        ("status\n id\n title a.id", {"title": "1"}),
        ("status\n title\n", {"status": "bound"}),  # Valid as one line, so the line break is ignored.
        ("status\n a.id\n", {"status": "1"}),
    ],
)
def test_bare_name_after_from_copies_field(fields, changed):
    input = {"id": "1", "title": "old", "status": "new"}

    assert run_program(build_copy_program(fields), {"a": input}, lambda request: "bound").result == input | changed


def test_misspelled_bare_name_reports_one_error():
    assert get_codes(build_copy_program('idd\n status "done"')) == ["unknown-field"]


@pytest.mark.parametrize("some", ["Some as x", "Some x", 'Some x where x != ""'])
def test_some_pattern_binds_value(some):
    arms = f'{some} => {{ complete result x }} _ => {{ complete result "none" }}'
    text = f"workflow W(note: string?) -> string  rule r when note as n => {{ case n {{ {arms} }} }}"

    assert run_program(text, {"note": "hi"}).result == "hi"


def test_case_on_missing_map_key_matches_none():
    arms = 'None => { complete result "none" } Some as x => { complete result x }'
    text = f'workflow W(m: map<string>) -> string  rule r when m as m => {{ case m["k"] {{ {arms} }} }}'

    assert [run_program(text, {"m": input}).result for input in ({}, {"k": "v"})] == ["none", "v"]
