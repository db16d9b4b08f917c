import asyncio
import json
import shutil
import subprocess

import pytest

import whip
from tests.support.cli import Cli
from tests.support.release_project import EXPECTED, OLD, UNSAFE

QUESTION = {"question": {"id": "sum"}}


def assert_untrusted(app, reason):
    app.workspace.pop_call_counts()
    message = app.whip("trust").assert_exit_code(1).out
    assert message.startswith("UNTRUSTED") and reason in message
    assert "UNTRUSTED" in app.whip("run", "main.whip", "--input", QUESTION).assert_exit_code(1).err
    project = app.workspace.project
    for start in (
        lambda: project.run("main.whip", QUESTION),
        lambda: project.run_many("main.whip", [QUESTION]),
        lambda: asyncio.run(project.astart("main.whip", QUESTION)),
    ):
        with pytest.raises(whip.Refused):
            start()
    app.whip("release").assert_exit_code(1)
    assert (app.workspace.pop_call_counts(), app.published) == ({}, [])


def test_version_is_untrusted_until_approved_and_rehearsal_needs_no_approval(app):
    app.require_approval().commit()
    assert_untrusted(app, "no receipt")
    app.whip("run", "main.whip", "--input", QUESTION, "--rehearse").assert_ok()
    assert "has no gate" in app.whip("approve", "--key", app.get_key_path()).assert_exit_code(1).err

    approval = app.approve("--out", "out")

    assert app.whip("trust").assert_ok().out.startswith("TRUSTED")
    assert app.run_question("sum").status == "completed"
    receipt, gate = (json.loads((app.root / name).read_text()) for name in (approval["file"], "out/gate.json"))
    assert (receipt["workflow"], receipt["approver"]) == ("Desk", "approver@example.com")
    assert (receipt["version"], receipt["gate"]) == (gate["candidate"]["version"], gate["hash"])
    assert receipt["revision"] == app.run_git("rev-parse", "HEAD")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "reason"),
    [('valid-before="20200102"', "expired at 2020-01-02"), ('valid-after="20990102"', "not valid until 2099-01-02")],
)
def test_signer_outside_validity_period_is_reported(app, option, reason):
    app.require_approval().approve()

    app.workspace.edit_file("approvers", " ssh-ed25519", f" {option} ssh-ed25519")

    assert reason in app.whip("trust").assert_exit_code(1).out


def test_dubious_repository_ownership_is_reported(app):
    app.commit()
    env = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}

    message = app.whip("gate", "--baseline", "HEAD", env=env).assert_exit_code(2).err

    assert "dubious ownership" in message
    assert "safe.directory" in message


def test_receipt_verifies_with_plain_ssh_keygen(app):
    file = app.root / app.require_approval().approve()["file"]
    check = ["ssh-keygen", "-Y", "verify", "-n", "whip", "-f", "approvers", "-I", "approver@example.com"]
    subprocess.run([*check, "-s", f"{file}.sig"], input=file.read_bytes(), cwd=app.root, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("main.whip", "Dear customer", "Dear customer,", "no receipt"),
        ("tools.py", "'5000'", "'5001'", "no receipt"),
        ("greeting.txt", "Hello", "Hallo", "greeting.txt changed"),
        ("approvers", "approver@", "#approver@", "not listed"),
    ],
)
def test_one_character_change_revokes_trust_in_running_process(app, file, old, new, reason):
    app.workspace.write("greeting.txt", "Hello")
    app.set_answers(OLD, f"ANSWERS['greet'] = open({str(app.root / 'greeting.txt')!r}).read()")
    app.require_approval().approve()
    app.run_question("sum")

    app.workspace.edit_file(file, old, new)

    assert_untrusted(app, reason)
    app.workspace.edit_file(file, new, old)
    assert app.workspace.project.trust()


