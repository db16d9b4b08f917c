"""What a Python workflow calls for marks, waits, the time and random values, so that a re-execution agrees with it.

Outside a workflow's body, each of them but `wait_for_signal` does what its ordinary counterpart does.
"""

from typing import TYPE_CHECKING, Any, overload

from whip.errors import WhipError
from whip.scope import Scope, current_scope

if TYPE_CHECKING:
    from collections.abc import Awaitable, Generator
    from datetime import datetime, timedelta
    from uuid import UUID

    from typing_extensions import TypeForm

    class _SignalData[T](Awaitable[T], Any):  # type: ignore[misc]
        """`T` when awaited. A type checker cannot tell that a caller is sync, so any other use is unchecked."""

        def __await__(self) -> Generator[Any, None, T]: ...


_NO_SCOPE = Scope()


def _get_scope() -> Scope:
    return current_scope.get() or _NO_SCOPE


def mark(name: str) -> None:
    """Record the mark `name`, a point at which the run can be pinned."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 200):
        raise WhipError(f"the name of a mark must be printable text of 1 to 200 characters, got {name!r}")
    _get_scope().record_mark(name)


def sleep(duration: float | timedelta | str) -> Any:
    """Wait for `duration`: seconds, a `timedelta` or text such as "2h". In async code, await the result.

    The timer is durable, and a run that only waits needs no process.
    """
    return _get_scope().sleep(_to_seconds(duration))


@overload
def wait_for_signal(name: str, *, timeout: float | timedelta | str | None = None) -> Any: ...


@overload
def wait_for_signal[T](
    name: str, type: TypeForm[T], *, timeout: float | timedelta | str | None = None
) -> _SignalData[T]: ...


def wait_for_signal(name: str, type: Any = Any, *, timeout: float | timedelta | str | None = None) -> Any:
    """Return the data of the next signal `name`, converted to `type`. In async code, await the result.

    Raise `TimeoutError` if none has arrived after `timeout`, which is given as for `sleep`.
    """
    return _get_scope().wait_for_signal(name, type, None if timeout is None else _to_seconds(timeout))


def now() -> datetime:
    """Return the time, in UTC, of the last outcome that the workflow has received, or else of its start."""
    from datetime import UTC, datetime, timedelta

    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=_get_scope().get_time_micros())


def uuid4() -> UUID:
    """Return a random UUID, which is the same in every re-execution and regeneration of the run."""
    from uuid import UUID

    return UUID(int=_get_scope().get_generator("uuid4").getrandbits(128), version=4)


def random() -> float:
    """Return a random number in [0, 1), which is the same in every re-execution and regeneration of the run."""
    return _get_scope().get_generator("random").random()


def _to_seconds(duration: float | timedelta | str) -> float:
    if isinstance(duration, str):
        from whip.schema.validation import parse_duration

        return parse_duration(duration) / 1000
    seconds = duration.total_seconds() if hasattr(duration, "total_seconds") else duration
    if not isinstance(seconds, int | float) or seconds != seconds:
        raise WhipError(f'expected seconds, a timedelta or a duration such as "30s", got {duration!r}')
    return seconds
