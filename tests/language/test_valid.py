"""Runs each program in `valid/` in a project, and compares the run with the YAML file of the same name.

A YAML file maps a description to a test. `root`, `input` and `signals` configure the run. The other keys are expected
values: `result`, or `failed` or `refused` (a substring of the message), or `status`; and any of `error`, `fired`
(rules, in order), `facts` (live facts by class), `effects`, `prompts`, `diagnostics` and `false_assertions`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

import whip

VALID_DIRECTORY = Path(__file__).parent / "valid"
PROGRAMS = sorted(VALID_DIRECTORY.glob("*.whip"))
CASES = [
    pytest.param(program.name, case, id=f"{program.stem}: {description}")
    for program in PROGRAMS
    for description, case in yaml.safe_load(program.with_suffix(".yaml").read_text(encoding="utf-8")).items()
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project_directory = shutil.copytree(VALID_DIRECTORY, tmp_path_factory.mktemp("valid") / "project")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WHIP_STORE", raising=False)
        patch.delenv("WHIP_EXEC_ALLOW", raising=False)
        with whip.Project(project_directory) as opened:
            yield opened


def run_case(project, program, case):
    run = project.run(program, case.get("input", {}), root=case.get("root"))
    for signal in case.get("signals", ()):
        project.signal(run.id, *signal.copy().popitem())
        run = project.resume(run.id)
    return run


def observe_run(project, run, classes):
    log, effects, facts = project.log(run.id), project.effects(run.id), project.facts(run.id)
    return {
        "status": run.status,
        "result": run.result,
        "error": run.error,
        "fired": [e.data["rule"] for e in log if e.type == "rule.committed" and "after" not in e.data],
        "facts": {name: [fact.value for fact in facts if fact.name == name] for name in classes},
        "effects": [f"{effect.kind} {effect.status}" for effect in effects],
        "prompts": [effect.request.prompt for effect in effects if effect.kind == "schema.coerce"],
        "diagnostics": [entry.data["code"] for entry in log if entry.type == "diagnostic.noted"],
        "false_assertions": [text.partition("assert ")[2] for text in run.false_assertions],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("program", "case"), CASES)
def test_valid_program_matches_expectations(project, program, case):
    if "refused" in case:
        with pytest.raises(whip.WhipError, match=re.escape(case["refused"])):
            run_case(project, program, case)
        return
    run = run_case(project, program, case)

    expected = {"status": "failed" if "failed" in case else "completed", "diagnostics": [], "false_assertions": []}
    expected |= {key: value for key, value in case.items() if key not in ("root", "input", "signals", "failed")}
    actual = observe_run(project, run, case.get("facts", ()))
    # Compare as JSON text, because 1, 1.0 and True are equal in Python.
    assert format_json({key: actual[key] for key in expected}) == format_json(expected), run.reason
    assert case.get("failed", "") in (run.reason or "")


def format_json(value):
    return json.dumps(value, sort_keys=True, indent=1, ensure_ascii=False)


def test_embedded_test_blocks_pass(project):
    suite = project.test()

    assert suite.errors == []
    assert [f"{test.name}\n{test.message}" for test in suite.tests if test.status != "passed"] == []
    assert len(suite.tests) == sum(program.read_text(encoding="utf-8").count('\ntest "') for program in PROGRAMS)


def test_emitted_signal_reaches_other_run(project):
    listener = project.run("signals.whip", root="Listens")

    sender = project.run("signals.whip", {"peer": {"id": listener.id}}, root="Notifies")
    project.resume(listener.id)

    assert sender.result == "sent"
    assert observe_run(project, listener, ["Deployed"])["facts"] == {"Deployed": [{"service": "api", "nth": 0}]}


def test_output_format_lists_fields_and_values(project):
    [prompt] = observe_run(project, project.run("corners.whip", root="SchemaInWords"), ())["prompts"]

    assert all(word in prompt for word in ("verdict", "keep", "drop"))
