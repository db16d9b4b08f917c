"""User-facing errors. Each has an exit code and is printed without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class WhipError(Exception):
    """Invalid usage or input. `message` names the location and the cause; `hint` suggests a fix."""

    exit_code = 2

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class Refused(WhipError):
    """A negative verdict, such as an untrusted version that may not start."""

    exit_code = 1


class Paused(WhipError):
    """A limit on model calls or spend was reached. Repeating the command resumes the work."""

    exit_code = 3


class BlockedError(WhipError):
    """An experiment cannot continue without executing an outward effect."""

    exit_code = 3


class Outage(WhipError):
    """A service that whip depends on is unavailable. This is not a verdict on the program."""

    exit_code = 4


class StoreError(Outage):
    """The store could not be read or written. All previously acknowledged writes are intact."""


class DiskFullError(StoreError):
    """A write to the store failed, most likely for lack of space."""


@contextmanager
def set_disk_full_hint(hint: str) -> Iterator[None]:
    """Replace the hint of a `DiskFullError` raised in the block or decorated function with `hint`."""
    try:
        yield
    except DiskFullError as error:
        error.hint = hint
        raise


def format_install_hint(extra: str) -> str:
    """Return the hint for installing the optional dependencies `extra`. whip is on no package index."""
    return f"in your clone of whip, run: pip install '.[{extra}]'"


def describe_exception(error: BaseException) -> str:
    """Return `str(error)`, or a placeholder if its `__str__` fails."""
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


def suggest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return a "did you mean" hint with the candidate closest to `name`, or None if none is close."""
    from difflib import get_close_matches

    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates)}
    matches = get_close_matches(name.lower(), by_lower_case, n=1)
    return f"did you mean `{by_lower_case[matches[0]]}`?" if matches else None
