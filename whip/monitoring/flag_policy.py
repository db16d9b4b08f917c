"""Builds flags, and decides which flag classes to retire. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct, structs

from whip.gate.findings import compute_fingerprint
from whip.history.run_tree import RunTree
from whip.scoring.gauge_set import GaugeSet
from whip.scoring.readings import Reading, Scale
from whip.store.backends.base import Statement
from whip.store.tables.flags import Flag, FlagClass, raise_flag

ID_PREFIX = "flg_"
_MAX_EVIDENCE_LENGTH = 300


def build_flag(
    kind: Literal["reading", "drift", "claim"], workflow: str, gauge: str, rule: str, key: str, at: int, evidence: str
) -> Flag:
    """Build a flag. Its id is a hash of its class and `key`, so raising the same flag twice has no effect."""
    class_id = compute_fingerprint(workflow, gauge, rule)
    name = ID_PREFIX + compute_fingerprint(class_id, key)
    return Flag(class_id, name, kind, workflow, gauge, rule, at, evidence[:_MAX_EVIDENCE_LENGTH])


def build_reading_flag(gauge_set: GaugeSet, gauge: str, run_tree: RunTree, reading: Reading) -> Flag:
    state, scale, score = run_tree.state, gauge_set.scales[gauge], reading.score
    evidence = reading.reason or ("the judge failed it" if score is None else f"it scored {score:g}")
    rule = gauge_set.gauges[gauge].on or ""
    flag = build_flag("reading", state.start.workflow, gauge, rule, run_tree.run, state.started_at, evidence)
    flag.run, flag.examiner = run_tree.run, hash_failure_criteria(gauge_set.ids[gauge], scale)
    return flag


def build_raise_statements(flags: Iterable[Flag], exclude: Sequence[str]) -> list[Statement]:
    return [
        raise_flag(f)
        for f in flags
        if not (exclude and match_exclusions(exclude, f.class_id, f.workflow, f.gauge, f.rule))
    ]


def hash_failure_criteria(judge: str, scale: Scale) -> str:
    """Hash the `judge` id and the parts of the bar that decide whether one reading fails, but not its required rate."""
    bar = scale.bar
    criteria = bar and (bar.statistic, bar.direction, bar.field, bar.threshold if bar.statistic == "quantile" else None)
    return compute_fingerprint(judge, repr(criteria))


def match_exclusions(patterns: Iterable[str], class_id: str, workflow: str, gauge: str, rule: str) -> list[str]:
    """Return the `[flags] exclude` globs in `patterns` that match the flag class."""
    names = {class_id, gauge, rule, f"{gauge}:{rule}", f"{workflow}.{gauge}", f"{workflow}.{gauge}:{rule}"} - {""}
    return [pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)]


def mark_closed(flags: Iterable[Flag], by: Literal["hand", "reconcile"], reason: str, at: int) -> list[Flag]:
    return [structs.replace(flag, closed_at=at, closed_by=by, reason=reason) for flag in flags]


class Fix(Struct, frozen=True):
    """An exclusion or release that may have fixed a class of flags (failures seen in live runs).

    The counts are of the flags raised and the live runs started after `applied_at`.
    """

    kind: Literal["exclusion", "release"]
    name: str
    """The exclusion glob, or a prefix of the released version."""
    applied_at: int
    new_flag_count: int
    """Includes closed flags: closing a flag manually does not undo its recurrence."""
    live_run_count: int


class Recheck(Struct, frozen=True):
    """The result of regenerating a class's flagged runs under the current release."""

    runs: int
    passed: int
    failure: str = ""
    """Why the first run that did not pass failed or could not be regenerated."""


class FlagDecision(Struct, frozen=True):
    id: str
    kind: str
    workflow: str
    gauge: str
    rule: str
    open: int
    action: Literal["retire", "keep"]
    reason: str


class Reconciled(Struct, frozen=True):
    applied: bool
    classes: list[FlagDecision]
    retired: int
    """The number of flags that were retired, or would be in a dry run."""
    kept: int


def plan_retirement(
    classes: Iterable[FlagClass], fixes: Mapping[str, Fix], rechecks: Mapping[str, Recheck]
) -> list[FlagDecision]:
    """Decide whether to retire or keep each of `classes`. `fixes` and `rechecks` are keyed by class id."""
    decisions = []
    for group in classes:
        retire, reason = _decide_retirement(group, fixes.get(group.id), rechecks.get(group.id))
        fields = (group.id, group.kind, group.workflow, group.gauge, group.rule, group.open)
        decisions.append(FlagDecision(*fields, "retire" if retire else "keep", reason))
    return decisions


def needs_recheck(fix: Fix | None) -> bool:
    """Return whether to regenerate the flagged runs to confirm `fix`, which costs model calls.

    That is done only if `fix` is a release that has had live runs and no new flag.
    """
    return fix is not None and fix.kind == "release" and not fix.new_flag_count and fix.live_run_count > 0


def _decide_retirement(group: FlagClass, fix: Fix | None, recheck: Recheck | None) -> tuple[bool, str]:
    if fix is None:
        if group.kind == "reading":
            return False, "it is not in [flags] exclude, and there is no current release that could have fixed it"
        return False, f"a {group.kind} flag stays until a person closes it: whip flags close {group.id} --reason …"
    when = datetime.fromtimestamp(fix.applied_at // 10**6, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    since = f"release {fix.name}" if fix.kind == "release" else f"the exclusion `{fix.name}` was first seen"
    since = f"since {since} ({when})"
    if fix.new_flag_count:
        flags = f"{fix.new_flag_count:,} fresh {'flag' if fix.new_flag_count == 1 else 'flags'}"
        return False, f"{flags} {since}, and one fresh flag keeps the whole class open"
    if not fix.live_run_count:
        return False, f"no live runs {since}, so the absence of flags shows nothing"
    silent = f"silent over {fix.live_run_count:,} live {'run' if fix.live_run_count == 1 else 'runs'} {since}"
    if fix.kind == "exclusion":
        return True, f"it is excluded, so nothing raises it any more, and it has been {silent}"
    if recheck is None or not recheck.runs or recheck.passed < recheck.runs:
        return False, f"not shown fixed under release {fix.name}: {recheck.failure if recheck else 'not regenerated'}"
    return True, f"its own runs pass when regenerated ({recheck.runs:,} of {recheck.runs:,}), and it has been {silent}"
