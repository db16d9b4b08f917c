"""Pins, settles and supposes the 3,080 test queries of Banking77, and checks each count against a direct computation.

    python -m benches.banking77 DIRECTORY

DIRECTORY has train.csv and test.csv of github.com/PolyAI-LDN/task-specific-datasets (CC BY 4.0; Casanueva, Temčinas,
Gerz, Henderson and Vulić, "Efficient Intent Detection with Dual Sentence Encoders", 2020).
"""

import atexit
import csv
import json
import runpy
import shutil
import sys
from collections import Counter
from pathlib import Path

from benches.common import WHIP, create_temp_directory, print_table, run_process

HERE = Path(__file__).parent
GAUGE = "category_correct"
SECOND_STAGES = {"triage.whip": "by_rank", "better.whip": "by_phrases", "worse.whip": "by_name"}
VERDICTS = {"better.whip": "certified", "worse.whip": "refuted"}


class BenchmarkProject:
    def __init__(self, data, directory):
        self.directory = directory
        self.rows = []
        shutil.copy(data / "train.csv", directory)
        shutil.copy(HERE / "intents.py", directory)
        (directory / "whip.toml").write_text('program = "triage.whip"\n')
        for name, stage in SECOND_STAGES.items():
            (directory / name).write_text((HERE / "triage.whip").read_text().replace("by_rank", stage))

    def run_whip(self, *arguments):
        """Run `whip` with `arguments`. Return its JSON output rows and the call count of each tool."""
        process_result = run_process([WHIP, *arguments, "--json"], self.directory, codes=(0, 1))
        used = Counter(json.loads((self.directory / "used.json").read_text()))
        in_tools = used.pop("seconds")
        self.rows.append(
            [process_result.seconds, in_tools, process_result.seconds - in_tools, process_result.megabytes]
        )
        return [json.loads(line) for line in process_result.out.splitlines()], used

    def label_row(self, command, result):
        self.rows[-1][:0] = command, result


def compute_expected(directory, queries):
    """Return whether each program classifies each of `queries` correctly, computed without whip."""
    tools = runpy.run_path(str(directory / "intents.py"))
    atexit.unregister(tools["save_usage"])
    lists = {text: tools["shortlist"](text) for text in queries}
    return {
        program: {text: tools[stage](text, lists[text]) == category for text, category in queries.items()}
        for program, stage in SECOND_STAGES.items()
    }


def check_equal(name, actual, expected):
    if actual != expected:
        raise SystemExit(f"{name}: whip reports {actual}, expected {expected}")


def pin_queries(bench, file, queries):
    """Pin the rows of `file`, and return the query text by pin name."""
    pins, calls = bench.run_whip("pin", "at", "assessed", "--from", file, "--expect-column", "category", "--as", "q")
    check_equal("calls", calls, {"shortlist": len(queries), "by_rank": len(queries)})
    bench.label_row("pin --from test.csv", f"{len(pins):,} pins")
    saved = [json.loads(path.read_text()) for path in (bench.directory / "pins").glob("*.json")]
    starts = {record["scenario"]: record["recorded"]["log"]["commits"][0]["events"][0] for record in saved}
    texts = {name: start["input"]["query"]["text"] for name, start in starts.items()}
    check_equal("labels", {texts[record["scenario"]]: record["expected"]["category"] for record in saved}, queries)
    return texts


def check_settle(bench, program, correct, texts):
    (result,), calls = bench.run_whip("settle", GAUGE, "--program", program)
    sampled = [correct[texts[record["scenario"]]] for record in result["draws"]]
    check_equal("verdict", result["verdict"], VERDICTS[program])
    check_equal("readings", (result["passed"], result["n"]), (sum(sampled), len(sampled)))
    check_equal("tools called", set(calls), {SECOND_STAGES[program]})
    bench.label_row(
        f"settle, {program}", f"{result['verdict']}: {sum(sampled)} of {len(sampled)}, in {calls.total()} calls"
    )


def check_suppose(bench, program, correct, recorded):
    (result,), calls = bench.run_whip("suppose", "--all", "--program", program)
    moves, pairs = Counter(correct[text] - recorded[text] for text in correct), result["gauges"][GAUGE]
    check_equal("pairs", (pairs["wins"], pairs["losses"], pairs["ties"]), (moves[1], moves[-1], moves[0]))
    check_equal("tools called", set(calls), {SECOND_STAGES[program]})
    bench.label_row(f"suppose --all, {program}", f"{moves[1]} wins, {moves[-1]} losses")


def main(data):
    data = Path(data).resolve()
    with (data / "test.csv").open(encoding="utf-8", newline="") as file:
        queries = {row["text"]: row["category"] for row in csv.DictReader(file)}
    with create_temp_directory() as directory:
        bench = BenchmarkProject(data, Path(directory))
        texts = pin_queries(bench, data / "test.csv", queries)
        correct = compute_expected(bench.directory, queries)
        for program in VERDICTS:
            check_settle(bench, program, correct[program], texts)
        for program in VERDICTS:
            check_suppose(bench, program, correct[program], correct["triage.whip"])
    print_table(
        ["Program", "Right"], [(name, f"{sum(record.values()) / len(record):.1%}") for name, record in correct.items()]
    )
    print_table(["Command", "Result", "Seconds", "In the tools", "In whip", "MB"], bench.rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
