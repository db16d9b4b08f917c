"""Times each command through the CLI and the Python API, varying one property of the workload at a time."""

import json
import shutil
import sys
import time
from pathlib import Path

import whip
from benches.common import ROOT, WHIP, create_temp_directory, print_table, run_process
from benches.project.steps import build_ticket

CASES = 500
EXPR_JUDGE = "expr input.ticket.id in result"
JUDGES = """
import json, sys

def names_the_ticket(record):
    return record["input"]["ticket"]["id"] in record["result"]

if __name__ == "__main__":
    print(json.dumps(names_the_ticket(json.load(sys.stdin))))
else:
    import whip
    names_the_ticket = whip.judge(names_the_ticket)
"""

# Column title: (edits to the base project, multiplier of the ticket body's length).
VARIANTS = {
    "Plain": ([], 1),
    "Async tools": ([("tools.py", "\ndef ", "\nasync def ")], 1),
    "100 KB bodies": ([], 333),
    "Python judge": ([("ticket.whip", EXPR_JUDGE, 'python "judges:names_the_ticket"')], 1),
    "`exec` judge": ([("ticket.whip", EXPR_JUDGE, f'exec "{sys.executable} -S judges.py"')], 1),
}

GAUGE = "names_the_ticket"
STEPS = (
    ("check ticket.whip", lambda project: project.check("ticket.whip")),
    ("run ticket.whip --inputs in.jsonl", lambda project: project.run_many("ticket.whip", "in.jsonl")),
    ("runs", lambda project: project.runs()),
    ("status last", lambda project: project.status("last")),
    ("log last", lambda project: project.log("last")),
    ("pin at assessed --all --as case", lambda project: project.pin_runs(name="case", at="assessed")),
    ("label labels.csv --key id", lambda project: project.label("labels.csv", key="id")),
    (f"settle {GAUGE}", lambda project: project.settle(GAUGE)),
    ("suppose --all", lambda project: project.suppose(all=True)),
    ("gate", lambda project: project.gate()),
    ("report", lambda project: project.report()),
    ("gauges", lambda project: project.gauges()),
    ("verify", lambda project: project.verify()),
)


def write_project(directory, edits, length):
    shutil.copytree(ROOT / "benches/project", directory, dirs_exist_ok=True)
    for name, old, new in edits:
        (directory / name).write_text((directory / name).read_text().replace(old, new))
    (directory / "judges.py").write_text(JUDGES)
    (directory / "whip.toml").write_text('program = "ticket.whip"\n[exec]\nallow = ["* judges.py"]')
    tickets = [ticket | {"body": ticket["body"] * length} for ticket in map(build_ticket, range(CASES))]
    (directory / "in.jsonl").write_text("".join(json.dumps(ticket) + "\n" for ticket in tickets))
    (directory / "labels.csv").write_text("id,team\n" + "".join(f"{ticket['id']},billing\n" for ticket in tickets))


def time_cli(directory):
    return [run_process([WHIP, *line.split()], directory).seconds for line, _ in STEPS]


def time_api(directory):
    with whip.Project(directory) as project:
        times = []
        for _, call in STEPS:
            start_time = time.perf_counter()
            call(project)
            times.append(time.perf_counter() - start_time)
        return times


def main():
    columns = []
    for edits, length in VARIANTS.values():
        timings = []
        for time_steps in (time_cli, time_api):
            with create_temp_directory() as directory:
                write_project(Path(directory), edits, length)
                timings.append(time_steps(directory))
        columns.append([f"{cli * 1000:,.0f} / {api * 1000:,.0f}" for cli, api in zip(*timings, strict=True)])
    rows = [(f"`{line.split()[0]}`", *cells) for (line, _), *cells in zip(STEPS, *columns, strict=True)]
    print_table((f"{CASES} cases, ms: CLI / API", *VARIANTS), rows)


if __name__ == "__main__":
    main()
