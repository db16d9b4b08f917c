"""Aggregates a report's cases by tag and by expected value, and summarizes their cost and latency."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil, fsum

from msgspec import Struct

from whip.gate.decision import format_brief
from whip.gate.result import MarkCounts
from whip.gate.statistics import count_marks
from whip.report.html.view_model import ReportCase
from whip.schema.types import Json
from whip.scoring.builtin_gauges import BUILTIN_GAUGES

_MAX_DISTINCT_VALUES = 200
"""An expected field with more distinct values is treated as free text, and gets no groups."""


class CaseGroup(Struct, frozen=True):
    name: str
    key: str
    """The group's value in the page's filter."""
    old: MarkCounts
    new: MarkCounts
    worse: int


class Distribution(Struct, frozen=True):
    n: int
    median: float
    p95: float
    total: float


def get_labels(case: ReportCase) -> list[tuple[str, str]]:
    """Return the heading and the name of each group that `case` belongs to."""
    fields: dict[str, Json] = case.expected if isinstance(case.expected, dict) else {"": case.expected}
    values = [(name, value) for name, value in fields.items() if not isinstance(value, dict | list | None)]
    return [("tag", tag) for tag in case.tags] + [
        (f"expected {name}".strip(), format_brief(value)) for name, value in values
    ]


def build_groups(cases: Sequence[ReportCase]) -> tuple[dict[str, list[CaseGroup]], list[list[str]]]:
    """Return the groups of `cases` by heading, worst first, and the group keys of each case."""
    members = defaultdict[str, defaultdict[str, list[int]]](lambda: defaultdict(list))
    for index, case in enumerate(cases):
        for heading, name in dict.fromkeys(get_labels(case)):
            members[heading][name].append(index)
    groups, keys, count = dict[str, list[CaseGroup]](), [list[str]() for _ in cases], 0
    for heading, named in sorted(members.items(), key=lambda item: item[0] != "tag"):
        if heading != "tag" and len(named) > _MAX_DISTINCT_VALUES:
            continue
        for name, indexes in named.items():
            group_cases, key = [cases[index] for index in indexes], str(count := count + 1)
            old, new = (
                count_marks(case.old.mark for case in group_cases),
                count_marks(case.new.mark for case in group_cases),
            )
            worse = sum(case.is_regression for case in group_cases)
            groups.setdefault(heading, []).append(CaseGroup(name, key, old, new, worse))
            for index in indexes:
                keys[index].append(key)
        groups[heading].sort(key=lambda group: (-group.worse, group.new.passed / group.new.all, group.name))
    return groups, keys


def summarize_costs(cases: Sequence[ReportCase]) -> dict[str, tuple[Distribution, Distribution]]:
    """Return the old and new distribution of each nonzero `std.` gauge, over the `cases` that have both values."""
    costs = {}
    for gauge in BUILTIN_GAUGES:
        pairs = [(c.old.measures[gauge], c.new.measures[gauge]) for c in cases if _has_measure(c, gauge)]
        if any(old or new for old, new in pairs):
            costs[gauge] = _summarize_values([old for old, _ in pairs]), _summarize_values([new for _, new in pairs])
    return costs


def _has_measure(case: ReportCase, gauge: str) -> bool:
    return gauge in case.old.measures and gauge in case.new.measures


def _summarize_values(values: list[float]) -> Distribution:
    values.sort()
    median, p95 = (values[ceil(share * len(values)) - 1] for share in (0.5, 0.95))
    return Distribution(len(values), median, p95, fsum(values))
