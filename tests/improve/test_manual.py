"""Runs the examples of docs/improve.md unmodified."""

import re
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support.model_server import ModelServer

PAGE = (Path(__file__).parents[2] / "docs/improve.md").read_text()


def get_code_block(language):
    return re.search(f"(?s)```{language}\n(.*?)```", PAGE)[1]


def answer_request(request):
    if "<prompt>" in request.prompt:
        return "Choose the team: invoices go to billing. Write a reply.\n{{ text }}"
    return {"team": "billing" if "invoices go" in request.prompt else "tech", "reply": "Thanks."}


@pytest.mark.slow
def test_manual_campaign_finds_and_adopts_better_prompt(workspace):
    with ModelServer(answer_request) as server, chdir(workspace.root):
        workspace.write(
            "whip.toml",
            'program = "main.whip"\n' + server.format_toml(price=0) + server.format_toml("proposer", price=0),
        )
        workspace.write_program(get_code_block("whip"))
        rows = workspace.write("rows.csv", "\n".join(["text,team", *(f"invoice {n},billing" for n in range(45))]))
        workspace.project.pin_from(rows, name="t", expect_columns=["team"])
        exec(get_code_block("python"), {})
    assert "invoices go to billing" in (workspace.root / "main.whip").read_text()
