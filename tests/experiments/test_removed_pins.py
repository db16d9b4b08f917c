"""Removing failing pins cannot certify a later version."""

import pytest

from tests.experiments.sample_project import CORRECTNESS_GAUGE, SampleProject

FAILING = [f"t{n}" for n in range(6, 16)]


@pytest.fixture
def sample(workspace):
    sample = SampleProject(workspace, CORRECTNESS_GAUGE.replace("0.9", "0.5"))
    sample.pin(range(16), wrong=range(6, 16))
    return sample


def add_comment(sample):
    """Make a new version. A Python program's version ignores comments, so it gets an unused constant."""
    sample.edit_file(
        "tools.py", "import whip", "import whip" + ("; UNUSED = 0" if sample.is_python else "  # A comment.")
    )


@pytest.mark.parametrize("removal", ["unpin", "delete the files", "unlabel", "unpin and delete the store"])
@pytest.mark.both_front_ends
def test_removed_failures_count_against_later_version(sample, removal):
    sample.suppose()
    if removal.startswith("unpin"):
        sample.project.unpin(FAILING)
    for name in FAILING:
        if removal == "unlabel":
            sample.relabel_pin(name, None)
        elif removal == "delete the files":
            (sample.root / "pins" / f"{name}.json").unlink()
    if "store" in removal:
        sample.delete_store()
    add_comment(sample)
    settlement = sample.settle()
    assert (settlement.verdict, settlement.n, settlement.holes) == ("undetermined", 6, 10)
    assert settlement.removed_failures == 10


@pytest.mark.both_front_ends
def test_forget_erases_removal_file(sample):
    sample.suppose()
    sample.project.unpin(["t6", "t7"])
    sample.cli("forget", "ticket.n=6", "--apply").assert_ok()
    assert len(list((sample.root / "pins" / "removed").iterdir())) == 1


def test_failures_in_suppose_that_skipped_an_edit_count(sample):
    sample.edit_file("main.whip", "call look(t.n)", "call look(t.n + 0)")
    assert all(case.unexercised for case in sample.suppose().cases)
    sample.project.unpin(FAILING)
    assert "without a reason, which count against the bar: 10" in sample.cli("settle", "right").assert_exit_code(3).out


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.both_front_ends
def test_reason_excuses_failures_and_verdict_prints_their_count(sample, is_deleted):
    sample.suppose()
    if is_deleted:
        sample.project.unpin(FAILING)
    sample.cli("unpin", *FAILING, "--reason", "out of scope").assert_exit_code(0)
    add_comment(sample)
    assert "which do not count: 10 (out of scope)" in sample.cli("settle", "right").assert_exit_code(0).out


@pytest.mark.both_front_ends
def test_removed_passing_pin_does_not_count_against_later_version(sample):
    sample.suppose()
    sample.project.unpin("t0")
    add_comment(sample)
    settlement = sample.settle()
    assert (settlement.inputs, settlement.removed_failures) == (15, 0)


def test_unpin_rejects_blank_reason_and_unknown_name(sample):
    assert "`reason` is empty" in sample.cli("unpin", "t6", "--reason", " ").assert_exit_code(2).err
    assert "no pin `t99`" in sample.cli("unpin", "t6", "t99", "--reason", "typo").assert_exit_code(2).err
    assert len(sample.project.pins()) == 16


@pytest.mark.both_front_ends
def test_gate_counts_removed_failures_against_bar(sample):
    sample.suppose()
    sample.project.unpin(FAILING)
    add_comment(sample)
    result = sample.project.gate()
    assert (result.gauges["right"].standing.verdict, result.removed_failures) == ("undetermined", {"right": 10})
    sample.project.unpin(FAILING, reason="out of scope")
    result = sample.project.gate()
    assert result.gauges["right"].standing.verdict == "certified"
    assert "right: failing pins removed with a reason, which do not count: 10 (out of scope)" in result.notes
