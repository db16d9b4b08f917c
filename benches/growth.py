"""Measures how time and memory grow when the workload grows tenfold."""

import json
import shutil
import sys
from pathlib import Path
from statistics import median

from benches.common import ROOT, WHIP, create_temp_directory, print_table, run_process
from benches.project.steps import build_ticket

SIZES = (10_000, 100_000)
REPEATS = 3

FACTS = """
workflow Facts
input goal Goal
output result int
class Goal  { n int }
class Next  { n int  of int }
class Order { id int }
class Stock { id int }
class Done  { id int }
rule begin when Goal as g => { done g -> record Next { n 0  of g.n } }
rule make when Next as x where x.n < x.of => {
  record Order { id x.n }
  record Stock { id x.of - x.n - 1 }
  done x -> record Next from x { n x.n + 1 }
}
%s
rule finish when Next as x where x.n == x.of => { complete result count(Done) }
"""
RULES = {
    "a join": "rule ship when Order as o when Stock as s where s.id == o.id => { record Done { id o.id } }",
    "`empty(… where …)` in a guard": "rule ship when Order as o where empty(Done where id == o.id) => "
    "{ record Done { id o.id } }",
}


def measure_facts(size):
    for title, rule in RULES.items():
        with create_temp_directory() as directory:
            Path(directory, "facts.whip").write_text(FACTS % rule)
            command = [WHIP, "run", "facts.whip", "--input", json.dumps({"n": size // 2}), "--json"]
            process_result = run_process(command, directory)
            if json.loads(process_result.out)["result"] != size // 2:
                raise SystemExit(f"the run with {title} did not return {size // 2}: {process_result.out[:300]}")
            yield f"Facts in one run, with {title}", process_result


def measure_runs_and_pins(size):
    with create_temp_directory() as directory:
        shutil.copytree(ROOT / "benches/project", directory, dirs_exist_ok=True)
        Path(directory, "whip.toml").write_text('program = "ticket.whip"')
        Path(directory, "in.jsonl").write_text("".join(json.dumps(build_ticket(n)) + "\n" for n in range(size)))
        for title, *command in (
            ("Runs in a store", "run", "ticket.whip", "--inputs", "in.jsonl", "--concurrency", "64"),
            ("Runs in a store", "runs"),
            ("Runs in a store", "gauges"),
            ("Runs in a store", "flags"),
            ("Runs in a store", "verify"),
            ("Pins in a corpus", "pin", "at", "assessed", "--all", "--as", "case"),
            ("Pins in a corpus", "pins"),
            ("Pins in a corpus", "settle", "names_the_ticket"),
            ("Pins in a corpus", "suppose", "--all"),
            ("Pins in a corpus", "gate", "--baseline", "ticket.whip"),
        ):
            yield f"{title}: `{command[0]}`", run_process([WHIP, *command], directory)


def main(sizes=SIZES):
    samples = {}
    for repeat in range(REPEATS):
        for size in sizes:
            measured = [*measure_facts(size), *(measure_runs_and_pins(size) if repeat == 0 else ())]
            for title, process_result in measured:
                samples.setdefault(title, {}).setdefault(size, []).append(process_result[1:])
    rows = []
    for title, by_size in samples.items():
        (small_s, small_mb), (large_s, large_mb) = (map(median, zip(*by_size[size], strict=True)) for size in sizes)
        rows.append(
            (title, small_s, large_s, f"{large_s / small_s:.1f}x", small_mb, large_mb, f"{large_mb / small_mb:.1f}x")
        )
    small, large = (f"{size:,}" for size in sizes)
    print_table(("Growth", f"{small}, s", f"{large}, s", "Time", f"{small}, MB", f"{large}, MB", "Memory"), rows)


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or SIZES)
