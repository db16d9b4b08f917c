"""Which source changes affect a program's digest."""

import random

import pytest

from tests.language.checking import VALID_DIRECTORY, check_file, compile_text, run_at_random
from whip.language.parse.lexer import tokenize

PROGRAM = """
workflow Triage(ticket: Ticket) -> Reply
class Ticket { id string  text string }
class Reply { body string }
agent writer { capacity 2  instructions "Be brief." }
tool send(id string) via python "support:send"
coerce answer(text string) -> Reply "Answer {{ text }}"
table seeds as Reply [ { body "a" } ]
rule first when Ticket as t where t.id != "" => { then r <- coerce answer(t.text)  done t  complete result r }
rule second when Reply as r => { then sent <- call send(r.body) timeout 30s }
assert count(Reply) > 0
"""


def split_tokens(text):
    return tokenize(text, 0).texts[:-1]


def randomize_layout(text):
    rng, separators = random.Random(text), [" ", "\n", "\t\t", ' # a "comment {\n', " // }\n", "\n\n   "]
    return "".join(token + rng.choice(separators) for token in split_tokens(text))


LAYOUTS = {
    "on one line": lambda text: " ".join(split_tokens(text)),
    "with a BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "with other comments and spacing": randomize_layout,
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", sorted(VALID_DIRECTORY.glob("*.whip")), ids=lambda path: path.stem)
def test_layout_does_not_change_digest_or_run(path, layout):
    original = check_file(VALID_DIRECTORY, path.name).program
    other = check_file(VALID_DIRECTORY, path.name, LAYOUTS[layout](original.sources[path.name])).program

    assert other.digest == original.digest
    for name in original.workflows:
        first, second = (run_at_random(program, program.workflows[name], seed=1) for program in (original, other))
        assert (first.end, list(first.facts), list(first.effects)) == (
            second.end,
            list(second.facts),
            list(second.effects),
        )


@pytest.mark.parametrize(
    "addition",
    [
        'mark "answered" after first',
        'gauge g { judge via expr result.body != ""  expect P(ok) at least 0.9 }  campaign c { ascend g }',
        'class Grade { ok bool } coerce grade(r string) -> Grade "Good?" gauge g { judge via coerce grade(record) }',
        'test "it ends" { run until idle  expect workflow completed }',
        "use std.agent",
    ],
)
def test_digest_excludes_marks_gauges_and_tests(addition):
    assert compile_text(PROGRAM + addition).digest == compile_text(PROGRAM).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("id string  text", "id string, text"),
        ("{{ text }}", "{{text}}"),
        ("rule second", '@nightly description "Sends it." rule second'),
        ("(ticket: Ticket) -> Reply", " input ticket Ticket  output result Reply"),
    ],
)
def test_equivalent_syntax_has_same_digest(old, new):
    assert compile_text(PROGRAM.replace(old, new)).digest == compile_text(PROGRAM).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Answer {{", "Answer  {{"),
        ("Be brief.", "Be brief!"),
        ("capacity 2", "capacity 3"),
        ("support:send", "support:post"),
        ("text string }", "text string  note string? }"),
        ('body "a"', 'body "b"'),
        ('t.id != ""', 't.id == ""'),
        ("done t", ""),
        ("30s", "31s"),
        ("> 0", "> 1"),
        ("rule second", "rule third"),
        ("workflow", "@service workflow"),
    ],
)
def test_behaviour_change_changes_digest(old, new):
    assert compile_text(PROGRAM.replace(old, new)).digest != compile_text(PROGRAM).digest


def test_included_file_edit_changes_digest():
    main = 'include "lib.whip" workflow W() -> int rule r when started => { finish() }'
    first, second = (compile_text(main, lib=f"action finish() {{ complete result {n} }}") for n in (1, 2))

    assert first.digest != second.digest
