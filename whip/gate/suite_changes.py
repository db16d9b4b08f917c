"""Detects changes that weaken the gauges, pins or checks that a candidate is tested with. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct, structs

from whip.errors import WhipError, suggest_name
from whip.gate.decision import matches_any_glob
from whip.gate.findings import Finding, Severity
from whip.gate.result import GaugeDefinition
from whip.loader.dependencies.file_hashes import compute_hash
from whip.pins.model import PinHeader
from whip.program.spec import Bar
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.readings import Scale
from whip.stats.bars import format_bar

GAUGE_EDITS = ("gauge-dropped:", "bar-lowered:", "judge-changed:", "judge-lost:")
"""Prefixes of the finding rules that report a possibly weakened gauge."""
CANDIDATE_SUFFIX = "@candidate"
"""The name suffix of the candidate's definition of a gauge that the baseline defines differently."""


class GaugeInfo(Struct, frozen=True):
    judge: str
    """A hash of everything that determines the judge's answers."""
    scale: Scale
    by_model: bool
    file: str
    line: int
    by_code: bool = False
    """Whether it depends on a function or command judge, which may read files that `judge` does not cover."""

    @property
    def digest(self) -> str:
        return compute_hash((self.judge, self.scale))[:16]


class PinSnapshot(Struct, frozen=True):
    name: str
    file: str
    input_hash: str
    label: str
    """A hash of `expected`. Empty if there is none."""
    critical: bool
    input_key: str = ""

    @staticmethod
    def from_header(header: PinHeader, pin_directory: str) -> PinSnapshot:
        label = "" if header.expected is None else compute_hash(header.expected)[:16]
        return PinSnapshot(
            header.name,
            f"{pin_directory}/{header.name}.json",
            header.recorded.input_hash,
            label,
            header.critical,
            header.input_key,
        )


def build_definitions(
    old: Mapping[str, GaugeInfo], new: Mapping[str, GaugeInfo], disputed: Collection[str], accepted: Collection[str]
) -> list[GaugeDefinition]:
    """Return one definition per gauge, or two if `old` and `new` differ on it or it is in `disputed`."""
    definitions = []
    for name in dict.fromkeys((*old, *new)):
        old_gauge, new_gauge = old.get(name), new.get(name)
        if (
            old_gauge
            and new_gauge
            and (old_gauge.judge, old_gauge.scale) == (new_gauge.judge, new_gauge.scale)
            and name not in disputed
        ):
            definitions.append(_build_definition(name, new_gauge))
            continue
        if old_gauge:
            definitions.append(
                structs.replace(_build_definition(name, old_gauge), owner="baseline", waived=name in accepted)
            )
        if new_gauge:
            definitions.append(
                structs.replace(
                    _build_definition(name, new_gauge),
                    owner="candidate",
                    name=name + CANDIDATE_SUFFIX * bool(old_gauge),
                )
            )
    return definitions + [GaugeDefinition(name, name, scale, "whip") for name, scale in BUILTIN_GAUGES.items()]


def _build_definition(name: str, gauge: GaugeInfo) -> GaugeDefinition:
    return GaugeDefinition(name, name, gauge.scale, by_model=gauge.by_model, file=gauge.file, line=gauge.line)


def validate_accepted_names(accepted: Sequence[str], known: Sequence[str]) -> None:
    for name in accepted:
        if name not in known:
            hint = suggest_name(name, list(known))
            raise WhipError(f"--accept-gauge-change {name}: neither side has a gauge or a check of that name", hint)


def find_gauge_changes(
    old: Mapping[str, GaugeInfo], new: Mapping[str, GaugeInfo], disputed: Collection[str], accepted: Collection[str]
) -> Iterator[Finding]:
    for name, old_gauge in old.items():
        new_gauge = new.get(name)
        if new_gauge is None:
            yield build_change_finding(
                name, old_gauge, accepted, "error", "gauge-dropped", "the candidate no longer has this gauge"
            )
            continue
        before, after = old_gauge.scale.bar, new_gauge.scale.bar
        if before and not implies_bar(after, before):
            message = f"`{format_bar(before)}` became {f'`{format_bar(after)}`' if after else 'no bar'}"
            yield build_change_finding(name, new_gauge, accepted, "error", "bar-lowered", message)
        if old_gauge.judge != new_gauge.judge or old_gauge.scale.bounds != new_gauge.scale.bounds or name in disputed:
            message = "its judge, range or rule was edited, so the baseline's judge scored the candidate too"
            if name in disputed:
                message = (
                    "the baseline's copy of its judge answers otherwise: a file it reads has changed, or it is noisy"
                )
            yield build_change_finding(name, new_gauge, accepted, "warning", "judge-changed", message)


