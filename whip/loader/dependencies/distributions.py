"""Finds the versions of the installed distributions behind a module.

Results are cached for the life of the process, as the imported code is.
"""

import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata

_OPTIONAL_REQUIREMENT = re.compile(r";.*\bextra\b")


@cache
def get_versions(module: str) -> dict[str, str]:
    """Return the version of each distribution that provides the top-level `module`, and of their requirements."""
    versions: dict[str, str] = {}
    pending = [module] if _read_distribution(module) else list(_map_modules_to_distributions().get(module, ()))
    while pending:
        name = re.sub(r"[-_.]+", "-", pending.pop()).lower()
        if name not in versions and (distribution := _read_distribution(name)):
            versions[name], requirements = distribution
            pending += requirements
    return versions


@cache
def _read_distribution(name: str) -> tuple[str, list[str]] | None:
    """Return the version of the distribution `name` and the names that it requires, or None if it is not installed."""
    try:
        fields = metadata.metadata(name)
    except metadata.PackageNotFoundError, FileNotFoundError:
        return None
    required = (text for text in fields.get_all("Requires-Dist", []) if not _OPTIONAL_REQUIREMENT.search(text))
    return fields.get("Version", ""), [match[0] for text in required if (match := re.match(r"[\w.-]+", text))]


@cache
def _map_modules_to_distributions() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
