"""Parameter types, defaults and argument validation that the services share."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from whip.errors import WhipError

type ProgramPath = str | Path | None
"""A path relative to the project. None means the `program` of `whip.toml`."""
type ModelSwaps = str | Sequence[str] | None
"""Model overrides in the format of `--model`: "B" or "A=B"."""
type Progress = Callable[[int, int], None]
"""A callback that receives the completed count and the total count."""
type Since = str | timedelta | datetime | None
"""A point in time: an age such as "7d", or a date or time."""

DEFAULT_CONCURRENCY = 16


def require_positive(name: str, value: int) -> int:
    """Return `value` if it is a positive integer, or raise an error that names the parameter `name`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise WhipError(f"`{name}` must be a whole number from 1 up, not {value!r}")
    return value


def to_tuple(value: str | Iterable[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def to_json_value(value: Any) -> Any:
    """Convert `value`, which may contain dataclasses, Structs and pydantic models, to built-in JSON types."""
    import msgspec

    from whip.loader.result_conversion import to_plain

    try:
        return to_plain(value)
    except (TypeError, RecursionError, msgspec.MsgspecError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise WhipError(f"the value cannot be stored as JSON: {cause}") from None


def parse_since(since: Since) -> int | None:
    """Convert `since` to microseconds since the epoch."""
    from whip.runtime.clock import get_time_micros
    from whip.schema.validation import InvalidValueError, parse_duration

    if since is None:
        return None
    if isinstance(since, timedelta):
        return max(get_time_micros() - since // timedelta(microseconds=1), 0)
    try:
        moment = since if isinstance(since, datetime) else datetime.fromisoformat(since)
        return int(moment.timestamp() * 1e6)
    except ValueError, OverflowError:
        try:
            return max(get_time_micros() - parse_duration(str(since)) * 1000, 0)
        except InvalidValueError:
            raise WhipError(f"{since!r} is neither a duration nor a date", "write 7d, 12h or 2027-01-31") from None
