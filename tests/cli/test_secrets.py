"""Credentials in the environment and in `.env` files reach no store, pin, report or output."""

import os

import pytest

from whip.config.redaction import is_credential_name, redact_secrets
from whip.history.effects import EffectRequest

SECRET = 'q7/Zx+91"kLm-canary'
PROGRAM = """
workflow Search
input query string
output result string
tool search(query string) -> string via python "tools:search"
rule go when started => { then answer <- call search("shoes")  complete result answer }
"""


def read_everything(workspace):
    """Pin the last run, and return all that whip has stored and printed about it."""
    whip = workspace.cli
    whip("pin", "last", "--as", "case").assert_ok()
    whip("verify").assert_ok()
    run = workspace.project.runs()[0].id
    stored = repr(workspace.project.log(run)) + repr(workspace.project.runs())
    return stored + (workspace.root / "pins" / "case.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    ["raise ValueError(f'401 for {key}')", "raise ValueError(quote(key))", "raise KeyError(key)", "return f'k={key}'"],
)
@pytest.mark.parametrize("source", ["environment", ".env", "../.env", ".env.local"])
def test_credential_from_tool_is_redacted(workspace, monkeypatch, source, statement):
    secret = SECRET + os.urandom(4).hex()  # The process remembers the secrets of other tests.
    if source == "environment":
        monkeypatch.setenv("SEARCH_API_KEY", secret)
    else:
        workspace.write(source, f"# search\nexport SEARCH_API_KEY='{secret}'\n")
    workspace.write_program(PROGRAM)
    workspace.write_tools(f"""
        from urllib.parse import quote
        @whip.tool(repeatable=True)
        def search(query: str) -> str:
            key = {secret!r}
            {statement}
    """)
    result = workspace.cli("run", "main.whip", "--input", '"shoes"')
    text = result.out + result.err + read_everything(workspace)
    assert "[redacted]" in text
    assert "canary" not in text


def test_credential_in_input_or_signal_is_redacted(whip, workspace, ticket, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("DATABASE_URL", "postgresql://app:canary-9931x@db/app")
    arguments = ("run", "--input", {"id": "T-1", "text": f"{SECRET} or canary-9931x"}, "--key", "k", "--json")
    first, second = (whip(*arguments).assert_ok().json for _ in range(2))
    assert (second["run"], first["result"]["text"]) == (first["run"], "[redacted] or [redacted]")
    assert "canary" not in read_everything(workspace)
    whip("run", "approval.whip", "--input", "5").assert_ok()
    whip("cancel", "last", "--reason", SECRET).assert_ok()
    assert workspace.project.runs()[0].reason == "[redacted]"


@pytest.mark.parametrize("value", ["postgres", "password", "12345678", "true", "not-needed"])
def test_placeholder_credential_is_left_in_text(monkeypatch, value):
    monkeypatch.setenv("DB_PASSWORD", value)
    assert redact_secrets(f"I forgot my {value}") == f"I forgot my {value}"


def test_request_is_redacted_only_while_credential_is_set(monkeypatch):
    request = EffectRequest("tool.call", "fetch", {"headers": ["Bearer tok-4410-unique"]})
    assert redact_secrets(request) is request
    monkeypatch.setenv("CRM_TOKEN", "tok-4410-unique")
    assert redact_secrets(request) == EffectRequest("tool.call", "fetch", {"headers": ["Bearer [redacted]"]})


def test_credential_names():
    credentials = ["SEARCH_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "MYSQL_PWD", "GH_TOKEN", "apiKey", "KEY_2"]
    others = ["MAX_TOKENS", "PWD", "TOKEN_URL", "SSH_AUTH_SOCK", "KEYBOARD", "SORT_KEY", "PASS_RATE", "API_KEY_FILE"]
    assert list(filter(is_credential_name, credentials + others)) == credentials
