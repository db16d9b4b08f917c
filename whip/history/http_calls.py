"""The recorded form of HTTP requests that users' code makes inside a run. It never holds a credential.

A request to a model's API is a `model.call` effect:

    target    the API, one of `CapturedApi`
    provider  the model id that the code asked for. `--model` does not change the request; see `usage.model`.
    args      {"url": ..., "body": the JSON request body}, and "headers" if the request opts into a beta feature

Any other request is an `http.request` effect:

    target    "METHOD URL", without the query
    args      "query" and "headers" if there are any, and the content as "body" (JSON), "text", "form" or "base64"

The value of either is a `RecordedResponse`. A response with an error is a failure that has the response in
`fields["response"]`. The model calls of a tool are not effects of their own: they are the `calls` of its outcome.
"""

from typing import Literal, NotRequired, TypedDict

from whip.history.effects import EffectRequest, Outcome
from whip.schema.types import Json

type CapturedApi = Literal["chat", "responses", "messages", "gemini", "embeddings"]

OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class StreamEvent(TypedDict):
    """A server-sent event. `data` is decoded if it is a JSON object."""

    event: NotRequired[str]
    data: Json


class RecordedResponse(TypedDict):
    status: int
    headers: dict[str, str]
    body: NotRequired[Json]
    """The JSON content. For a model's stream, the body that the API would have returned without streaming."""
    text: NotRequired[str]
    base64: NotRequired[str]
    events: NotRequired[list[StreamEvent]]
    """The events of a stream. Each text delta of a model is replaced by its length."""
    deltas: NotRequired[dict[str, str]]
    """The concatenated deltas of each text in the stream, so that redaction finds values that span events."""
    is_partial: NotRequired[bool]
    """Whether the application closed the stream before its end."""


def get_response(outcome: Outcome) -> RecordedResponse | None:
    """Return the response in the `outcome` of a `model.call` or an `http.request`, or None if none arrived."""
    response: RecordedResponse | None = outcome.failure.fields.get("response") if outcome.failure else outcome.value
    return response


def get_output_limit(body: dict[str, Json]) -> int | None:
    """Return the limit on output tokens in the request `body` of a `model.call`, if it has one."""
    limits = [*map(body.get, OUTPUT_LIMIT_FIELDS), (body.get("generationConfig") or {}).get("maxOutputTokens")]
    return next((limit for limit in limits if type(limit) is int and limit > 0), None)


def is_partial_stream(request: EffectRequest, outcome: Outcome | None) -> bool:
    """Return whether `outcome` is a stream that the application closed before its end."""
    value = outcome.value if outcome and request.kind in ("model.call", "http.request") else None
    return isinstance(value, dict) and bool(value.get("is_partial"))
