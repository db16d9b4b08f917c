"""The key from which surrogates are derived. It is in the environment or in the store, never in the repository."""

import os

from whip.errors import WhipError
from whip.store.backends.base import Database

KEY_VARIABLE = "WHIP_REDACTION_KEY"
_MIN_KEY_LENGTH = 16


def list_redaction_keys(db: Database) -> list[bytes]:
    """Return the key in `KEY_VARIABLE` and the key in `db`, if they exist."""
    configured = os.environ.get(KEY_VARIABLE, "").strip()
    if 0 < len(configured) < _MIN_KEY_LENGTH:
        raise WhipError(f"{KEY_VARIABLE} must have at least {_MIN_KEY_LENGTH} characters", "use `openssl rand -hex 32`")
    stored = [value for (value,) in db.query("SELECT value FROM meta WHERE name = 'redaction_key'")]
    return [os.fsencode(key) for key in (configured, *stored) if key]


def load_redaction_key(db: Database) -> bytes:
    """Return the key for new surrogates. If there is none, generate one and store it in `db`."""
    if not list_redaction_keys(db):
        db.execute("INSERT INTO meta VALUES ('redaction_key', ?) ON CONFLICT DO NOTHING", (os.urandom(32).hex(),))
    return list_redaction_keys(db)[0]
