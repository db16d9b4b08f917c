"""whip: an event-sourced workflow runtime in which every run is already a test case.

Users' tools import this package, so its exports are imported lazily.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whip import judges
    from whip.api.project import Project
    from whip.decorators import Context, gauge, judge, tool, workflow
    from whip.errors import Outage, Paused, Refused, WhipError
    from whip.primitives import mark, now, random, sleep, uuid4, wait_for_signal

__all__ = [
    "Context",
    "Outage",
    "Paused",
    "Project",
    "Refused",
    "WhipError",
    "gauge",
    "judge",
    "judges",
    "mark",
    "now",
    "random",
    "sleep",
    "tool",
    "uuid4",
    "wait_for_signal",
    "workflow",
]

_MODULE_BY_EXPORT = {
    "Project": "whip.api.project",
    **dict.fromkeys(("Context", "gauge", "judge", "tool", "workflow"), "whip.decorators"),
    **dict.fromkeys(("mark", "now", "random", "sleep", "uuid4", "wait_for_signal"), "whip.primitives"),
    **dict.fromkeys(("Outage", "Paused", "Refused", "WhipError"), "whip.errors"),
}


def __getattr__(name: str) -> Any:
    if name == "judges":
        return import_module("whip.judges")
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'whip' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
