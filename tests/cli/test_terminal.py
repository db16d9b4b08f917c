import io
import json
import unicodedata
from contextlib import redirect_stderr, redirect_stdout

import pytest
from hypothesis import given
from hypothesis import strategies as st

from whip.cli import output
from whip.report.terminal.formatting import escape_text, format_duration, format_table

HOSTILE = "a\x1b[2J\x1b]0;title\x07b\x9b31m\rc\nrun ins_0: completed\u202e[bold]<script>"
ANY_TEXT = st.text(st.characters(max_codepoint=0xA0) | st.characters(codec="utf-8"))


def has_no_control_characters(text):
    return not any(unicodedata.category(char) in ("Cc", "Zl", "Zp") or char == "\u202e" for char in text)


@pytest.mark.slow
@given(ANY_TEXT)
def test_escape_removes_control_characters_and_is_idempotent(text):
    assert has_no_control_characters(escape_text(text))
    assert escape_text(escape_text(text)) == escape_text(text)


def test_escape_preserves_printable_unicode():
    text = "naïve 日本語 שלום 👩‍👩‍👧 a\u00a0b C:\\new"
    assert escape_text(text) == text


@given(ANY_TEXT)
def test_json_output_has_no_control_characters_and_round_trips(text):
    with redirect_stdout(io.StringIO()) as out:
        output.print_json({"text": text})
    assert has_no_control_characters(out.getvalue().removesuffix("\n"))
    assert json.loads(out.getvalue()) == {"text": text}


def test_table_aligns_wide_characters_and_drops_empty_columns():
    lines = format_table(("name", "none", "n"), [("日本", "", "1"), ("abcde", "", "22")], right=("n",))
    assert list(lines) == ["NAME    N", "日本    1", "abcde  22"]


@pytest.mark.parametrize(("millis", "text"), [(0, "0ms"), (999, "999ms"), (1500, "1.5s"), (86_400_000, "24.0h")])
def test_elapsed_time_selects_unit_by_magnitude(millis, text):
    assert format_duration(millis) == text


def test_every_command_escapes_user_text(whip, ticket):
    ticket(HOSTILE, HOSTILE)
    whip("pin", "last", "--as", "hostile", "--expect", {"priority": HOSTILE}).assert_ok()
    whip.write("rows.jsonl", json.dumps({"id": HOSTILE + "?", "text": "boom" + HOSTILE}))
    whip.write("labels.jsonl", json.dumps({"id": HOSTILE + "!", "priority": "urgent"}))
    lines = [
        *(("run", "--input", {"id": "T", "text": start + HOSTILE}) for start in ("", "boom")),
        ("run", "--inputs", "rows.jsonl"),
        ("run", "--input", {"id": "T", "text": "", HOSTILE: 1}),
        *((command, "last") for command in ("status", "log", "facts", "effects")),
        *((command, "last", "--full") for command in ("log", "facts", "effects")),
        ("runs",),
        ("pins",),
        ("label", "labels.jsonl", "--key", "id"),
        ("status", HOSTILE),
        ("unpin", HOSTILE),
        ("forget", f"{HOSTILE}=1"),
    ]
    for line in lines:
        for options in ((), ("--json",)):
            result = whip(*line, *options)
            printed = (result.out + result.err).split("\n")
            assert any("[2J" in text for text in printed) or options, line
            assert all(map(has_no_control_characters, printed)), line
            assert not any(text.startswith("run ins_0:") for text in printed), line


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "is_drawn"), [(Terminal, True), (io.StringIO, False)])
def test_progress_bar_is_drawn_only_on_terminal(stream, is_drawn, monkeypatch):
    monkeypatch.setattr(output, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with (
        redirect_stderr(stream()) as err,
        redirect_stdout(io.StringIO()) as out,
        output.show_progress("pinning") as progress,
    ):
        progress(1, 3)
        progress(3, 3)
    assert ("3/3" in err.getvalue()) == is_drawn
    assert out.getvalue() == ""
