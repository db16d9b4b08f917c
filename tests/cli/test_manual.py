"""Runs the `sh` blocks of running.md and pins.md in order in a new project."""

import json
import shlex

import pytest

from tests.support.cli import Cli
from tests.support.docs_runner import Page


def parse_commands(page):
    return [shlex.split(line)[1:] for block in Page(page).get_blocks("sh") for line in block.splitlines()]


@pytest.fixture
def whip(tmp_path):
    cli = Cli(tmp_path)
    cli("init").assert_ok()
    return cli


@pytest.mark.slow
def test_running_page_commands_succeed(whip):
    outputs = [whip(*line).assert_ok().out for line in parse_commands("running.md")]
    assert outputs[-1].startswith("deleted")


@pytest.mark.slow
def test_pins_page_commands_succeed_and_example_matches_pin_file(whip):
    whip.write("outcomes.csv", Page("pins.md").get_blocks("text")[1])
    *pin_commands, unpin = parse_commands("pins.md")
    for line in pin_commands:
        whip(*line).assert_ok()
    (documented,) = map(json.loads, Page("pins.md").get_blocks("json"))
    actual = json.loads((whip.directory / "pins" / "refund-case.json").read_text())
    assert (list(actual), list(actual["recorded"])) == (list(documented), list(documented["recorded"]))
    assert (actual["critical"], actual["recorded"]["cut_seq"]) == (True, documented["recorded"]["cut_seq"])
    assert actual["recorded"]["used"].keys() >= documented["recorded"]["used"].keys()
    whip(*unpin).assert_ok()
