"""Data written by earlier releases still opens. `sample.py` generates the samples."""

import json
import shutil
import sqlite3
from contextlib import closing
from itertools import groupby

import pytest

from tests.formats.sample import SAMPLES
from tests.support.cli import Cli
from whip.store.schema import get_table_layouts


@pytest.fixture(params=sorted(path.name for path in SAMPLES.glob("[0-9]*")), ids="format-{}".format)
def clone(request, tmp_path):
    """Return a CLI on a copy of the sample directory, with no store."""
    return Cli(shutil.copytree(SAMPLES / request.param, tmp_path / "sample"))


@pytest.fixture
def whip(clone):
    (clone.directory / ".whip").mkdir()
    execute_sql(clone, (clone.directory / "store.sql").read_text())
    return clone


def execute_sql(whip, script):
    with closing(sqlite3.connect(whip.directory / ".whip/store.db")) as store:
        store.executescript(script)


def read_payments(whip):
    file = whip.directory / "paid.txt"
    return file.read_text().split() if file.exists() else []


def find_run(whip, status):
    return whip("runs", "--status", status, "--json").assert_ok().json["run"]


def drop_new_keys(actual, expected):
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: drop_new_keys(actual[key], expected[key]) for key in actual if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(drop_new_keys, actual, expected, strict=True))
    return actual


def test_commands_print_all_recorded_values(whip):
    lines = [json.loads(line) for line in (whip.directory / "shown.jsonl").read_text().splitlines()]
    statuses = {line["row"].get("status") for line in lines}
    assert statuses >= {"completed", "failed", "cancelled", "waiting", "parked"}

    for arguments, group in groupby(lines, lambda line: line["command"]):
        expected = [line["row"] for line in group]
        assert drop_new_keys(whip(*arguments, "--json").assert_ok().rows, expected) == expected, arguments


def test_opened_store_has_current_tables_and_columns(whip):
    whip("runs").assert_ok()

    for table in get_table_layouts():
        execute_sql(whip, f"SELECT {', '.join(table.columns)} FROM {table.name}")


def test_store_verifies(whip):
    verification = whip("verify", "--json").assert_ok().json

    assert (verification["ok"], verification["pins"], verification["unfolded"]) == (True, 7, 0)


def test_waiting_run_resumes(whip):
    run = find_run(whip, "waiting")

    whip("signal", run, "refund.decision", "--data", {"approved": True}).assert_ok()
    whip("worker", "--until-idle").assert_ok()

    ended = whip("status", run, "--json").json
    assert (ended["result"], read_payments(whip)) == ({"paid": True}, ["waits"])
    assert ended["version"] == whip("trust", "--json").json["version"]


def test_parked_run_resolves_without_second_payment(whip):
    ended = whip("resolve", find_run(whip, "parked"), "--completed", "--json").assert_ok().json

    assert (ended["result"], read_payments(whip)) == ({"paid": True}, [])


def test_stored_evidence_is_reused(whip):
    settled = whip("settle", "paid", "--json").assert_ok().json

    assert (settled["verdict"], settled["n"], settled["reused"]) == ("certified", 7, 7)


def test_pins_regenerate_without_store(clone):
    cases = clone("suppose", "--all", "--json").assert_ok().json["cases"]

    actual = [(case["mode"], case["unexercised"], case["refires"], case["result"]) for case in cases]
    assert (actual, read_payments(clone)) == ([("prefix-replay", [], 0, {"paid": True})] * 7, [])


def test_receipt_covers_only_its_version(clone):
    clone("trust").assert_ok()

    clone.write("shop.py", (clone.directory / "shop.py").read_text().replace("5000", "6000"))

    clone("trust").assert_exit_code(1)


def test_pin_of_later_format_is_refused(clone):
    clone.write("pins/later.json", '{"format": 99}')

    assert "format 99" in clone("pins").assert_exit_code(2).err


def test_store_of_later_format_is_refused(whip):
    execute_sql(whip, "UPDATE meta SET value = '99' WHERE name = 'format'")

    assert "format 99" in whip("runs").assert_exit_code(2).err
