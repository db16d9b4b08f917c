import sys
import tomllib
from types import SimpleNamespace

import pytest

from whip.config.models import CHAT_ONLY_PARAMS, FIXTURE, Price, parse_model_settings
from whip.config.redaction import redact_text
from whip.effects.model.registry import ModelRegistry
from whip.errors import WhipError

KEY = "sk-canary-0123456789abcdef"


def parse_settings(text="", api="openai"):
    return parse_model_settings("default", {"api": api, "model": "m", **tomllib.loads(text)})


@pytest.mark.parametrize(
    "text",
    ["params = { temperature = 0, top_p = 1 }", "temperature = 0\n[settings]\ntop_p = 1", "top_p = 1\ntemperature = 0"],
)
def test_api_parameter_is_equivalent_in_every_table(text):
    assert parse_settings(text).params == {"temperature": 0, "top_p": 1}
    assert parse_settings(text).compute_digest() == parse_settings("temperature = 0\ntop_p = 1").compute_digest()


@pytest.mark.parametrize(
    "key",
    [
        "seed",
        "stop",
        "top_k",
        "min_p",
        "logit_bias",
        "reasoning_effort",
        "thinking",
        "output_config",
        "service_tier",
        "prompt_cache_key",
        "metadata",
        "frequency_penalty",
        "presence_penalty",
        "repeat_penalty",
        "stop_sequences",
        "tool_choice",
        "user",
        "verbosity",
        "store",
    ],
)
def test_common_api_parameters_are_not_reported_as_typos(key):
    assert parse_settings(f"{key} = 1").params == {key: 1}


@pytest.mark.parametrize(
    "text", ["retries = 9", "concurrency = 2", "rpm = 5", "price = 0", 'api_key_env = "K"', 'timeout = "30s"']
)
def test_digest_ignores_operational_settings(text):
    assert parse_settings(text).compute_digest() == parse_settings().compute_digest()


def test_digest_covers_settings_that_affect_answers():
    edits = ['model = "n"', 'api = "anthropic"', 'base_url = "http://127.0.0.1:1"', "max_tokens = 9", "seed = 1", ""]
    edits += ['structured_output = "prompt"', 'headers = { x-beta = "1" }']
    assert len({FIXTURE.compute_digest(), *(parse_settings(text).compute_digest() for text in edits)}) == len(edits) + 1


@pytest.mark.parametrize(
    "price", ["input = 1, output = 2", "input_mtok = 1.0, output_mtok = 2", "input_per_million = 1, completion = 2"]
)
def test_price_is_dollars_per_million_tokens(price):
    assert parse_settings(f"price = {{ {price} }}").price == Price(1, 2)


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("", "max_output_tokens"),
        ('wire_api = "chat"', "max_completion_tokens"),
        ('base_url = "https://team.openai.azure.com/openai/v1"', "max_completion_tokens"),
        ('base_url = "http://vllm.westus.cloudapp.azure.com/v1"', "max_tokens"),
        ('base_url = "http://localhost:11434/v1"', "max_tokens"),
        ('base_url = "http://localhost:11434/v1"\nmax_completion_tokens = 5', "max_completion_tokens"),
        ('max_tokens_field = "max_tokens"', "max_tokens"),
        ('api = "anthropic"', "max_tokens"),
    ],
)
def test_token_limit_field_matches_endpoint(text, field):
    assert parse_settings(text).token_limit_field == field


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('api = "opnai"', '"anthropic" or "fixture"'),
        ('model = ""', "`model` is missing"),
        ("retrys = 2", "did you mean `retries`?"),
        ("temprature = 0", "did you mean `temperature`?"),
        ("retries = -1", "retries"),
        ("concurrency = 0", "concurrency"),
        ("rpm = nan", "rpm"),
        ('timeout = "soon"', "timeout"),
        ("price = 3", "per million tokens"),
        ("price = { input = 1 }", "output"),
        ("stream = true", "`stream` cannot be passed on"),
        ('api = "anthropic"\ntemperature = 0', "rejects every request that sets `temperature`"),
        ('api = "anthropic"\nparams = { top_p = 1 }', "sets `top_p`"),
        ('api = "anthropic"\nmodel = "claude-x"\nbase_url = "http://127.0.0.1:1"\ntop_k = 1', "sets `top_k`"),
        ('api = "anthropic"\nwire_api = "chat"', "`wire_api` applies only"),
        ('wire_api = "responses"\nseed = 1', "the Responses API has no `seed`"),
        ('instructions = "Be brief."', "`instructions` cannot be passed on"),
        ('reasoning = "low"', "`reasoning` must be a table"),
        ('base_url = "localhost:8080"', "http or https"),
        ('base_url = "http://localhost:port"', "http or https"),
        ('headers = { x = "a\\nb" }', "one line"),
        (f'api_key = "{KEY}"', "api_key_env"),
        (f'api_key_env = "{KEY}"', "not its value"),
        (f'headers = {{ Authorization = "Bearer {KEY}" }}', "api_key_env"),
        (f'base_url = "http://me:{KEY}@localhost"', "no password"),
    ],
)
def test_invalid_table_error_names_table_and_omits_key(text, expected_message):
    with pytest.raises(WhipError, match=r"^\[models.default\]") as caught:
        parse_settings(text)
    assert expected_message in str(caught.value)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(("api", "variable"), [("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY")])
