"""The finding format that all checks report in. A gate passes if no finding is an error."""

import hashlib
from typing import Literal

import msgspec
from msgspec import Struct

from whip.schema.types import Json

type Severity = Literal["error", "warning", "info"]
type Route = Literal["local", "upstream"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
UNVERIFIED = "unverified:"
"""The rule prefix of a finding whose check could not run."""
NET_LOSS, UNSCORED_CHANGE = f"{UNVERIFIED}regression", f"{UNVERIFIED}unscored"
OUTWARD_DROPPED = f"{UNVERIFIED}outward-dropped"


def compute_fingerprint(*parts: str) -> str:
    return hashlib.sha1("|".join(parts).encode(errors="replace"), usedforsecurity=False).hexdigest()[:12]


class Finding(Struct, frozen=True):
    check_id: str
    severity: Severity
    file: str
    line: int
    rule: str
    evidence: str
    route_to: Route = "local"
    follow_up: bool = False
    extra: dict[str, Json] = {}
    """Additional keys from a user's check. `to_json` puts them at the top level."""

    @property
    def fingerprint(self) -> str:
        """A hash that excludes `line`, so that it is stable when text moves."""
        return compute_fingerprint(self.check_id, self.file, self.rule)

    @property
    def unverified(self) -> bool:
        return self.rule.startswith(UNVERIFIED)

    @property
    def is_undecided(self) -> bool:
        """Whether it is a possible regression that more pins or labels would decide, and that a person may accept."""
        prefixes = (f"{NET_LOSS}:", f"{OUTWARD_DROPPED}:")
        return self.check_id == "gauges" and (self.rule == UNSCORED_CHANGE or self.rule.startswith(prefixes))

    def to_json(self) -> dict[str, Json]:
        known = {key: getattr(self, key) for key in KEYS}
        return known | {key: value for key, value in self.extra.items() if key not in known}

    @staticmethod
    def from_json(data: dict[str, Json]) -> Finding:
        """Build a finding from `data`, ignoring its `fingerprint`. Raise `msgspec.ValidationError` if it is invalid."""
        extra = {key: value for key, value in data.items() if key not in KEYS}
        return msgspec.convert(data | {"extra": extra}, Finding)


KEYS = ("check_id", "severity", "file", "line", "rule", "evidence", "route_to", "fingerprint", "follow_up")
