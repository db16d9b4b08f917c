"""A campaign whose workflow and proposer are a real model."""

import pytest

pytestmark = pytest.mark.llama

PROGRAM = """
workflow Mood(review: Review) -> Verdict
class Review  { text string }
class Verdict { mood "glad" | "cross" }
coerce mood_of(text string) -> Verdict "Read this: {{ text }}"
rule read when Review as r => {
  then verdict <- coerce mood_of(r.text)
  complete result { mood verdict.mood }
}
gauge agrees { judge via expr result.mood == expected.mood }
campaign moods { ascend agrees }
"""
# Equivalent texts have opposite labels, so that the proposer always gets a failing example.
ROWS = [
    f"The {thing} came{end},{mood}" for thing in ("soup", "bus", "bill") for end, mood in ((".", "glad"), ("", "cross"))
]


def test_resumed_campaign_repeats_no_server_request(workspace, llama):
    workspace.write("whip.toml", llama.format_toml("openai", 30) + llama.format_toml("openai", 100, "proposer"))
    rows = workspace.write("rows.csv", "\n".join(["text,mood", *ROWS]))
    workspace.cli(
        "pin", "--from", rows, "--program", workspace.write_program(PROGRAM), "--expect-column", "mood", "--as", "r"
    ).assert_ok()
    llama.count_new_requests()

    workspace.cli("improve", "moods", "--rounds", 1, "--max-calls", 2).assert_exit_code(3)
    assert llama.count_new_requests() == 2
    campaign = workspace.cli("improve", "moods", "--resume", "--json").assert_ok().json

    (candidate,) = campaign["candidates"]
    case_count = candidate["open"]["cases"] if candidate["open"] else 0
    assert 2 + llama.count_new_requests() == campaign["calls"] == campaign["pins"]["open"] + 1 + case_count
    assert (campaign["tags"], candidate["source"], candidate["verdict"]) == (["unheld-out"], "proposer", "rejected")
