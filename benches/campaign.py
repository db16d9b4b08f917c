"""Two campaigns against a small local model on Banking77, each paused by a cap and resumed until it ends.

In the first, that model is the proposer too. The second tries a prompt from a file.

    .ci/llama python -m benches.campaign DATA/test.csv

DATA contains Banking77 (Casanueva et al., 2020; CC BY 4.0). Requests are counted from the server's log.
"""

import csv
import sys
import tempfile
from pathlib import Path

from tests.support.cli import Cli
from tests.support.llama import LlamaServer, run_llama_server
from tests.support.project_fixture import TempWorkspace

INTENTS = ("card_arrival", "exchange_rate", "pin_blocked")
PER_INTENT = 24
ROUNDS = 3
CAP = 30
PAUSED = 3
DESCRIBED = "Is this bank customer asking about a card in the post, an exchange rate, or a blocked PIN?"

PROGRAM = f'''\
workflow Route(query: Query) -> Routed

class Query  {{ text string }}
class Routed {{ category {" | ".join(f'"{intent}"' for intent in INTENTS)} }}

coerce classify(text string) -> Routed """
  Classify this message.
  {{{{ text }}}}
  """

rule route when Query as q => {{
  then routed <- coerce classify(q.text)
  complete result {{ category routed.category }}
}}

gauge correct {{ judge via expr result.category == expected.category }}

campaign accuracy {{ ascend correct }}
'''


def main(data: Path) -> None:
    with data.open(newline="", encoding="utf-8") as stream:
        all_rows = list(csv.DictReader(stream))
    rows = [
        row
        for intent in INTENTS
        for row in [record for record in all_rows if record["category"] == intent][:PER_INTENT]
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        run_llama_server(Path(directory, "log")) as llama,
        TempWorkspace(Path(directory, "p")) as workspace,
    ):
        workspace.write(
            "whip.toml", llama.format_toml("openai", 40) + llama.format_toml("openai", 150, "proposer", temperature=0.7)
        )
        with (workspace.root / "rows.csv").open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([("text", "category"), *((row["text"], row["category"]) for row in rows)])
        whip, program = workspace.cli, workspace.write_program(PROGRAM)
        # The pins have no mark and a campaign regenerates its baseline, so the recordings need no real model.
        workspace.project.pin_from("rows.csv", name="q", program=program, model="fixture", expect_columns=["category"])

        workspace.write("ideas/described.whip", PROGRAM.replace("Classify this message.", DESCRIBED))
        request_count = sum(
            run_campaign(whip, llama, *options) for options in (("--rounds", ROUNDS), ("--candidates", "ideas"))
        )
        cases = sum(row["regen"] for row in whip("gauges", "correct", "--json").rows)
        print(f"{request_count} requests, for {cases} regenerations of one call and {ROUNDS} rewrites")


def run_campaign(whip: Cli, llama: LlamaServer, *options: object) -> int:
    """Run one campaign to completion, resuming it at each cap, and return the server's request count."""
    request_count = 0
    while True:
        step = whip("improve", "accuracy", *options, "--max-calls", CAP, "--json")
        campaign = (step if step.code == PAUSED else step.assert_ok()).json
        request_count, options = request_count + llama.count_new_requests(), ("--resume",)
        print(f"{campaign['status']}: whip counts {campaign['calls']} calls, the server {request_count}", flush=True)
        if step.code != PAUSED:
            print(whip("campaigns", "last").out, flush=True)
            return request_count


if __name__ == "__main__":
    main(Path(sys.argv[1]))
