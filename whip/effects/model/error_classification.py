"""Classifies a failed model request by its cause, which decides whether it is retried and whether it is scored."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from whip.effects.model.response import FailureCategory, RequestFailure
from whip.effects.outages import is_transient_status
from whip.schema.types import Json
from whip.schema.validation import render_value

_MAX_MESSAGE_LENGTH = 500

_CODES: dict[FailureCategory, str] = {
    "generation": "tool_use_failed json_validate_failed output_parse_failed",
    "quota": """insufficient_quota billing_error billing_hard_limit_reached billing_not_active
        enforced_spend_limit_reached contract_spend_limit_reached linked_organization_spend_limit_reached""",
    "request": """context_length_exceeded exceed_context_size_error string_above_max_length string_too_long
        request_too_large request_body_too_large_after_decoding request_json_values_limit_exceeded
        document_text_limit_exceeded invalid_prompt content_filter content_policy_violation moderation_blocked refusal
        bio_policy cyber_policy misalignment_policy_violation image_content_policy_violation invalid_image
        invalid_image_format invalid_base64_image invalid_image_url image_too_large image_too_small image_parse_error
        image_dimensions_too_large media_processing_failed media_download_failed""",
    "setup": """invalid_api_key model_not_found unknown_parameter unsupported_parameter unsupported_value
        invalid_json_schema data_residency_mismatch""",
    "transient": """rate_limit_exceeded ramp_limit_exceeded schema_compilation_rate_limit_exceeded request_body_timeout
        cmek_context_unavailable""",
}
_CATEGORY_BY_CODE = {code: category for category, codes in _CODES.items() for code in codes.split()}

# The patterns apply only to errors with no specific code, which many servers send.
_QUOTA_PATTERN = r"credit balance|api usage limits|spend limit"
_GENERATION_PATTERN = r"(failed to parse|error parsing) tool call|model produced (output|invalid)"  # llama.cpp, Ollama.
# Only a rejection that mentions the prompt is the program's failure. Any other could be a wrong setting, and scoring
# it against the program would refute a correct program.
_PROMPT_PATTERN = (
    r"context[ _](length|size|window)|too[ _](long|large)|too many (input )?tokens|maximum (model|prompt) length"
    r"|content[ _](filter|policy|management)|non-empty|non-whitespace|exceeds the maximum number of tokens"
)
_TOKEN_LIMIT_PATTERN = r"max_(completion_|output_)?tokens\W+((or|is) \S+ )*(is )?too large"


def classify_error(status: int, body: Json, headers: Mapping[str, str]) -> RequestFailure:
    """Classify an error response. `body` is already decoded and redacted. With `status` 200, it is an error object."""
    error = _get_error_fields(body)
    errors = [*_parse_upstream_error(error), error]  # The most specific first.
    message = ": ".join(_get_message(fields) for fields in reversed(errors))
    codes = [code for fields in errors for code in _list_codes(fields)]
    inner_status = error["code"] if status == 200 and type(error.get("code")) is int else status
    category = _classify_by_code(errors, codes) or _classify_by_status(inner_status, message[:2000].lower())
    should_retry = headers.get("x-should-retry")
    if category in ("transient", "setup") and should_retry in ("true", "false"):
        category = "transient" if should_retry == "true" else "setup"
    generated_text = errors[0].get("failed_generation")
    return RequestFailure(
        category,
        message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:_MAX_MESSAGE_LENGTH]}…",
        codes[0][:80] if codes else "error",
        status,
        _parse_retry_after(headers, errors[0]),
        generated_text=None if generated_text is None else render_value(generated_text),
    )


def _get_error_fields(body: Json) -> dict[str, Json]:
    body = body[0] if isinstance(body, list) and body else body
    error = (body.get("error") or body) if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error or "no message"}


def _parse_upstream_error(error: dict[str, Json]) -> list[dict[str, Json]]:
    """Return the provider's own error, which OpenRouter wraps in `metadata.raw`, as a list of at most one."""
    match error:
        case {"metadata": {"raw": raw}} if raw:
            with suppress(msgspec.DecodeError, RecursionError):
                raw = msgspec.json.decode(raw) if isinstance(raw, str) else raw
            return [_get_error_fields(raw)]
    return []


def _get_message(error: dict[str, Json]) -> str:
    return " ".join(render_value(error.get("message") or error.get("detail") or error or "no message").split())


def _list_codes(error: dict[str, Json]) -> list[str]:
    """Return the codes of `error`, the most specific first."""
    codes = [
        nested.get(key)
        for parent, key in (("details", "error_code"), ("metadata", "error_type"))
        if isinstance(nested := error.get(parent), dict)
    ]
    codes += [error.get(key) for key in ("code", "type", "status")]
    return [code for code in codes if isinstance(code, str) and code]


def _list_details(error: dict[str, Json], key: str) -> Iterator[Json]:
    """Yield the value of `key` in each `google.rpc` detail of `error`."""
    if isinstance(details := error.get("details"), list):
        yield from (detail[key] for detail in details if isinstance(detail, dict) and key in detail)


def _classify_by_code(errors: list[dict[str, Json]], codes: list[str]) -> FailureCategory | None:
    if category := next(filter(None, map(_CATEGORY_BY_CODE.get, codes)), None):
        return category
    if any("PerDay" in render_value(violations) for violations in _list_details(errors[0], "violations")):
        return "quota"  # Gemini sends a `retryDelay` of seconds for a daily quota too.
    match errors[-1]:
        case {"metadata": {"flagged_input": _}}:  # OpenRouter's moderation, with status 403.
            return "request"
    return None


def _classify_by_status(status: int, message: str) -> FailureCategory:
    if re.search(_GENERATION_PATTERN, message):
        return "generation"
    if status == 402 or (status < 500 and re.search(_QUOTA_PATTERN, message)):
        return "quota"
    mentions_prompt = re.search(_PROMPT_PATTERN, message) and not re.search(_TOKEN_LIMIT_PATTERN, message)
    if status == 413 or (status in (400, 422) and mentions_prompt):
        return "request"
    return "transient" if status in (200, 409, 425) or is_transient_status(status) else "setup"


def _parse_retry_after(headers: Mapping[str, str], error: dict[str, Json]) -> float | None:
    delays = [(headers.get("retry-after-ms", ""), 1000), (headers.get("retry-after", ""), 1)]
    delays += [(str(delay).removesuffix("s"), 1) for delay in _list_details(error, "retryDelay")]
    for delay, per_second in delays:
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", delay):
            return float(delay) / per_second
    if "retry-after" in headers:
        from email.utils import parsedate_to_datetime

        with suppress(ValueError, OverflowError):
            return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
