"""Tests `whip adopt`, the only campaign step that writes to a program."""

import getpass
from codecs import BOM_UTF8

from hypothesis import given
from hypothesis import strategies as st

from tests.improve.sample_project import PROMPTED, run_campaign, set_up_project, snapshot_files
from whip.improve.edits import find_forbidden_changes, replace_prompt
from whip.language.compiler import compile_program


def test_adopt_writes_evaluated_text_and_records_user(workspace):
    main = set_up_project(workspace).root / "main.whip"
    workspace.write("old.whip", main.read_text())
    campaign = run_campaign(workspace, "better")
    evaluated_text = (workspace.root / "ideas0/better.whip").read_text()
    workspace.edit_file("ideas0/better.whip", "better", "worse")

    output = workspace.cli("adopt", f"{campaign.campaign}:{campaign.proposed[0].id}").assert_ok().out

    assert main.read_text() == evaluated_text
    assert "still has to pass the gate" in output
    assert (
        workspace.cli("campaigns", campaign.campaign, "--json").json["candidates"][0]["adopted"]["by"]
        == getpass.getuser()
    )
    workspace.cli("gate", "--baseline", "old.whip", "--require", "right:better").assert_ok()


def test_adopt_preserves_symlink_mode_and_byte_order_mark(workspace):
    main, real = set_up_project(workspace).root / "main.whip", workspace.root / "real.txt"
    run_campaign(workspace, "better")
    real.write_bytes(BOM_UTF8 + main.read_bytes())
    real.chmod(0o640)
    main.unlink()
    main.symlink_to(real)
    workspace.project.adopt("last:better.whip")
    assert (main.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert real.read_bytes() == BOM_UTF8 + (workspace.root / "ideas0/better.whip").read_bytes()


def test_adopt_refuses_program_changed_since_campaign(workspace):
    run_campaign(set_up_project(workspace), "better")
    workspace.edit_file("main.whip", "rule sort", "# my note\nrule sort")
    before = snapshot_files(workspace)
    assert "main.whip has changed since" in workspace.cli("adopt", "last:c1").assert_exit_code(1).err
    assert (snapshot_files(workspace), workspace.project.campaign("last").candidates[0].adopted) == (before, None)


def test_adopt_requires_flag_for_unconfirmed_and_refuses_rejected_candidate(workspace):
    run_campaign(set_up_project(workspace, sealed=2), "better", "worse")
    before = snapshot_files(workspace)
    assert "pass --unconfirmed" in workspace.cli("adopt", "last:c1").assert_exit_code(1).err
    assert "was rejected" in workspace.cli("adopt", "last:c2", "--unconfirmed").assert_exit_code(1).err
    assert "has no candidate `c3`" in workspace.cli("adopt", "last:c3").assert_exit_code(2).err
    assert "write ID:CANDIDATE" in workspace.cli("adopt", "c1").assert_exit_code(2).err
    assert snapshot_files(workspace) == before
    assert "no holdout has confirmed it" in workspace.cli("adopt", "last:c1", "--unconfirmed").assert_ok().out


PIECES = st.sampled_from(
    ['"', '"""', "\\", "\n", "\r", "  ", "\t", "word", "}", "#", "é", "\0", "\u2028", "{{ text }}"]
)
ONE_LINE = PROMPTED.replace('"""markdown\n  Name the kind of this ticket.\n  Ticket: {{ text }}\n  """', '"{{ text }}"')


@given(st.lists(PIECES, min_size=1).map("".join), st.sampled_from([PROMPTED, PROMPTED.replace("\n", "\r\n"), ONE_LINE]))
def test_replaced_prompt_text_round_trips(text, source):
    old = compile_program("main.whip", source, None)
    new = compile_program("main.whip", replace_prompt(source, old.prompts[0], text), None)
    assert ([prompt.text for prompt in new.prompts], find_forbidden_changes(old, new)) == ([text], [])
