"""Counts the paid calls and the detections of real gates, for a change that breaks a fraction of 1,000 pins."""

import logging
import random
import sys
from pathlib import Path

import whip
from benches.common import create_temp_directory, print_table
from whip.stats.pairs import PairedDifferences

PIN_COUNT = 1000
TRIAL_COUNT = 20
OLD_RATE, NEW_RATE = 0.9, 0.6
SIMULATION_COUNT = 2000
CALLS = []
RNG = random.Random(1)

PROGRAM = """
workflow Coin(toss: Toss) -> bool
class Toss {{ n int }}
tool right(n int, rate float, trial int) -> bool via python "coin:right"
rule reached when Toss as t where t.n < {reached_count} => {{
  then was <- call right(t.n, {rate}, {trial})
  complete result was
}}
rule other when Toss as t where t.n >= {reached_count} => {{
  then was <- call right(t.n, {old_rate}, 0)
  complete result was
}}
gauge right {{ judge via expr result }}
"""

TOOL = """
import logging, random
import whip

@whip.tool(repeatable=True)
async def right(n: int, rate: float, trial: int) -> bool:
    logging.getLogger("coin").warning("call")
    return random.Random(f"{n} {rate} {trial}").random() < rate
"""


def write_program(project, name, reached_count, rate, trial):
    text = PROGRAM.format(reached_count=reached_count, rate=rate, trial=trial, old_rate=OLD_RATE)
    (project.root / name).write_text(text)


def measure_gates(project, reached_count, trial_count):
    """Return the mean call count and the rates of proven and of blocked gates. Each trial has requests of its own."""
    CALLS.clear()
    results = []
    for trial in range(reached_count * trial_count, (reached_count + 1) * trial_count):
        write_program(project, "old.whip", reached_count, OLD_RATE, trial)
        write_program(project, "new.whip", reached_count, NEW_RATE, trial)
        gate = project.gate("new.whip", baseline="old.whip")
        results.append((gate.gauges["right"].pairs.worse, not gate.passed))
    return len(CALLS) / trial_count, *(sum(column) / trial_count for column in zip(*results, strict=True))


def simulate_independent_sides(reached_count):
    """Return the rate at which the gate's test proves the loss if both versions resample every pin independently."""
    rates = [NEW_RATE if index < reached_count else OLD_RATE for index in range(PIN_COUNT)]
    samples = (
        PairedDifferences((RNG.random() < rate) - (RNG.random() < OLD_RATE) for rate in rates)
        for _ in range(SIMULATION_COUNT)
    )
    return sum(pairs.build_inferiority_test().is_significant() for pairs in samples) / SIMULATION_COUNT


def main(trial_count=TRIAL_COUNT):
    logging.getLogger("coin").addFilter(lambda record: CALLS.append(record.msg))  # Count each call and print none.
    with create_temp_directory() as directory:
        (Path(directory) / "coin.py").write_text(TOOL)
        with whip.Project(directory) as project:
            write_program(project, "old.whip", 0, OLD_RATE, 0)
            for run in project.run_many("old.whip", [{"toss": {"n": index}} for index in range(PIN_COUNT)]):
                project.pin(run.id, name=run.id)
            rows = []
            for reached_count in (10, 100, 1000):
                call_count, *rates = measure_gates(project, reached_count, trial_count)
                proven, blocked, independent = (
                    f"{rate:.0%}" for rate in (*rates, simulate_independent_sides(reached_count))
                )
                rows.append(
                    (f"{reached_count / PIN_COUNT:.0%}", call_count, proven, blocked, 2 * PIN_COUNT, independent)
                )
    print_table(
        ("Pins reached", "Paid calls", "Proven worse", "Blocked", "In full: calls", "In full: proven worse"), rows
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
