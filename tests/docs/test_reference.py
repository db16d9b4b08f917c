"""Checks formats.md and architecture.md against the code."""

import re
import tomllib
from typing import get_args

from tests.support.docs_runner import ROOT, Page
from whip.history.events import Event
from whip.store.schema import get_table_layouts

FORMATS, ARCHITECTURE = Page("formats.md"), Page("architecture.md")


def parse_code_spans(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_every_event_is_listed_with_its_fields():
    listed = {parse_code_spans(row[0])[0]: parse_code_spans(row[1]) for row in FORMATS.get_table_rows("Event")}

    assert listed == {event.__struct_config__.tag: list(event.__struct_fields__) for event in get_args(Event)}


def test_every_table_is_listed():
    assert {name for row in FORMATS.get_table_rows("Tables") for name in parse_code_spans(row[0])} == {
        table.name for table in get_table_layouts()
    }


def test_documented_layers_match_import_linter_contract():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]

    assert [parse_code_spans(row[0])[0] for row in ARCHITECTURE.get_table_rows("Package")] == contract["layers"][::-1]


def test_documented_source_paths_exist():
    paths = [
        f"{parse_code_spans(row[0])[0]}/{name}"
        for row in ARCHITECTURE.get_table_rows("Package")
        for name in parse_code_spans(row[-1])
    ]
    paths += [
        span.content
        for span in ARCHITECTURE.get_inline_tokens("code_inline")
        if re.fullmatch(r"\w+/[\w./]+", span.content)
    ]

    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "whip" / path).exists()] == []
