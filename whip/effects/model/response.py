"""The result of one model request, in an API-independent form."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from whip.schema.types import Json

type Count = Annotated[int, Meta(ge=0, le=2**53)]
type ResponseStatus = Literal["done", "refusal", "truncated", "invalid_output", "aborted"]
"""Why generation ended. "aborted" is the server's failure; the others are results of the request."""
type FailureCategory = Literal["transient", "request", "generation", "quota", "setup"]
"""The cause of an error. "request" (the prompt) and "generation" (the model's output) are the program's failures."""


class TokenCounts(Struct, frozen=True):
    input: int | None = None  # Includes cached tokens.
    output: int | None = None  # Includes reasoning tokens.
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # The part of `cache_write` that is kept for an hour, which costs more.
    service_tier: str | None = None
    speed: str | None = None


class ModelResponse(Struct, frozen=True):
    status: ResponseStatus
    text: str | None  # As received, with any inline reasoning.
    tokens: TokenCounts
    explanation: str = ""  # The server's explanation, if `status` is not "done".
    calls: list[Json] = []
    echo: Json = None  # Data that the next request must repeat, keyed by API name.
    served_model: str = ""  # The model id that the server reported, which can differ from the requested alias.


class RequestFailure(Struct, frozen=True):
    category: FailureCategory
    message: str
    error_class: str
    http_status: int | None = None
    retry_after: float | None = None  # Seconds.
    maybe_billed: bool = False
    tokens: TokenCounts = TokenCounts()
    generated_text: str | None = None  # The rejected output, if `category` is "generation".

    def __str__(self) -> str:
        status = f"HTTP {self.http_status} " if self.http_status else ""
        return f"{status}{self.error_class}: {self.message}"
