"""Compares both front ends with other runtimes on SQLite: WAL, synchronous=FULL, each step durable before the next."""

import json
import sqlite3
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from benches.common import WHIP, create_temp_directory, get_peers_python, print_table, run_process
from benches.project.steps import build_ticket

REPEATS = 3
OWN = {"whip": "`.whip`", "whip_python": "Python"}
PEERS = {"burr": "Burr", "dura": "dura", "dbos": "DBOS", "langgraph": "LangGraph"}
RUNTIMES = OWN | PEERS
UNSUPPORTED = {("dura", "forks"), ("dura", "long"), ("langgraph", "long")}
# Enough for each to run for about a second or more.
COUNTS = {"whip": 1500, "whip_python": 1000, "burr": 1000, "dura": 700, "dbos": 150, "langgraph": 150}
PREFIX_STEPS = 1000
SYNCS_PER_RUN = 5

ROWS = (
    ("Runs/s, many at once", "many", max),
    ("Runs/s, one at a time", "serial", max),
    ("Cases/s from the cut", "forks", max),
    ("One case over a 1,000-step prefix, ms", "long", min),
    ("Whole process, one run, ms", "process", min),
    ("Whole process, one run, MB", "memory", min),
    ("Bytes stored per run", "bytes", min),
)


def run_driver(runtime, measure, directory, count):
    python = sys.executable if runtime in OWN else get_peers_python()
    return run_process([python, "-m", "benches.sides", runtime, measure, directory, count], directory)


def measure_round(samples):
    for measure in ("many", "serial", "forks", "long"):
        for runtime in [runtime for runtime in RUNTIMES if (runtime, measure) not in UNSUPPORTED]:
            count = PREFIX_STEPS if measure == "long" else COUNTS[runtime]
            with create_temp_directory() as directory:
                value, stored = run_driver(runtime, measure, directory, count).out.split()[-2:]
            samples[measure, runtime].append(float(value))
            if measure == "many":
                with create_temp_directory() as directory:
                    empty = run_driver(runtime, measure, directory, 1).out.split()[-1]
                samples["bytes", runtime].append((int(stored) - int(empty)) / (count - 1))
    for runtime in RUNTIMES:
        with create_temp_directory() as directory:
            run_driver(runtime, "process", directory, 0)  # Creates the store and warms the page cache.
            for _ in range(3):
                process_result = run_driver(runtime, "process", directory, 0)
                samples["process", runtime].append(process_result.seconds * 1000)
                samples["memory", runtime].append(process_result.megabytes)
                if runtime == "whip":
                    command = [WHIP, "run", "ticket.whip", "--input", json.dumps(build_ticket(1))]
                    samples["cli", runtime].append(run_process(command, directory).seconds * 1000)
    samples["sync", "sqlite"].append(time_sqlite_commit())


def time_sqlite_commit(commits=2000):
    with (
        create_temp_directory() as directory,
        closing(sqlite3.connect(Path(directory, "bare.db"), isolation_level=None)) as db,
    ):
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (data)")
        start_time = time.perf_counter()
        for _ in range(commits):
            db.execute("INSERT INTO t VALUES (zeroblob(100))")
        return (time.perf_counter() - start_time) / commits * 1000


def main():
    samples = defaultdict(list)
    for _ in range(REPEATS):  # Interleaved, so that load variation affects every runtime equally.
        measure_round(samples)
    medians = {key: median(values) for key, values in samples.items()}
    for peer in PEERS:  # Each peer gets the better of its threaded and serial rates.
        medians["many", peer] = max(medians["many", peer], medians["serial", peer])
    rows = []
    for title, measure, best in ROWS:
        values = {runtime: medians.get((measure, runtime)) for runtime in RUNTIMES}
        best_peer = best(filter(None, map(values.get, PEERS)))
        ratios = (values[name] / best_peer if best is max else best_peer / values[name] for name in OWN)
        rows.append((title, *values.values(), ", ".join(f"{ratio:.2f}x" for ratio in ratios)))
    print_table(("Measure", *RUNTIMES.values(), "Against the best"), rows)
    sync = medians["sync", "sqlite"]
    print(f"\n`whip run`, whole process: {medians['cli', 'whip']:.0f} ms.")
    print(f"One bare commit: {sync:.3f} ms, so the syncs alone allow {1000 / sync / SYNCS_PER_RUN:,.0f} runs/s.")
    names = "apache-burr", "dura", "dbos", "langgraph"
    script = f"from importlib.metadata import version; print(*(n + ' ' + version(n) for n in {names}), sep=', ')"
    print(f"{run_process([get_peers_python(), '-c', script], '.').out.strip()}; SQLite {sqlite3.sqlite_version}.")


if __name__ == "__main__":
    main()
