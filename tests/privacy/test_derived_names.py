"""The name, key and run id of a redacted data set pin reveal no hash of its real input."""

import pytest

from whip.history.ids import compute_input_hash

PROGRAM = """
import whip

@whip.workflow
def shout(text: str) -> str:
    return text.upper()
"""
PERSONAL, PLAIN = "call me on +1 415 555 2671", "hello"


@pytest.fixture
def pin_rows(workspace):
    workspace.write("whip.toml", 'program = "app.py"')
    workspace.write("app.py", PROGRAM)
    workspace.write("rows.csv", f"text\n{PERSONAL}\n{PLAIN}\n{PERSONAL}\n")
    return lambda *options: workspace.cli("pin", "--from", "rows.csv", "--as", "row", *options)


def list_pin_names(workspace):
    return [pin.scenario for pin in workspace.project.pins()]


@pytest.mark.parametrize("is_converted", [False, True])
def test_redacted_row_has_no_unkeyed_hash_and_is_pinned_once(workspace, pin_rows, is_converted):
    if is_converted:
        pin_rows().assert_ok()
        workspace.cli("redact").assert_ok()
    else:
        pin_rows("--redact").assert_ok()

    names = list_pin_names(workspace)
    content = "".join(path.name + path.read_text() for path in (workspace.root / "pins").glob("*.json"))
    runs = [run.id for run in workspace.project.runs() if run.input == {"text": PERSONAL}]
    assert (len(names), len(runs)) == (3, 2)
    assert [text for text in (compute_input_hash({"text": PERSONAL})[:12], *runs) if text in content] == []
    assert f"row-{compute_input_hash({'text': PLAIN})[:12]}" in names
    for options in ((), ("--redact",)):
        assert "3 there already" in pin_rows(*options).assert_ok().out
    workspace.project.run(None, {"text": "live"})
    assert len(workspace.project.pin_runs(name="live").pins) == 1
    workspace.cli("verify").assert_ok()


def test_rows_are_not_pinned_again_under_another_key(workspace, pin_rows, monkeypatch):
    monkeypatch.setenv("WHIP_REDACTION_KEY", "a" * 32)
    pin_rows("--redact").assert_ok()
    names = list_pin_names(workspace)
    workspace.delete_store()
    assert "3 there already" in pin_rows("--redact").assert_ok().out

    monkeypatch.delenv("WHIP_REDACTION_KEY")
    for options in ((), ("--redact",)):
        assert "set WHIP_REDACTION_KEY to that key" in pin_rows(*options).assert_exit_code(2).err
    assert list_pin_names(workspace) == names
