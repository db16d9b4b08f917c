"""Compares the sample sizes of real `settle` calls, on a tool with a fixed pass rate, with the theoretical ones."""

import random
import sys
from pathlib import Path
from statistics import mean, stdev

import whip
from benches.common import create_temp_directory, print_table

PINS = 1000
TRIALS = 100
CALLS = []
RNG = random.Random(1)

# Bar, true rate, and the exact mean sample size of: whip's test, a sequential test that knows the true rate, and a
# fixed-size test that knows it (90% power). Each size is for the correct verdict.
EXACT = [
    (0.9, 1.0, 36.0, 29.0, 29),
    (0.9, 0.99, 48.2, 42.7, 46),
    (0.9, 0.97, 93.6, 83.1, 103),
    (0.9, 0.95, 216.9, 181.0, 239),
    (0.9, 0.8, 107.5, 73.6, 109),
    (0.9, 0.7, 28.6, 22.3, 33),
    (0.9, 0.5, 8.2, 7.0, 12),
    (0.8, 0.95, 36.5, 32.8, 44),
    (0.8, 0.9, 99.4, 83.3, 112),
    (0.5, 0.9, 10.1, 9.2, 11),
    (0.5, 0.7, 47.7, 38.3, 53),
]

PROGRAM = """
workflow Coin(toss: Toss) -> bool
class Toss {{ n int }}
tool right(n int, rate float) -> bool via python "coin:right"
rule toss when Toss as t => {{
  then was <- call right(t.n, {rate})
  complete result was
}}
gauge right {{ judge via expr result  expect P(ok) at least {bar} }}
"""

TOOL = """
import whip
from benches.settle_cost import sample_outcome

@whip.tool(repeatable=True)
async def right(n: int, rate: float) -> bool:
    return sample_outcome(rate)
"""


def sample_outcome(rate):
    CALLS.append(rate)
    return RNG.random() < rate


def measure_sample_size(project, bar, rate, trials):
    """Return the mean sample size of `trials` settle calls, its standard error, and the mean count of cases run."""
    (project.root / "coin.whip").write_text(PROGRAM.format(bar=bar, rate=rate))
    CALLS.clear()
    sample_sizes = [project.settle("right", again=True).n for _ in range(trials)]
    return mean(sample_sizes), stdev(sample_sizes) / trials**0.5, len(CALLS) / trials


def main(trials=TRIALS):
    with create_temp_directory() as directory, whip.Project(write_project(Path(directory))) as project:
        project.run_many("coin.whip", [{"n": n} for n in range(PINS)])
        project.pin_runs(name="toss")

        def generate_rows():
            for bar, rate, exact, known_rate, fixed in EXACT:
                mean_size, error, case_count = measure_sample_size(project, bar, rate, trials)
                yield (
                    f"{bar}",
                    f"{rate}",
                    f"{mean_size:.1f} ± {error:.1f}",
                    f"{exact}",
                    f"{known_rate}",
                    f"{fixed}",
                    case_count,
                    f"{case_count / PINS:.1%}",
                )

        header = ["Bar", "True rate", "Mean samples", "Exact", "Known rate", "Fixed sample", "Cases run"]
        print_table([*header, f"Of {PINS:,} pins"], generate_rows())


def write_project(directory):
    (directory / "whip.toml").write_text('program = "coin.whip"')
    (directory / "coin.py").write_text(TOOL)
    (directory / "coin.whip").write_text(PROGRAM.format(bar=0.9, rate=1.0))
    return directory


if __name__ == "__main__":
    from benches import settle_cost  # The tool imports this module, not `__main__`, so its `CALLS` has the count.

    settle_cost.main(*map(int, sys.argv[1:]))