def find_lost_gauges(
    approved: Mapping[str, str], old: Mapping[str, GaugeInfo], file: str, accepted: Collection[str]
) -> Iterator[Finding]:
    """Yield a finding for each gauge whose digest in `approved` is not among the loadable `old` gauges."""
    for name, digest in approved.items():
        gauge = old.get(name) or GaugeInfo("", Scale(), False, file, 1)
        if gauge.digest != digest:
            message = "its judge or bar has been edited, and whip has no copy of the earlier one to apply"
            yield build_change_finding(name, gauge, accepted, "error", "judge-lost", message)


def find_check_changes(
    old: Mapping[str, str], new: Mapping[str, str], file: str, accepted: Collection[str]
) -> Iterator[Finding]:
    """Yield a finding for each blocking check removed or edited between `old` and `new`, which map ids to commands."""
    location = GaugeInfo("", Scale(), False, file, 1)
    for name, command in old.items():
        if name not in new and command not in new.values():
            yield build_change_finding(
                name, location, accepted, "error", "check-dropped", "this check is gone, or no longer blocks"
            )
        elif new.get(name, command) != command:
            yield build_change_finding(
                name, location, accepted, "warning", "check-changed", f"its command was `{command}`"
            )


def build_change_finding(
    name: str, location: GaugeInfo, accepted: Collection[str], severity: Severity, rule: str, message: str
) -> Finding:
    if name in accepted:
        return Finding("gauges", "info", location.file, location.line, f"{rule}:{name}", f"{message}; accepted by name")
    message += f"; if that is meant, pass --accept-gauge-change {name}" * (severity == "error")
    return Finding("gauges", severity, location.file, location.line, f"{rule}:{name}", message)


def implies_bar(new: Bar | None, old: Bar) -> bool:
    """Return whether every program that meets the bar `new` also meets `old`."""
    if new is None or (new.statistic, new.direction) != (old.statistic, old.direction):
        return False
    if new.field != old.field and {new.field, old.field} != {"ok", "passed"}:
        return False
    if old.direction == "at least":
        return new.threshold >= old.threshold and new.quantile <= old.quantile
    return new.threshold <= old.threshold and new.quantile >= old.quantile


class PinChanges:
    """The pins that were removed, demoted or relabelled. Pins are matched by input, so a rename is not a change."""

    def __init__(self, earlier: Sequence[PinSnapshot], current: Sequence[PinSnapshot], accepted: Sequence[str]) -> None:
        by_input = defaultdict(list)
        for pin in current:
            by_input[pin.input_hash].append(pin)
        self.removed: list[PinSnapshot] = []
        self.demoted: list[PinSnapshot] = []
        """The current state of the pins that have lost their critical flag."""
        self.relabelled: list[tuple[PinSnapshot, PinSnapshot]] = []
        for old_pin in earlier:
            if matches_any_glob(old_pin.name, accepted):
                continue
            # Conversations can share an input and differ in their signals, which only `input_key` covers.
            matches = [
                pin
                for pin in by_input.get(old_pin.input_hash, [])
                if pin.name == old_pin.name or old_pin.input_key in ("", pin.input_key)
            ]
            new_pin = max(
                matches,
                key=lambda pin: (pin.name == old_pin.name, pin.label == old_pin.label, pin.critical),
                default=None,
            )
            if new_pin is None:
                self.removed.append(old_pin)
                continue
            if old_pin.critical and not new_pin.critical:
                self.demoted.append(new_pin)
            if old_pin.label and old_pin.label != new_pin.label:
                self.relabelled.append((old_pin, new_pin))

    def iter_findings(self, since: str, *, blocking: bool) -> Iterator[Finding]:
        def build_finding(pin: PinSnapshot, is_severe: bool, rule: str, message: str) -> Finding:
            message = f"{message} since {since}; if that is meant, pass --accept-pin-change {pin.name}"
            return Finding("pins", "error" if is_severe and blocking else "warning", pin.file, 1, rule, message)

        for pin in self.removed:
            yield build_finding(pin, True, "pin-dropped", "the pin has been removed")
        for pin in self.demoted:
            yield build_finding(pin, True, "critical-dropped", "the pin has lost its critical flag")
        for old_pin, new_pin in self.relabelled:
            change = "changed" if new_pin.label else "removed"
            yield build_finding(
                new_pin, old_pin.critical or not new_pin.label, f"label-{change}", f"its `expected` has been {change}"
            )
