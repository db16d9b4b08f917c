"""An echoed API key never reaches a file that whip writes or its output."""

import pytest

from tests.models.sample_project import TICKET, answer_request, create_support_project
from tests.support.model_server import Completion, ErrorResponse, RawResponse, Refusal

CANARY = "sk-canary-7f3a9c1e5b2d8046"


def get_api_key(request):
    return request.headers["authorization"].removeprefix("Bearer ")


ECHOES = {
    "401": lambda key: ErrorResponse(401, f"Incorrect API key provided: {key}"),
    "retried": lambda key: ErrorResponse(500, f"upstream rejected {key}", code=key),
    "quota": lambda key: ErrorResponse(429, f"{key} has no credit", "insufficient_quota"),
    "400": lambda key: ErrorResponse(400, f"the prompt of {key} is too long"),
    "200": lambda key: RawResponse({"error": {"message": f"bad key {key}"}}),
    "html": lambda key: RawResponse(f"<pre>Authorization: Bearer {key}</pre>".encode(), 502),
    "refusal": lambda key: Refusal(f"I will not use {key}"),
    "answer": lambda key: Completion(f"Your key is {key}"),
}


def find_leaks(workspace, outputs):
    """Return the files and `outputs` that contain the key. Logs are also read by command, in case of compression."""
    whip = workspace.cli
    for run in whip("runs", "--json").rows + whip("runs", "--regen", "--json").rows:
        outputs += [whip(command, run["run"], "--json") for command in ("log", "effects", "status")]
    assert "[redacted]" in "".join(outcome.out for outcome in outputs)
    files = [str(path) for path in workspace.root.rglob("*") if path.is_file() and CANARY.encode() in path.read_bytes()]
    return files + [outcome for outcome in outputs if CANARY in outcome.out + outcome.err]


@pytest.mark.slow
@pytest.mark.parametrize("echo", [e if e == "retried" else pytest.param(e, marks=pytest.mark.slow) for e in ECHOES])
def test_key_echoed_by_server_is_never_stored_or_printed(workspace, server, api, echo, monkeypatch):
    monkeypatch.setenv("DESK_KEY", CANARY)
    whip = create_support_project(workspace, server, api, api_key_env="DESK_KEY", retries=1)
    outputs = [
        whip("run", "--input", TICKET).assert_ok(),
        whip("pin", "last", "at", "assessed", "--as", "sound").assert_ok(),
    ]
    for echoing in ("judge", "writer"):
        server.answer = lambda sent, by=echoing: (
            ECHOES[echo](get_api_key(sent)) if sent.model == by else answer_request(sent)
        )
        program = ("--program", workspace.write_variant("Answer:", f"Answer the {echoing}:"))
        outputs += [whip("suppose", "sound", *program), whip("suppose", "sound", *program, "--json")]
        outputs += [whip("settle", "helpful", *program), whip("gate", *program, "--out", f"gate-{echoing}")]
        assert list((workspace.root / f"gate-{echoing}").iterdir()), outputs[-1].err
    outputs += [whip("run", "--input", TICKET), whip("pin", "last", "at", "assessed", "--as", "echoed").assert_ok()]
    assert {get_api_key(request) for request in server.requests} == {CANARY}
    assert find_leaks(workspace, outputs) == []


@pytest.mark.parametrize("effect", ["call fetch()", "exec \"sh -c 'echo $DESK_KEY >&2; exit 1'\""])
def test_key_in_tool_or_command_error_is_never_stored_or_printed(workspace, server, effect, monkeypatch):
    monkeypatch.setenv("DESK_KEY", CANARY)
    workspace.write("whip.toml", '[exec]\nallow = ["sh *"]\n' + server.format_toml(api_key_env="DESK_KEY"))
    workspace.write_tools("""
        @whip.tool
        def fetch() -> None:
            raise PermissionError(f"the server refused {os.environ['DESK_KEY']}")
    """)
    workspace.write_program(f"""
        workflow Fetch
        output result int
        tool fetch() via python "tools:fetch"
        rule go when started => {{ then fetched <- {effect}  complete result 1 }}
    """)
    assert (
        find_leaks(
            workspace,
            [
                workspace.cli("run", "main.whip").assert_exit_code(1),
                workspace.cli("pin", "last", "--as", "failed").assert_ok(),
            ],
        )
        == []
    )
