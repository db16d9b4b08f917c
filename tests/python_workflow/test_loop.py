"""`run`, `pin`, `suppose`, `settle` and `gate` on a Python workflow."""

import subprocess

import pytest

REFUND = {"id": "T-1", "text": "I want a refund."}


def pin_refund(workspace):
    workspace.cli("run", "app.py", "--input", REFUND).assert_ok()
    return workspace.cli("pin", "last", "at", "assessed", "--as", "case", "--expect", {"team": "billing"}).assert_ok()


def test_suppose_executes_nothing_in_prefix_and_nothing_outward(triage):
    pin_refund(triage)
    assert triage.pop_call_counts() == {"classify": 1, "assign": 1}

    output = triage.cli("suppose", "case", "--program", "new.py").assert_ok().out

    assert "team_correct: 0.0000 -> 1.0000 ✓" in output
    assert "prefix-replay" in output
    assert 'held: assign(id "T-1", team "billing") was not executed' in output
    assert triage.pop_call_counts() == {}
    triage.cli("verify").assert_ok()


def test_mark_shares_commit_with_preceding_outcome(triage):
    run = triage.project.run("app.py:triage", REFUND)

    commits = {}
    for entry in triage.project.log(run.id):
        commits.setdefault(entry.commit, []).append(entry.type)

    assert ["effect.completed", "mark.reached"] in commits.values()
    assert (run.status, run.result, run.marks) == ("completed", {"team": "general"}, ("assessed",))


@pytest.mark.slow
def test_settle_certifies_correct_program_and_refutes_wrong_one(pinned_triage):
    pinned_triage.cli("settle", "team_correct", "--program", "new.py").assert_ok()
    pinned_triage.cli("settle", "team_correct", "--program", "app.py").assert_exit_code(1)

    assert pinned_triage.pop_call_counts() == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("await classify(ticket.text)", "await classify(ticket.id)"),
        ("await classify(ticket.text)", "await classify(ticket.text) + '!'"),
        ("await classify(ticket.text)", "await classify(ticket.txt)"),
        ('if "refund" in text', 'if "refnud" in text'),
    ],
)
def test_program_broken_before_mark_is_refuted(pinned_triage, old, new):
    pinned_triage.edit_file("new.py", old, new)

    result = pinned_triage.cli("settle", "team_correct", "--program", "new.py").assert_exit_code(1)

    assert "refuted" in result.out
    assert "assign" not in pinned_triage.pop_call_counts()


def test_changed_request_before_cut_is_shown_as_recorded_against_current(triage):
    pin_refund(triage)
    triage.edit_file("new.py", "classify(ticket.text)", "classify(ticket.text.upper())")

    result = triage.cli("suppose", "case", "--program", "new.py")

    assert 'recorded classify(text "I want a refund."); current classify(text "I WANT A REFUND.")' in result.out


def test_version_ignores_comments_marks_and_gauges(triage):
    version = triage.project.run("app.py", REFUND).version
    triage.edit_file("app.py", 'whip.mark("assessed")', 'whip.mark("assessed")  # After the model.\n    whip.mark("b")')
    triage.edit_file("app.py", "at_least=0.9", "at_least=0.8")

    assert triage.project.run("app.py", REFUND).version == version
    assert triage.project.run("new.py", REFUND).version != version


@pytest.mark.slow
def test_file_read_by_body_makes_readings_stale(triage):
    triage.write("team.txt", "billing")
    triage.edit_file("new.py", '"billing" if', 'open(os.path.join(os.path.dirname(__file__), "team.txt")).read() if')
    options = ("--expect-column", "team", "--as", "t", "--program", "app.py")
    triage.cli("pin", "at", "assessed", "--from", "tickets.csv", *options).assert_ok()
    triage.cli("settle", "team_correct", "--program", "new.py").assert_ok()

    triage.write("team.txt", "nobody")

    triage.cli("settle", "team_correct", "--program", "new.py").assert_exit_code(1)


@pytest.mark.slow
def test_gate_compares_with_git_revision(pinned_triage):
    def run_git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        subprocess.run(["git", *identity, *arguments], cwd=pinned_triage.root, check=True, capture_output=True)

    pinned_triage.edit_file("app.py", '"never"', '"refund"')
    pinned_triage.write(".gitignore", ".whip\n__pycache__\n")
    run_git("init")
    run_git("add", ".")
    run_git("commit", "-m", "Route refunds")
    pinned_triage.cli("gate", "--program", "app.py", "--baseline", "HEAD").assert_ok()

    pinned_triage.edit_file("app.py", 'topic == "refund"', 'topic == "never"')

    assert (
        "team_correct" in pinned_triage.cli("gate", "--program", "app.py", "--baseline", "HEAD").assert_exit_code(1).out
    )
    assert "assign" not in pinned_triage.pop_call_counts()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "call"),
    [
        ("datetime.now().isoformat()", "whip.now()"),
        ("__import__('uuid').uuid4()", "whip.uuid4()"),
        ("random.random()", "whip.random()"),
    ],
)
def test_pin_names_nondeterminism_and_its_replacement(triage, expression, call):
    triage.edit_file("app.py", "classify(ticket.text)", f'classify(f"{{ticket.text}} {{{expression}}}")')
    assert call in pin_refund(triage).err

    triage.cli("unpin", "case")
    triage.edit_file("app.py", expression, call)
    assert "differ" not in pin_refund(triage).err
    assert "prefix-replay" in triage.cli("suppose", "case").assert_ok().out


def test_input_is_validated_by_annotations(triage):
    result = triage.cli("run", "app.py", "--input", {"id": "T-1", "text": 7}).assert_exit_code(2)

    assert "ticket.text: expected a string, got 7" in result.err
    assert triage.calls == []


def test_check_reports_syntax_error_and_missing_workflow(triage):
    triage.cli("check", "app.py").assert_ok()
    assert "did you mean `triage`?" in triage.cli("check", "app.py:triag").assert_exit_code(2).err

    triage.edit_file("app.py", "-> Reply:", "-> Reply")

    result = triage.cli("check", "app.py").assert_exit_code(1)
    assert "error[syntax]" in result.out + result.err


def test_workflow_call_at_import_is_refused(triage):
    with (triage.root / "app.py").open("a") as file:
        file.write('asyncio.run(triage(Ticket("T-1", "refund")))\n')

    assert '__name__ == "__main__"' in triage.cli("run", "app.py", "--input", REFUND).assert_exit_code(2).err
    assert triage.calls == []


@pytest.mark.slow
def test_improve_tries_python_candidates(pinned_triage):
    pinned_triage.write("candidates/fixed.py", (pinned_triage.root / "new.py").read_text())
    pinned_triage.write("candidates/cheat.py", (pinned_triage.root / "new.py").read_text().replace("0.9", "0.1"))

    output = pinned_triage.cli("improve", "--program", "app.py", "--candidates", "candidates").out

    assert "c1 rejected (candidates/cheat.py): it touches what a candidate may not" in output
    assert "(candidates/fixed.py): it looks better on the open pins" in output