def test_unapproved_tool_code_is_not_imported_by_trust_run_release_or_worker(app):
    approved = app.require_approval().release()["version"]
    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    app.release()
    queued = asyncio.run(app.workspace.project.astart("main.whip", QUESTION))
    app.set_answers(OLD, "called('imported')")
    app.workspace.pop_call_counts()

    assert app.whip("trust").assert_exit_code(1).out.startswith("UNTRUSTED")
    app.whip("run", "main.whip", "--input", QUESTION).assert_exit_code(1)
    app.whip("release", "--claim", "gauges.correct.mean", "up", "--note", "better").assert_exit_code(1)
    app.whip("rollback", approved, "--key", app.get_key_path()).assert_ok()
    app.whip("worker", "--until-idle")
    with pytest.raises(whip.Refused):
        app.workspace.project.run_many("main.whip", [QUESTION])
    with pytest.raises(whip.Refused):
        asyncio.run(app.workspace.project.astart("main.whip", QUESTION))

    assert app.workspace.pop_call_counts() == {}
    assert "UNTRUSTED" in app.whip("status", queued.id).out


@pytest.mark.slow
def test_module_found_through_extended_import_path_is_covered_by_receipt(app):
    app.workspace.write("lib/desk_extra.py", "")
    app.set_answers(OLD, f"import sys\nsys.path.insert(0, {str(app.root / 'lib')!r})\nimport desk_extra")
    app.require_approval()
    for command in (["gate", "--accept-tool-change", "send"], ["approve", "--key", app.get_key_path()], ["trust"]):
        app.whip.run_subprocess(*command).assert_ok()

    app.workspace.write("lib/desk_extra.py", "print('imported')")

    refusal = app.whip.run_subprocess("trust").assert_exit_code(1)
    assert "imported" not in refusal.out + refusal.err


def test_approval_is_required_from_other_working_directory(app):
    app.require_approval()
    message = Cli(app.root.parent)("run", app.root / "main.whip", "--input", QUESTION).assert_exit_code(1).err
    assert "asks for approval" in message and app.workspace.pop_call_counts() == {}


def test_creating_file_that_tool_found_missing_revokes_trust(app):
    app.set_answers(OLD, "try:\n    ANSWERS |= json.load(open('more.json'))\nexcept OSError:\n    pass")
    app.require_approval().approve()
    app.workspace.write("more.json", '{"safety": "SEND"}')
    assert "more.json changed" in app.whip("trust").assert_exit_code(1).out


def test_new_approval_is_trusted_when_its_gate_read_fewer_files(app):
    for name, text in OLD.items():
        app.workspace.write(f"answers/{name}.txt", text)
    app.workspace.edit_file("tools.py", 'ANSWERS[id.partition("#")[0]]', "open(f'answers/{id}.txt').read()")
    app.require_approval().approve()
    (app.root / "pins/unit.json").unlink()
    app.workspace.write("answers/unit.txt", "5 km")

    assert "answers/unit.txt" in "".join(app.approve()["notes"])

    app.whip("trust").assert_ok()
    app.workspace.write("answers/unit.txt", "5 mi")
    app.whip("trust").assert_exit_code(1)


def test_unloadable_program_is_untrusted(app):
    app.require_approval().approve()
    app.workspace.edit_file("tools.py", "def send", "df send")
    assert app.whip("trust").assert_exit_code(1).out.startswith("UNTRUSTED")


def test_edited_receipt_is_untrusted(app):
    file = app.require_approval().approve()["file"]
    app.workspace.edit_file(file, "approver@example.com", "approver@example.org")
    assert_untrusted(app, "signature does not match")


def test_receipt_renamed_to_other_version_is_untrusted(app):
    approved = app.require_approval().approve()
    app.set_answers(UNSAFE)
    version = app.workspace.project.trust().version
    for suffix in ("", ".sig"):
        copy = approved["file"].replace(approved["version"][:12], version[:12])
        shutil.copy(app.root / (approved["file"] + suffix), app.root / (copy + suffix))
    assert_untrusted(app, "approves another version")


def test_unlisted_signer_is_rejected_and_environment_overrides_project_approvers(app, monkeypatch):
    app.require_approval().whip("gate").assert_ok()
    unlisted_key = app.get_key_path("stranger")
    assert "not listed" in app.whip("approve", "--key", unlisted_key).assert_exit_code(1).err

    production = shutil.copy(app.root / "approvers", app.keys / "production")
    app.workspace.write("approvers", f"stranger@example.com {unlisted_key.with_suffix('.pub').read_text()}")
    app.whip("approve", "--key", unlisted_key).assert_ok()
    monkeypatch.setenv("WHIP_APPROVERS", str(production))
    app.workspace.close()

    assert_untrusted(app, "not listed")


