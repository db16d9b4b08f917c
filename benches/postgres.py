"""Compares whip with DBOS on one PostgreSQL server with default durability: fsync and synchronous_commit."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import median, quantiles

import whip
from benches.common import ROOT, WHIP, create_temp_directory, get_peers_python, print_table, run_process
from benches.project.steps import build_ticket
from tests.support.postgres import PostgresServer

REPEATS = 5
RUNS = {"many": 5000, "serial": 600, "queued": 3000, "dbos": 500}
DBOS_THREADS = (1, 4, 16)  # The best result is reported.
PICKUPS = 100

_WAITER = """
workflow Waiter
input id int
output result int
signal bench.go { }
tool arrive() via python "arrivals:arrive"
rule wait_for_it when started => {
  then first <- call arrive()
  then go <- wait bench.go
  then second <- call arrive()
  complete result 1
}
"""
_ARRIVALS = """
import os, time, whip

@whip.tool
def arrive() -> None:
    with open("arrivals", "w") as pipe:
        print(time.time(), file=pipe)
"""


def run_driver(server, runtime, measure, count, threads=1):
    url = server.create_database()
    python = sys.executable if runtime == "whip" else get_peers_python()
    variables = f"WHIP_STORE={url}", f"BENCH_DATABASE={url}", f"BENCH_THREADS={threads}"
    with create_temp_directory() as directory:
        command = ["env", *variables, python, "-m", "benches.sides", runtime, measure, directory, count]
        return float(run_process(command, directory).out.split()[-2]), url


def read_server_usage(server):
    """Return the CPU seconds of the server's closed connections, and the bytes of write-ahead log written."""
    ((log,),) = server.execute_as_admin("SELECT pg_current_wal_lsn() - '0/0'")
    time.sleep(0.2)  # Until the last connection's process has been reaped.
    postmaster = (server.directory / "data/postmaster.pid").read_text().split()[0]
    counters = Path(f"/proc/{postmaster}/stat")
    ticks = sum(map(int, counters.read_text().split()[15:17])) if counters.exists() else float("nan")
    return ticks / os.sysconf("SC_CLK_TCK"), int(log)


def read_client_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_batch(server, count):
    """Return runs/s for `count` runs, and the totals [server CPU, WAL bytes, client CPU, database bytes]."""
    before = (*read_server_usage(server), read_client_cpu())
    rate, url = run_driver(server, "whip", "many", count)
    after = (*read_server_usage(server), read_client_cpu())
    ((size,),) = server.execute_as_admin("SELECT pg_database_size(current_database())", url)
    return rate, [*(end - start for start, end in zip(before, after, strict=True)), size]


def measure_queue(server, count):
    """Return the runs/s of one `whip worker` process, including start-up, on `count` queued runs."""
    with create_temp_directory() as directory:
        shutil.copytree(ROOT / "benches/project", directory, dirs_exist_ok=True)
        Path(directory, "whip.toml").write_text(f'store = "{server.create_database()}"')
        with whip.Project(directory) as project:
            for number in range(count):
                project.start("ticket.whip", build_ticket(number))
        process_result = run_process([WHIP, "worker", "--until-idle", "--json"], directory)
    if [json.loads(line)["status"] for line in process_result.out.splitlines()] != ["completed"] * count:
        raise SystemExit(f"the worker did not complete exactly {count} runs")
    return count / process_result.seconds


def measure_round(server, samples):
    count = RUNS["many"]
    (_, fixed), (rate, whole) = measure_batch(server, 1), measure_batch(server, count)
    samples["many"].append(rate)
    for name, fixed_cost, total_cost in zip(("server", "wal", "client", "bytes"), fixed, whole, strict=True):
        samples[name].append((total_cost - fixed_cost) / (count - 1))
    samples["serial"].append(run_driver(server, "whip", "serial", RUNS["serial"])[0])
    samples["queued"].append(measure_queue(server, RUNS["queued"]))
    for threads in DBOS_THREADS:
        samples[threads].append(run_driver(server, "dbos_postgres", "many", RUNS["dbos"], threads)[0])


def measure_pickups(server):
    """Return the latencies, in ms, from starting or signalling a run until an idle worker calls its next tool."""
    waits, rng = {"run": [], "signal": []}, Random(1)
    with create_temp_directory() as directory:
        files = {"waiter.whip": _WAITER, "arrivals.py": _ARRIVALS, "whip.toml": f'store = "{server.create_database()}"'}
        for name, text in files.items():
            Path(directory, name).write_text(text)
        os.mkfifo(Path(directory, "arrivals"))
        worker = subprocess.Popen([WHIP, "worker"], cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            with (
                whip.Project(directory) as project,
                os.fdopen(os.open(Path(directory, "arrivals"), os.O_RDWR)) as arrivals,
            ):

                def time_pickup(kind, call, *args):
                    time.sleep(rng.uniform(0.03, 0.06))
                    start_time = time.time()
                    result = call(*args)
                    waits[kind].append((float(arrivals.readline()) - start_time) * 1000)
                    return result

                for number in range(PICKUPS + 1):
                    run = time_pickup("run", project.start, "waiter.whip", {"id": number})
                    time_pickup("signal", project.signal, run.id, "bench.go")
        finally:
            worker.terminate()
            worker.wait()
    return {kind: latencies[1:] for kind, latencies in waits.items()}  # The first includes the worker's start.


def main():
    samples = defaultdict(list)
    with create_temp_directory() as probe, PostgresServer(fsync=True) as server:
        if Path(probe).stat().st_dev != server.directory.stat().st_dev:
            print(f"note: the server's files are in {server.directory.parent}; set TMPDIR if that is not a real disk")
        for _ in range(REPEATS):  # Interleaved, so that load variation affects both runtimes equally.
            measure_round(server, samples)
        waits = measure_pickups(server)
        ((version,),) = server.execute_as_admin("SHOW server_version")
    medians = {key: median(values) for key, values in samples.items()}
    best = max(DBOS_THREADS, key=medians.get)
    rows = [
        ("many at once", medians["many"], medians[best]),
        ("many at once, whip's through its queue", medians["queued"], medians[best]),
        ("one at a time", medians["serial"], medians[1]),
    ]
    print_table(("Runs/s", "whip", "DBOS", "Ratio"), [(*row, f"{row[1] / row[2]:.1f}x") for row in rows])
    spreads = [(f"new {kind}", median(ms), quantiles(ms, n=20)[-1], max(ms)) for kind, ms in waits.items()]
    print_table(("An idle worker picks up a, ms", "median", "95%", "worst"), spreads)
    costs = [medians["client"] * 1000, medians["server"] * 1000, medians["wal"], medians["bytes"]]
    print_table(("Per run: worker CPU, ms", "server CPU, ms", "write-ahead log, bytes", "on disk, bytes"), [costs])
    dbos = run_process(
        [get_peers_python(), "-c", "from importlib.metadata import version; print(version('dbos'))"], "."
    ).out
    print(f"\nPostgreSQL {version.split()[0]}; DBOS {dbos.strip()}, best with {best} threads; {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
