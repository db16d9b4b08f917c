import pytest

from tests.reports.sample_project import create_project, run_and_pin
from tests.support.model_server import ErrorResponse, ModelServer

ROUTE = 'call route(r.topic, "old")'
HOSTED = '[models.default]\napi = "openai"\nmodel = "m"\napi_key_env = "SHOP_KEY"\n'


def add_model_call(workspace, settings=""):
    workspace.edit_file("main.whip", ROUTE, 'prompt "Which team? {{ r.text }}"')
    workspace.write("whip.toml", settings)


def add_command(workspace, command, settings=""):
    workspace.edit_file("main.whip", "  done r\n", f'  done r\n  then ran <- exec "{command}"\n')
    workspace.write("whip.toml", settings)


def write_approvers(workspace, text):
    workspace.write("whip.toml", '[release]\napprovers = "approvers"\n')
    if text is not None:
        workspace.write("approvers", text)


def corrupt_pin(workspace):
    run_and_pin(workspace, "case", "hello you")
    workspace.edit_file("pins/case.json", "hello you", "hello me")


ERROR_CASES = [
    (lambda workspace: workspace.write("whip.toml", "progam = 1"), "settings", "progam"),
    (lambda workspace: workspace.write("whip.toml", 'program = "gone.whip"'), "programs", "gone.whip"),
    (lambda workspace: workspace.edit_file("main.whip", "t.text)", "t.txet)"), "programs", "txet"),
    (lambda workspace: workspace.edit_file("tools.py", "def route", "def rout"), "programs", "route"),
    (lambda workspace: workspace.write("judges.py", "import not_installed"), "judges", "not_installed"),
    (add_model_call, "models", "no model `default`"),
    (lambda workspace: add_model_call(workspace, HOSTED), "models", "SHOP_KEY"),
    (lambda workspace: add_command(workspace, "true"), "exec", "not allowed"),
    (lambda workspace: add_command(workspace, "no-such-program x", '[exec]\nallow = ["*"]'), "exec", "not found"),
    (lambda workspace: add_command(workspace, "sh gone.sh", '[exec]\nallow = ["*"]'), "exec", "gone.sh"),
    (lambda workspace: workspace.write(".whip/store.db", "not a database " * 100), "store", "store.db"),
    (lambda workspace: workspace.write("whip.toml", 'store = "main.whip/store.db"'), "store", "cannot be written"),
    (corrupt_pin, "pins", "pins/case.json"),
    (lambda workspace: write_approvers(workspace, None), "release", "cannot read"),
    (lambda workspace: write_approvers(workspace, f"ssh-ed25519 {'A' * 68} laptop"), "release", "lists no approver"),
    (lambda workspace: workspace.write("whip.toml", '[release]\npublish = "./ship"'), "release", "./ship"),
]


def test_valid_project_has_no_errors_and_is_not_modified(workspace):
    create_project(workspace).write("inner/whip.toml", "")
    workspace.write("inner/other.whip", "workflow {")

    output = workspace.cli("doctor").assert_ok().out

    assert output.endswith("doctor: 0 errors, 0 warnings\n")
    assert workspace.project.doctor().ok and workspace.calls == [] and not (workspace.root / ".whip").exists()


@pytest.mark.parametrize(
    ("break_project", "area", "expected_message"),
    ERROR_CASES,
    ids=[expected_message for _, _, expected_message in ERROR_CASES],
)
def test_each_error_is_reported_in_its_area(workspace, break_project, area, expected_message):
    break_project(create_project(workspace))

    result = workspace.cli("doctor", "--json").assert_exit_code(1).json

    errors = [check for check in result["checks"] if check["status"] == "error"]
    assert not result["ok"] and {check["area"] for check in errors} == {area}
    assert expected_message in errors[0]["message"]


def test_independent_errors_are_all_reported(workspace):
    corrupt_pin(create_project(workspace))
    add_model_call(workspace)

    assert {check.area for check in workspace.project.doctor().checks if check.status == "error"} == {"models", "pins"}


def test_approvers_require_ssh_keygen(workspace):
    write_approvers(create_project(workspace), f"owner ssh-ed25519 {'A' * 68}")

    assert "lists owner" in workspace.cli("doctor").assert_ok().out
    assert (
        "ssh-keygen is not found" in workspace.cli("doctor", env={"PATH": str(workspace.root)}).assert_exit_code(1).out
    )


def test_model_is_called_only_with_call_models_and_key_is_redacted(workspace, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", key := "sk-a-key-for-the-shop")
    with ModelServer(lambda request: "ok") as server:
        add_model_call(create_project(workspace), f'{HOSTED}base_url = "{server.base_url()}"\n')

        assert "with its key in SHOP_KEY; not called" in workspace.cli("doctor").assert_ok().out
        assert server.requests == []
        assert "it answered" in workspace.cli("doctor", "--call-models").assert_ok().out
        server.queue_replies(ErrorResponse(401, f"the key {key} is wrong"))
        refused = workspace.cli("doctor", "--call-models").assert_exit_code(1).out

    assert len(server.requests) == 2 and "is wrong" in refused and key not in refused