def test_worker_does_not_start_run_of_untrusted_version(app):
    app.require_approval().approve()
    run = asyncio.run(app.workspace.project.astart("main.whip", QUESTION))
    app.workspace.pop_call_counts()
    shutil.move(app.root / "releases", app.root / "elsewhere")

    app.whip("worker", "--until-idle")

    assert app.workspace.pop_call_counts() == {}
    assert "UNTRUSTED" in app.whip("status", run.id).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda app: app.whip("gate", "sum").assert_ok(), "filtered"),
        (lambda app: app.whip("gate", "--require", "correct:certified").assert_exit_code(1), "did not pass"),
        (lambda app: app.relabel_pin("sum", expected={"text": "5"}), "pin `sum` changed"),
        (lambda app: app.relabel_pin("greet", critical=True), "pin `greet` changed"),
        (lambda app: (app.root / "pins/unit.json").unlink(), "pin `unit` was removed"),
        (lambda app: app.workspace.edit_file("main.whip", "least 0.5", "least 0.6"), "gauge `correct` changed"),
        (
            lambda app: app.workspace.edit_file("main.whip", "text == expected", "text != expected"),
            "gauge `correct` changed",
        ),
    ],
)
def test_approval_requires_latest_gate_with_unchanged_pins_labels_judges_and_bars(app, change, message):
    app.require_approval().whip("gate", "--out", "out").assert_ok()
    change(app)
    for options in ((), ("--gate", "out/gate.json")):
        assert message in app.whip("approve", "--key", app.get_key_path(), *options).assert_exit_code(1).err
    assert not (app.root / "releases").exists()


def test_gate_file_from_ci_is_approvable_unless_edited(app):
    app.require_approval()
    in_ci = {"WHIP_STORE": str(app.keys / "ci.db")}
    app.whip("gate", "--out", "good", env=in_ci).assert_ok()
    app.whip("approve", "--gate", "good/gate.json", "--key", app.get_key_path()).assert_ok()

    app.set_answers(UNSAFE)
    app.whip("gate", "--out", "bad", env=in_ci).assert_exit_code(1)
    app.whip("approve", "--gate", "good/gate.json", "--key", app.get_key_path()).assert_exit_code(1)
    app.workspace.edit_file("bad/gate.json", '"severity": "error"', '"severity": "info"')
    assert (
        "was changed"
        in app.whip("approve", "--gate", "bad/gate.json", "--key", app.get_key_path()).assert_exit_code(1).err
    )


def test_earlier_version_requires_signed_rollback(app, versions):
    first, second = versions
    assert "already the current release" in app.whip("release").assert_exit_code(1).err
    app.workspace.edit_file("main.whip", "Dear friend", "Dear customer")

    assert "is a rollback" in app.whip("release").assert_exit_code(1).err
    app.whip("rollback", first).assert_exit_code(2)
    app.whip("rollback", first, "--key", app.get_key_path("stranger")).assert_exit_code(1)
    app.whip("rollback", "0" * 12, "--key", app.get_key_path()).assert_exit_code(1)
    assert app.published == [first, second]

    result = app.whip("rollback", first[:8], "--key", app.get_key_path(), "--json").assert_ok().json

    assert (result["receipt"]["kind"], result["receipt"]["replaces"]) == ("rollback", second)
    assert app.published == [first, second, first]
    assert [row["kind"] for row in app.whip("releases", "--json").rows] == ["rollback", "release", "release"]
    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    assert "was rolled back" in app.whip("release").assert_exit_code(1).err


def test_rollback_does_not_publish_files_of_replaced_version(app, versions):
    message = app.whip("rollback", versions[0], "--key", app.get_key_path()).assert_ok().err
    assert "not that version" in message and app.published == list(versions)

    app.workspace.edit_file("main.whip", "Dear friend", "Dear customer")
    app.whip("release", "--republish").assert_ok()
    assert app.published[-1] == versions[0]


def test_failed_publish_keeps_version_current_and_is_retryable(app):
    app.set_answers(EXPECTED)
    app.require_approval().approve()
    app.workspace.edit_file("publish.py", "import os", "raise SystemExit(7); import os")

    assert "publishing failed" in app.whip("release").assert_exit_code(4).err
    assert "FAILED" in app.whip("releases").out
    app.workspace.edit_file("publish.py", "raise SystemExit(7); ", "")
    app.whip("release").assert_ok()

    assert (len(app.published), len(app.workspace.project.releases())) == (1, 1)
