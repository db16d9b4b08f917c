"""Reads environment variables and `.env` files as dependencies, without credentials."""

import os
import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from whip.config.redaction import is_credential_name

# Variables that describe the login session or the interpreter. Libraries read them, and they differ between shells.
_SESSION_VARIABLE = re.compile(
    r"_|CI|COLORTERM|COLUMNS|EDITOR|(FORCE|NO)_COLOR|HOME|HOSTNAME|LANG|LANGUAGE|LINES|LOGNAME|MAIL|(OLD)?PWD|PAGER"
    r"|PATH|SHELL|SHLVL|TE?MP|TERM|TMPDIR|USER|USERNAME|VIRTUAL_ENV|(LC_|PYTEST_|PYTHON|SSH_|WHIP_|XDG_).*"
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*):[^/\s]*@")
_DOTENV_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*("(?:\\.|[^"\\])*"|'[^']*'|.*)""")


class _Assignment(NamedTuple):
    original: str | None
    value: str
    owner: object


_assignments: dict[str, _Assignment] = {}


@lru_cache(maxsize=4096)
def is_tracked_variable(name: str, is_read_directly: bool) -> bool:
    """Return whether a read of the environment variable `name` is recorded as a dependency.

    A credential never is. A variable that matches `_SESSION_VARIABLE` is only if project code reads it directly.
    """
    return not is_credential_name(name) and (is_read_directly or not _SESSION_VARIABLE.fullmatch(name))


def get_inherited_value(name: str) -> str | None:
    """Return the value that the environment variable `name` had before project code, such as `load_dotenv`, set it.

    The password of a URL in the value is removed.
    """
    value = _get_original_value(name)
    return _URL_PASSWORD.sub(r"\1@", value) if value and "@" in value else value


def record_assignment(name: str, value: str, owner: object) -> None:
    """Record that project code of `owner` is about to set the variable `name` to `value`."""
    _assignments[name] = _Assignment(_get_original_value(name), value, owner)


def forget_assignment(name: str) -> None:
    _assignments.pop(name, None)


def revert_assignments(owner: object) -> None:
    """Restore the variables that project code of `owner` has set."""
    for name, assignment in _assignments.copy().items():
        if assignment.owner is owner and os.environ.get(name) == _assignments.pop(name).value:
            if assignment.original is None:
                del os.environ[name]
            else:
                os.environ[name] = assignment.original


def select_named_variables(words: Collection[str]) -> dict[str, str]:
    """Return the environment variables whose upper-case name, or a prefix of it such as `APP_`, is in `words`."""
    values = {}
    for name in list(os.environ):
        prefixes = (name[: match.end()] for match in re.finditer(r"\w_", name))
        is_named = any(word.upper() in words for word in (name, *prefixes))
        if is_named and is_tracked_variable(name, False) and (value := get_inherited_value(name)) is not None:
            values[name] = value
    return values


def is_dotenv_name(name: str) -> bool:
    return f"{name}.".startswith(".env.") or name.endswith(".env")


def read_dotenv_values(path: str) -> dict[str, str]:
    assignments = _DOTENV_ASSIGNMENT.findall(Path(path).read_text(encoding="utf-8-sig", errors="replace"))
    return {name: _URL_PASSWORD.sub(r"\1@", value) for name, value in assignments if not is_credential_name(name)}


def _get_original_value(name: str) -> str | None:
    value, assignment = os.environ.get(name), _assignments.get(name)
    return assignment.original if assignment and assignment.value == value else value
