"""Runs pytest in a subprocess on a project with `test` blocks and pins."""

import os
import re
import subprocess
import sys

import pytest

PROGRAM = """
    workflow Sizes(item: Item) -> { size string }
    class Item { n int }
    class Measured { n int }
    tool notify(n int) via python "tools:notify"
    rule measure when Item as i => { done i -> record Measured { n i.n } }
    mark "measured" after measure
    rule answer when Measured as m => {
      then notified <- call notify(m.n)
      case m.n > 10 { true => { complete result { size "big" } } false => { complete result { size "small" } } }
    }
    gauge right { judge via expr result.size == expected.size }
"""
BLOCKS = """
    test "ends" { given input { item { n 1 } }  stub tool notify succeeds  run until workflow completed }
    test "is wrong" { run until idle  expect rule answer fired }
    test "lacks a stub" { given input { item { n 1 } }  run until workflow completed }
"""


def run_pytest(workspace, *arguments):
    """Run pytest with `arguments` and return the outcomes by test name and its stdout."""
    command = [sys.executable, "-m", "pytest", "-p", "whip.pytest_plugin", "-v", "--strict-markers", *arguments]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    out = subprocess.run(command, cwd=workspace.root, env=env, capture_output=True, text=True, timeout=120).stdout
    assert "INTERNALERROR" not in out, out
    return dict(re.findall(r"(?m)^\S+?::(.*?) (PASSED|FAILED|SKIPPED)", out)), out


@pytest.fixture
def pinned_project(workspace):
    workspace.write_program(PROGRAM)
    workspace.write_tools('@whip.tool\ndef notify(n: int) -> None: called("notify")')
    for name, n, labels in (
        ("small", 1, {"expected": {"size": "small"}, "tags": ["easy"]}),
        ("big", 20, {"expected": {"size": "big"}}),
        ("unlabelled", 15, {}),
    ):
        workspace.project.pin(
            workspace.project.run("main.whip", {"item": {"n": n}}).id, at="measured", name=name, **labels
        )
    workspace.close()
    assert workspace.pop_call_counts() == {"notify": 3}
    return workspace


@pytest.mark.slow
def test_disabled_plugin_collects_and_imports_nothing(pinned_project):
    pinned_project.write_program(PROGRAM + BLOCKS)
    probe = """
        import sys
        def test_light():
            assert {name for name in sys.modules if name.startswith("whip")} == {"whip", "whip.pytest_plugin"}
    """
    pinned_project.write("test_probe.py", probe)

    assert run_pytest(pinned_project)[0] == {"test_light": "PASSED"}


@pytest.mark.slow
def test_each_block_is_collected_and_invalid_block_fails(workspace):
    workspace.write_program(PROGRAM + BLOCKS)
    workspace.write_program("class Library { n int }", "lib.whip")

    outcomes, out = run_pytest(workspace, "--whip")

    assert outcomes == {"ends": "PASSED", "is wrong": "FAILED", "lacks a stub": "FAILED"}
    assert "expect rule answer fired\n  but `answer` did not fire" in out
    assert "needs tool notify, which has no stub" in out


@pytest.mark.slow
def test_block_node_id_enables_collection(workspace):
    workspace.write_program(PROGRAM + BLOCKS)

    assert run_pytest(workspace, "main.whip::ends")[0] == {"ends": "PASSED"}


@pytest.mark.slow
def test_invalid_program_is_collection_error(workspace):
    workspace.write_program(PROGRAM.replace("i.n", "i.m") + BLOCKS)
    workspace.write("pytest.ini", "[pytest]\nwhip_tests = true")

    outcomes, out = run_pytest(workspace)

    assert outcomes == {}
    assert "`Item` has no field `m`" in out and "1 error" in out and "WhipError" not in out


@pytest.mark.slow
def test_pins_pass_under_source_program_without_outward_effects(pinned_project):
    pinned_project.edit_file("pins/big.json", '"sealed": false', '"sealed": true')
    pinned_project.write("data/other.json", "{}")

    assert run_pytest(pinned_project, "--whip-pins")[0] == {"small": "PASSED", "unlabelled": "PASSED"}
    assert pinned_project.calls == []


@pytest.mark.slow
def test_pin_fails_on_gauge_or_changed_result(pinned_project):
    outcomes, out = run_pytest(
        pinned_project, "--whip-pins", "--whip-program", pinned_project.write_variant("> 10", "> 50")
    )

    assert outcomes == {"small": "PASSED", "big": "FAILED", "unlabelled": "FAILED"}
    assert "it fails right" in out and "the outcome is not the recorded one" in out


@pytest.mark.slow
def test_edit_before_cut_is_exercised_and_tags_select_pins(pinned_project):
    pinned_project.edit_file("main.whip", "n i.n }", "n i.n * 100 }")

    assert run_pytest(pinned_project, "--whip-pins", "-k", "easy")[0] == {"small": "FAILED"}


@pytest.mark.slow
def test_damaged_pin_does_not_fail_other_pins(pinned_project):
    pinned_project.edit_file("pins/small.json", '"n":1}', '"n":2}')

    outcomes, out = run_pytest(pinned_project, "--whip-pins")

    assert outcomes == {"small": "FAILED", "big": "PASSED", "unlabelled": "PASSED"}
    assert "does not match its checksum" in out


@pytest.mark.slow
def test_pin_using_fixture_model_is_skipped(pinned_project):
    pinned_project.edit_file("main.whip", "then notified <-", 'then greeting <- prompt "Hello"  then notified <-')

    assert set(run_pytest(pinned_project, "--whip-pins", "--whip-model", "fixture")[0].values()) == {"SKIPPED"}


@pytest.mark.slow
def test_xdist_workers_share_blocks_pins_and_store(pinned_project):
    pinned_project.write_program(PROGRAM + BLOCKS)
    options = "-p", "xdist.plugin", "-n", "2", "--whip", "--whip-pins"

    _, out = run_pytest(pinned_project, *options, "--whip-program", pinned_project.write_variant("> 10", "> 16"))

    outcomes = {name: outcome for outcome, name in re.findall(r"(?m)\] (PASSED|FAILED) main.whip::(.*?) *$", out)}
    outcomes |= {name: outcome for outcome, name in re.findall(r"(?m)\] (PASSED|FAILED) pins\S+::(.*?) *$", out)}
    assert {name for name, outcome in outcomes.items() if outcome == "PASSED"} == {"ends", "small", "big"}, out
    assert {name for name, outcome in outcomes.items() if outcome == "FAILED"} == {
        "is wrong",
        "lacks a stub",
        "unlabelled",
    }
    assert pinned_project.calls == []