def test_hosted_model_requires_valid_key(api, variable, monkeypatch):
    models = ModelRegistry(SimpleNamespace(models={}))
    with pytest.raises(WhipError, match=f"{variable}, which is not set"):
        models.check_ready(parse_settings(api=api))
    monkeypatch.setenv(variable, f"{KEY}\nsecond line")
    with pytest.raises(WhipError, match="line break"):
        models.check_ready(parse_settings(api=api))


def test_missing_sdk_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(WhipError, match=r"clone of whip, run: pip install '\.\[anthropic\]'"):
        ModelRegistry(SimpleNamespace(models={})).check_ready(parse_settings(api="anthropic"))


@pytest.mark.parametrize(
    ("text", "wire_api"),
    [
        ("", "responses"),
        ('reasoning_effort = "low"\ntemperature = 1', "responses"),
        ('base_url = "https://eu.api.openai.com/v1"', "responses"),
        ('base_url = "http://127.0.0.1:1/v1/responses"', "responses"),
        ("seed = 1", "chat"),
        ("max_tokens = 5", "chat"),
        ('wire_api = "chat"', "chat"),
        ('base_url = "http://127.0.0.1:1/v1"', "chat"),
    ],
)
def test_responses_api_is_default_at_openai_unless_a_setting_needs_chat(text, wire_api):
    assert parse_settings(text).request_api == wire_api


def test_wire_api_changes_digest_only_if_it_differs_from_default():
    assert parse_settings().compute_digest() == "596cf09fa54a2ea7"  # As in format 1 receipts.
    assert parse_settings('wire_api = "responses"').compute_digest() == parse_settings().compute_digest()
    assert parse_settings('wire_api = "chat"').compute_digest() != parse_settings().compute_digest()


def test_chat_only_parameters_match_the_sdk():
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    converted = {
        "messages",
        "n",
        "response_format",
        "max_tokens",
        "max_completion_tokens",
        "reasoning_effort",
        "verbosity",
    }
    chat_only = CompletionCreateParamsBase.__annotations__.keys() - ResponseCreateParamsBase.__annotations__.keys()
    assert chat_only - converted == CHAT_ONLY_PARAMS


def test_local_model_on_the_messages_api_accepts_temperature():
    assert parse_settings('base_url = "http://127.0.0.1:1"\ntemperature = 0', "anthropic").params == {"temperature": 0}


def test_base_url_overrides_environment_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert parse_settings().url == "http://127.0.0.1:1/v1"
    assert parse_settings('base_url = "http://127.0.0.1:2/v1/"').url == "http://127.0.0.1:2/v1"


def test_redact_removes_keys_and_keeps_placeholder_values(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("LONGER", f"{KEY}-and-more ")
    monkeypatch.setenv("LOCAL", "ollama")
    project = SimpleNamespace(
        models={name: parse_settings(f'api_key_env = "{name}"') for name in ("LONGER", "LOCAL", "NO")}
    )
    assert redact_text(f"{KEY}-and-more, {KEY}, ollama", project) == "[redacted], [redacted], ollama"
