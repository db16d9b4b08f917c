"""Lists and closes stored flags, and raises the flags for drift alarms and regressed claims."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from whip.errors import WhipError, suggest_name
from whip.live_scores.gauge_summary import DriftAlarm, GaugeRow
from whip.monitoring.claim_evaluation import ClaimResult, parse_live_metric
from whip.monitoring.flag_policy import ID_PREFIX, build_flag, build_raise_statements, mark_closed
from whip.runtime.clock import get_time_micros
from whip.store.backends.base import Database
from whip.store.tables import evidence
from whip.store.tables import flags as tables
from whip.store.tables.flags import Flag, FlagClass

_MIN_PREFIX_LENGTH = 4


class FlagService:
    def __init__(self, db: Database, exclude: Sequence[str]) -> None:
        self._db, self._exclude = db, exclude

    def list_classes(self, class_filter: str | None, closed_too: bool, limit: int | None) -> list[FlagClass]:
        classes = tables.list_flag_classes(self._db)
        if class_filter is not None:
            names = [name for group in classes for name in (group.id, group.gauge)]
            if not (
                classes := [
                    group for group in classes if group.gauge == class_filter or _matches_prefix(group.id, class_filter)
                ]
            ):
                raise WhipError(f"no flag has the class or gauge `{class_filter}`", suggest_name(class_filter, names))
        return [
            structs.replace(
                group, flags=tables.list_class_flags(self._db, group.id, include_closed=closed_too, limit=limit)
            )
            for group in classes
            if group.open or closed_too
        ]

    def close_flags(self, name: str, reason: str) -> list[Flag]:
        if not reason.strip():
            raise WhipError("a flag is closed with a reason", 'add --reason "…"')
        groups = [match.id for match in tables.list_flag_classes(self._db) if _matches_prefix(match.id, name)]
        is_flag = len(name) >= len(ID_PREFIX) + _MIN_PREFIX_LENGTH and name.isascii()
        singles = tables.find_by_prefix(self._db, name) if is_flag else []
        if len(groups) + len(singles) != 1:
            problem = "matches more than one flag or class" if groups or singles else "matches no flag or flag class"
            raise WhipError(f"`{name}` {problem}", "`whip flags` lists them")
        flags = (
            tables.list_class_flags(self._db, groups[0])
            if groups
            else [match for match in singles if not match.closed_at]
        )
        closed_flags = mark_closed(flags, "hand", reason.strip().encode(errors="replace").decode(), get_time_micros())
        with self._db.transaction():
            tables.close_flags(self._db, closed_flags)
            for flag in closed_flags:
                if flag.kind == "drift" and flag.version:  # Reset the drift detector.
                    self._db.execute(*evidence.acknowledge_drift(flag.version, flag.gauge, get_time_micros()))
        return closed_flags

    def raise_claim_flags(self, regressed: Iterable[ClaimResult]) -> None:
        self._raise_flags([_build_claim_flag(claim) for claim in regressed])

    def sync_drift_flags(self, rows: Iterable[GaugeRow]) -> None:
        """Raise a flag for each drift alarm in `rows`, and close the drift flags acknowledged in `whip gauges`."""
        self._raise_flags([_build_drift_flag(row, row.drift) for row in rows if row.drift])
        for group in tables.list_flag_classes(self._db):
            for flag in tables.list_class_flags(self._db, group.id) if group.kind == "drift" and group.open else ():
                if (
                    at := evidence.get_acknowledgement_time(self._db, flag.version or "", flag.gauge)
                ) >= flag.happened_at:
                    tables.close_flags(self._db, mark_closed([flag], "hand", "the drift was acknowledged", at))

    def _raise_flags(self, flags: Iterable[Flag]) -> None:
        for statement in build_raise_statements(flags, self._exclude):
            self._db.execute(*statement)


def _matches_prefix(name: str, prefix: str) -> bool:
    return len(prefix) >= _MIN_PREFIX_LENGTH and name.startswith(prefix)


def _build_drift_flag(row: GaugeRow, alarm: DriftAlarm) -> Flag:
    evidence = f"live runs contradict the certified bar `{row.bar}`, after {alarm.after:,} readings"
    flag = build_flag("drift", row.workflow, row.gauge, "drift", alarm.run, alarm.at, evidence)
    flag.run, flag.version = alarm.run, row.version
    return flag


def _build_claim_flag(claim: ClaimResult) -> Flag:
    gauge = (parse_live_metric(claim.metric) or (claim.metric,))[0]
    evidence = f"{claim.metric} was to go {claim.direction} from {claim.baseline:g}, but {claim.reason}"
    return build_flag(
        "claim", claim.workflow, gauge, f"claim:{claim.id}", repr(claim.baseline), get_time_micros(), evidence
    )
