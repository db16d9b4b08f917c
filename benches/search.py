"""Measures `whip runs --contains` and `--where` on a large store: `python -m benches.search [RUNS] [postgres]`.

The store is filled with copies of one real run of the starter project, each with its own id and text.
"""

import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import batched

import msgspec

import whip
from tests.support.cli import Cli
from tests.support.postgres import PostgresServer
from whip.history.events import Commit
from whip.store.log import Stream, Write
from whip.store.store import Store
from whip.store.tables.runs import row_values

TEXT = "Hello, I ordered a teapot two weeks ago and was charged twice. Please refund the payment for parcel P@N@X."


def fill_store(project, run_count):
    template = project.run(None, {"id": "T-@N@", "text": TEXT}).id
    with closing(Store(project.settings.store)) as store:
        row, log = store.runs.get_run(template), msgspec.json.encode(store.log.read_commits(template))
        for numbers in batched(range(run_count - 1), 2000, strict=False):
            write = Write()
            for number in numbers:
                row.id = f"ins_{os.urandom(8).hex()}"
                text = log.replace(b"@N@", b"%d" % number).replace(template.encode(), row.id.encode())
                commits, stream = msgspec.json.decode(text, type=list[Commit]), Stream(row.id)
                write.new_runs.append(row_values(row))
                for group in batched(commits, 2, strict=False):
                    stream.append_commits(list(group), write)
            store.log.write_batch([write])


def get_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_search(cli, label, *filters):
    """Print the time of the command, and then that of the same search in a process that has imported whip."""
    started_at, cpu_seconds = time.perf_counter(), get_cpu_seconds()
    match_count = len(cli.run_subprocess("runs", "--json", "-n", 50, *filters, timeout=600).assert_ok().rows)
    elapsed = time.perf_counter() - started_at
    command = f"{elapsed:6.2f} s ({get_cpu_seconds() - cpu_seconds:.2f} s CPU)"
    started_at = time.perf_counter()
    cli("runs", "--json", "-n", 50, *filters).assert_ok()
    print(
        f"{label:<28}{match_count:>3} runs {command}, again in process {time.perf_counter() - started_at:.2f} s",
        flush=True,
    )


def main():
    run_count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with ExitStack() as stack:
        if "postgres" in sys.argv:
            os.environ["WHIP_STORE"] = stack.enter_context(PostgresServer(fsync=True)).create_database()
        cli = Cli(stack.enter_context(tempfile.TemporaryDirectory()))
        cli("init", "--language", "whip").assert_ok()
        with whip.Project(cli.directory) as project:
            fill_store(project, run_count)
        measure_search(cli, "no filter")
        measure_search(cli, "first search, common text", "--contains", "teapot")
        measure_search(cli, "first search of every run", "--contains", "P7X")
        measure_search(cli, "rare text", "--contains", "P7X")
        measure_search(cli, "common text", "--contains", "teapot")
        measure_search(cli, "field", "--where", "id=T-7")
        cli("forget", "id=T-7", "--apply").assert_ok()
        measure_search(cli, "rare text after forget", "--contains", "P7X")
        measure_search(cli, "field after forget", "--where", "id=T-7")


if __name__ == "__main__":
    main()
