"""Times `settle` with a CPU-bound judge, with and without `--cluster local`."""

import json
import os
import shutil
from pathlib import Path
from statistics import median

from benches.common import WHIP, create_temp_directory, print_table, run_process

REPEATS = 3
PINS = 120

_FILES = {
    "whip.toml": 'program = "echo.whip"',
    "rows.csv": "n\n" + "".join(f"{n}\n" for n in range(PINS)),
    "echo.whip": """
workflow Echo
input given Given
output result int
class Given { n int }
rule answer when Given as g => { done g  complete result g.n }
gauge slow { judge via python "judges:slow"  expect P(ok) at least 0.95 }
""",
    "judges.py": """
import whip

@whip.judge
def slow(record):
    return sum(n * n % 7 for n in range(8_000_000)) > 0
""",
}
MODES = {"alone": (), "--cluster local": ("--cluster", "local")}


def main():
    seconds, outcomes = {mode: [] for mode in MODES}, {}
    with create_temp_directory() as directory:
        for name, text in _FILES.items():
            Path(directory, name).write_text(text)
        run_process([WHIP, "pin", "--from", "rows.csv", "--as", "case"], directory)
        for _ in range(REPEATS):
            for mode, options in MODES.items():
                shutil.rmtree(Path(directory, ".whip"))
                process_result = run_process([WHIP, "settle", "slow", "--json", *options], directory)
                seconds[mode].append(process_result.seconds)
                outcomes[mode] = json.loads(process_result.out)
    serial_seconds = median(seconds["alone"])
    rows = [
        (
            mode,
            settlement["verdict"],
            str(settlement["n"]),
            median(seconds[mode]),
            f"{serial_seconds / median(seconds[mode]):.2f}x",
        )
        for mode, settlement in outcomes.items()
    ]
    print_table((f"settle on {os.cpu_count()} cores", "Verdict", "N", "Whole process, s", "Speed-up"), rows)


if __name__ == "__main__":
    main()
