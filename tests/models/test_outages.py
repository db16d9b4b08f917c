"""Classification of the exceptions that real clients raise, against a loopback server."""

import urllib.request

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests

from tests.support.model_server import Disconnect, ErrorResponse, Hang, ModelServer
from whip.effects.outages import is_outage

BODY = {"model": "mock", "max_tokens": 1, "messages": []}


def post_with_urllib(url, timeout):
    try:
        urllib.request.urlopen(url, b'{"model": "mock"}', timeout).close()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def post_with_httpx(module, url, timeout):
    module.post(url, json=BODY, timeout=timeout, verify=False).raise_for_status()


def post_with_sdk(client_class, url, timeout):
    with client_class(base_url=url, api_key="none", max_retries=0, http_client=httpx2.Client(verify=False)) as client:
        client.post("/", body=BODY, cast_to=object, options={"timeout": timeout})


CLIENTS = {
    "urllib": post_with_urllib,
    "requests": lambda url, timeout: requests.post(url, json=BODY, timeout=timeout).raise_for_status(),
    "httpx": lambda url, timeout: post_with_httpx(httpx, url, timeout),
    "httpx2": lambda url, timeout: post_with_httpx(httpx2, url, timeout),
    "openai": lambda url, timeout: post_with_sdk(openai.OpenAI, url, timeout),
    "anthropic": lambda url, timeout: post_with_sdk(anthropic.Anthropic, url, timeout),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_connection_errors_timeouts_429_and_5xx_are_outages(client):
    def classify_request(timeout=30):
        try:
            CLIENTS[client](server.base_url(), timeout)
        except Exception as error:
            return is_outage(error)

    with ModelServer() as server:
        server.queue_replies(*map(ErrorResponse, (429, 500, 503, 400, 404)), Disconnect(), Hang())
        assert [classify_request() for _ in range(6)] == [True, True, True, False, False, True]
        assert classify_request(timeout=0.02) is True
    assert classify_request() is True


def build_chained_error(attribute):
    error = RuntimeError("lookup failed")
    setattr(error, attribute, ConnectionRefusedError())
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (build_chained_error("__cause__"), True),
        (build_chained_error("__context__"), False),
        (ExceptionGroup("", [TimeoutError(), build_chained_error("__cause__")]), True),
        (ExceptionGroup("", [TimeoutError(), KeyError()]), False),
        (FileNotFoundError(), False),
        (requests.exceptions.MissingSchema(), False),
    ],
)
def test_outage_is_found_through_causes_only(error, expected):
    assert is_outage(error) is expected
