"""Measures runs whose requests repeat a growing history: `python -m benches.run_size [SHAPE…]`.

Each command is a process of its own, for which the CPU time and the peak memory are reported.
"""

import base64
import json
import random
import shutil
import sqlite3
import sys
from collections import deque
from contextlib import closing
from pathlib import Path

from benches.common import ROOT, WHIP, create_temp_directory, format_number, print_table, run_process
from tests.support.model_server import Completion, ModelServer

COMMANDS = {
    "pin": ("pin", "last", "--as", "case"),
    "verify": ("verify",),
    "log": ("log", "last"),
    "suppose": ("suppose", "case"),
    "report": ("report",),
    "forget": ("forget", "count=123456789"),
}
# By name: the program, its workflow, and the values of its input `count`.
SHAPES = {
    "agent, rules": ("history.whip", "Research", (50, 500)),
    "agent, openai SDK": ("history.py", "research", (50, 500)),
    "history to a tool, Python": ("history.py", "pass_history", (50, 500)),
    "transcript, rules": ("history.whip", "Transcribe", (300, 3000)),
    "transcript, Python": ("history.py", "transcribe", (300, 3000)),
    "image, rules": ("history.whip", "Describe", (275_000,)),
    "image, Python": ("history.py", "describe", (275_000,)),
}


def answer_request(request):
    """Call the tool as many times as the prompt says."""
    call_count = len(request.tool_results)
    return Completion(calls=[("fetch_page", {"number": call_count})]) if call_count < int(request.prompt) else "Done."


def measure_store(directory):
    with closing(sqlite3.connect(directory / ".whip/store.db")) as db:
        return db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


def measure_shape(server, name, count):
    program, workflow, _ = SHAPES[name]
    inputs = {"count": count}
    if name.startswith("image"):
        inputs["image"] = base64.b64encode(random.Random(0).randbytes(count * 3 // 4)).decode()
    with create_temp_directory() as temporary:
        directory = Path(temporary)
        for file in ("history.whip", "history.py", "history_tools.py"):
            shutil.copy(ROOT / "benches/run_size_project" / file, directory)
        (directory / "whip.toml").write_text(f'program = "{program}"\n{server.format_toml()}')
        (directory / "base_url.txt").write_text(server.base_url())
        (directory / "input.json").write_text(json.dumps(inputs))
        results = [run_process([WHIP, "run", "--root", workflow, "--input", "@input.json"], directory)]
        store_bytes = measure_store(directory)
        results += [run_process([WHIP, *command], directory) for command in COMMANDS.values()]
        pin_bytes = (directory / "pins/case.json").stat().st_size
    costs = [f"{format_number(result.cpu_seconds)} s, {result.megabytes:.0f} MB" for result in results]
    return [name, f"{count:,}", f"{store_bytes / 1e6:.2f}", f"{pin_bytes / 1e6:.2f}", *costs]


def main():
    names = [name for name in SHAPES if not sys.argv[1:] or any(word in name for word in sys.argv[1:])]
    with ModelServer(answer_request) as server:
        server.requests = deque(maxlen=1)  # The system counts this process's memory in each child's peak.
        print_table(
            ["Shape", "Size", "Store, MB", "Pin, MB", *(f"`{name}`" for name in ("run", *COMMANDS))],
            (measure_shape(server, name, count) for name in names for count in SHAPES[name][2]),
        )


if __name__ == "__main__":
    main()
