"""Writes the sample data of the current format: `python -m tests.formats.sample`.

Each sample directory is named by its format number and contains a project, to which this adds the store, pins and
receipts. A released format's sample is never rewritten: a change that cannot open it is a bug.
"""

import json
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.cli import Cli
from whip.store.schema import FORMAT

SAMPLES = Path(__file__).parent
PROJECT = ("whip.toml", "refund.whip", "shop.py")
WRITTEN = ("approvers", "pins", "releases", "shown.jsonl", "store.sql")


def build_run_arguments(order, cents=900, note=""):
    return "run", "--input", {"order": order, "cents": cents, "note": note}, "--json"


def populate_store(whip, key):
    whip.write("past.csv", "order,cents,note\n" + "".join(f"P-{number},900,\n" for number in range(6)))
    whip("pin", "at", "assessed", "--from", "past.csv", "--as", "past").assert_ok()
    whip("settle", "paid").assert_ok()
    whip("gate").assert_ok()
    whip("approve", "--key", key).assert_ok()
    whip("release").assert_ok()

    whip(*build_run_arguments("long", note="So long that it is stored apart. " * 70)).assert_ok()
    whip(*build_run_arguments("declined")).assert_exit_code(1)
    whip(*build_run_arguments("waits", 9000)).assert_ok()
    whip("cancel", whip(*build_run_arguments("withdrawn", 9000)).assert_ok().json["run"]).assert_ok()
    whip(*build_run_arguments("approved", 9000)).assert_ok()
    whip("signal", "last", "refund.decision", "--data", {"approved": True}).assert_ok()
    whip("worker", "--until-idle").assert_ok()
    whip("pin", "last", "at", "assessed", "--as", "approved", "--critical", "--expect", {"paid": True}).assert_ok()
    whip("settle", "paid").assert_ok()
    whip.run_subprocess(*build_run_arguments("crash")).assert_exit_code(1)
    whip("worker", "--until-idle").assert_ok()


def collect_output(whip):
    """Yield the JSON rows of the read-only commands. Later releases must print at least these keys and values."""
    lists = [["runs", "--children"], ["runs", "--regen"], ["pins"], ["gauges"], ["flags"], ["releases"]]
    runs = [*whip("runs", "--json").rows[:6], whip("runs", "--regen", "--json").rows[0]]
    for arguments in lists + [["log", run["run"]] for run in runs]:
        yield from ({"command": arguments, "row": row} for row in whip(*arguments, "--json").assert_ok().rows)


def write_sample(sample):
    with tempfile.TemporaryDirectory() as directory:
        whip, key = Cli(Path(directory, "project")), Path(directory, "key")
        for name in PROJECT:
            whip.write(name, (sample / name).read_text())
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "sample", "-f", key], check=True)
        whip.write("approvers", f"approver@example.com {key.with_suffix('.pub').read_text()}")

        populate_store(whip, key)

        whip.write("shown.jsonl", "".join(f"{json.dumps(row)}\n" for row in collect_output(whip)))
        with closing(sqlite3.connect(whip.directory / ".whip/store.db")) as store:
            whip.write("store.sql", "".join(f"{statement}\n" for statement in store.iterdump()))
        for name in WRITTEN:
            shutil.rmtree(sample / name, ignore_errors=True)
            shutil.move(whip.directory / name, sample / name)


if __name__ == "__main__":
    write_sample(SAMPLES / str(FORMAT))
