"""Tests that versions which make the same repeatable request on a pin get the same outcome."""

import pytest

from tests.support.front_ends import TwinProgram

PROGRAM = TwinProgram(
    """
workflow Sample(job: Job) -> Pair
class Job { text string }
class Pair { first int  second int  label string }
tool sample(text string) -> int via python "tools:sample"
rule run when Job as j => {
  then first <- call sample(j.text)
  then second <- call sample(j.text)
  complete result { first first  second second  label "old" }
}
""",
    """
from tools import sample

@dataclass
class Job:
    text: str

@whip.workflow
def Sample(job: Job) -> dict:
    return {"first": sample(job.text), "second": sample(job.text), "label": "old"}
""",
)
TOOLS = """
@whip.tool(repeatable=True)
def sample(text):
    return called("sample", text) + int(open("offset.txt").read())
"""


@pytest.fixture
def sampler(workspace, monkeypatch):
    """A project with one pin, whose tool returns the number of earlier calls. The recording has used 0 and 1."""
    monkeypatch.chdir(workspace.root)
    workspace.write("whip.toml", 'program = "main.whip"')
    workspace.write("offset.txt", "0")
    workspace.write_program(PROGRAM)
    workspace.write_tools(TOOLS)
    workspace.project.pin(workspace.project.run("main.whip", {"job": {"text": "pear"}}).id, name="pear")
    return workspace


def suppose_pair(workspace, **options):
    (case,) = workspace.project.suppose(all=True, **options).cases
    return case.result["first"], case.result["second"]


def count_stored_answers(workspace):
    with workspace.connect_database() as db:
        return db.query("SELECT COUNT(*) FROM answers")[0][0]


@pytest.mark.both_front_ends(quick=True)
def test_equal_requests_are_separate_samples_that_another_version_reuses(sampler):
    assert suppose_pair(sampler) == (2, 3)
    assert suppose_pair(sampler, program=sampler.write_variant('"old"', '"new"')) == (2, 3)
    sampler.write_tools(f"# A comment.\n{TOOLS}")
    assert suppose_pair(sampler) == (2, 3)
    assert len(sampler.calls) == 4


@pytest.mark.both_front_ends(quick=True)
def test_changed_code_or_file_resamples(sampler):
    suppose_pair(sampler)
    sampler.edit_file("tools.py", 'return called("sample", text)', 'return 10 + called("sample", text)')
    assert suppose_pair(sampler) == (14, 15)
    sampler.write("offset.txt", "100")
    assert suppose_pair(sampler, program=sampler.write_variant('"old"', '"new"')) == (116, 117)


@pytest.mark.both_front_ends
def test_again_never_reuses_another_attempt_and_later_versions_join_it(sampler):
    variant = sampler.write_variant('"old"', '"new"')
    assert suppose_pair(sampler, again=True) == (2, 3)
    assert suppose_pair(sampler, program=variant, again=True) == (4, 5)
    assert suppose_pair(sampler, program=sampler.write_variant('"old"', '"newer"')) == (4, 5)


def test_shared_answer_keeps_its_duration_and_timeout(sampler):
    sampler.write_tools("""
        @whip.tool(repeatable=True)
        async def sample(text):
            await asyncio.sleep([0.05, 60, 0][called("slow")])
            return 0
    """)
    sampler.edit_file("main.whip", "second <- call sample(j.text)", "second <- call sample(j.text) timeout 50ms")
    (first,) = sampler.project.suppose(all=True).cases
    (second,) = sampler.project.suppose(all=True, program=sampler.write_variant('"old"', '"new"')).cases

    assert first.status == second.status == "failed"
    assert first.readings["std.latency"].score == pytest.approx(second.readings["std.latency"].score, abs=5)
    assert sampler.pop_call_counts()["slow"] == 2


@pytest.mark.parametrize("command", [("forget", "job.text=pear", "--yes"), ("prune", "--older-than", "0s", "--yes")])
@pytest.mark.both_front_ends
def test_forget_and_prune_erase_shared_answers(sampler, command):
    suppose_pair(sampler)
    assert count_stored_answers(sampler) == 2
    sampler.cli(*command).assert_ok()
    assert count_stored_answers(sampler) == 0
