"""Separates the password from the rest of a postgresql:// URL, so that the rest can be displayed.

libpq would parse a misplaced password, or the part after an unescaped `@` or `/`, as a host or a database and quote it
in its errors. An ambiguous URL is therefore rejected, and never quoted.
"""

import re
from typing import NamedTuple

from whip.errors import WhipError

_HOST = r"(\[[^\]]*\]|[^\s:/,?&;=\[]*)(:\d*)?"
_LOCATION = rf"{_HOST}(,{_HOST})*(/[^\s:/?&;=]*)?"


class PostgresUrl(NamedTuple):
    user: str
    password: str
    location: str
    """Hosts and database."""
    query: str
    """Includes the leading `?`. It may also contain a password."""


def parse_postgres_url(url: str) -> PostgresUrl:
    """Split `url` into its parts, percent-decoding the user and the password. Raise if it is ambiguous."""
    from urllib.parse import unquote

    remainder = url.partition("://")[2]
    for end in (*(match.start() for match in re.finditer(r"\?(\w+=|$)", remainder)), len(remainder)):
        credentials, _, location = remainder[:end].rpartition("@")
        user, _, password = credentials.partition(":")
        parameters = [pair.partition("=") for pair in remainder[end + 1 :].split("&")]
        public_values = [unquote(value) for name, _, value in parameters if not name.lower().endswith("password")]
        if (
            re.fullmatch(_LOCATION, location)
            and not re.search(r"[:/]", unquote(user))
            and not any(re.search(r"(?i)password=|@.*/", value) for value in public_values)
            and not re.search(r"(?i)[?&;]\w*password=", password)
        ):
            return PostgresUrl(unquote(user), unquote(password), location, remainder[end:])
    raise build_invalid_url_error()


def build_invalid_url_error() -> WhipError:
    hint = "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode special characters"
    return WhipError("the store's postgresql:// URL cannot be read", hint)
