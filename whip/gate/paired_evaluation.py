"""Evaluates both variants on every pin under equal conditions, and scores each with the judges of both."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import structs, to_builtins

from whip.errors import WhipError
from whip.experiments import case_result
from whip.experiments.case_result import UNFINISHED, CaseOptions
from whip.experiments.cost_estimate import CaseCost
from whip.experiments.selection import select_settle_pins
from whip.experiments.settle import Settlement
from whip.gate.baseline import Baseline
from whip.gate.result import CaseSide, GateCase, GaugeDefinition
from whip.gate.statistics import mark_side
from whip.gate.suite_changes import GaugeInfo
from whip.gate.variant import DeclaredEffect, EvaluationSettings, LocalVariant, Progress, ReadingsByPin, Variant
from whip.loader.dependencies.file_hashes import compute_hash
from whip.pins.model import PinHeader
from whip.schema.types import Json
from whip.scoring.readings import Reading

type CasesByPin = dict[str, case_result.Case]


class InputMismatchError(WhipError):
    """A pinned input is not valid for the workflow of one of the variants."""


class PairedEvaluation:
    """Evaluates `candidate` and `baseline` on the same pins. Call `evaluate_pins` first, then `build_gate_cases`."""

    def __init__(
        self,
        candidate: LocalVariant,
        baseline: Baseline,
        concurrency: int,
        progress: Progress | None,
        followed_pins: Sequence[PinHeader] = (),
    ) -> None:
        """Prepare the comparison.

        On `followed_pins`, both versions reuse the recorded outcomes until either makes a request that differs.
        """
        self._followed_pins = followed_pins
        self._new_settings = self._old_settings = EvaluationSettings(concurrency)
        self.options: dict[str, CaseOptions] = {}
        """The options of the candidate's case for each pin."""
        self.unreached: set[str] = set()
        """The pins on which both variants follow the whole recording to the same result."""
        self.sampled_cases: CasesByPin = {}
        """The candidate's cases from `sample_candidate`, without repeats."""
        self._candidate, self._baseline, self._concurrency = candidate, baseline, concurrency
        self._regenerates = baseline.identity.kind != "recordings"
        self._progress = progress or _ignore_progress
        self.gauges = (baseline.variant or candidate).profile.gauges, candidate.profile.gauges
        self.baseline_cases: CasesByPin = {}
        self.candidate_cases: CasesByPin = {}
        self.disputed: set[str] = set()
        """The gauges with equal digests whose judges nevertheless gave different readings."""
        self.held: set[str] = set()
        """The effects that are held for one variant only because the other declares them outward."""
        # For the baseline's cases and then the candidate's, the readings from each variant's judges.
        self._by_baseline: list[ReadingsByPin] = [{}, {}]
        self._by_candidate: list[ReadingsByPin] = [{}, {}]

    @property
    def _regenerated_baseline(self) -> Variant | None:
        return self._baseline.variant if self._regenerates else None

    async def evaluate_pins(self, names: Sequence[str], *, again: bool, epoch: int = 0) -> None:
        """Evaluate the pins in `names` under both versions.

        Raise `InputMismatchError` if either rejects a pinned input. `again` re-executes them without reusing recorded
        outcomes. `epoch` selects the cached outcomes (shared answers) that the baseline's existing cases used.
        """
        await self._plan_cases(names, again, epoch)
        self.sampled_cases = {}
        if baseline := self._regenerated_baseline:
            old, new = await self._regenerate_both(baseline)
            self._by_baseline[0] = _get_readings(old)
        else:
            new = await self._evaluate_candidate(self._progress)
            old = {name: _extract_recording(case) for name, case in new.items()}
            self._by_candidate[0] = _get_readings(old)
        self._by_candidate[1] = _get_readings(new)
        self.baseline_cases, self.candidate_cases = old, new
        if self._baseline.variant:
            await self._cross_score(self._baseline.variant)

    async def estimate_pins(self, names: Sequence[str], *, again: bool) -> tuple[list[CaseCost], list[CaseCost]]:
        """Return what `evaluate_pins` would cost for each of `names`, under the baseline and under the candidate."""
        await self._plan_cases(names, again, 0)
        old, new = {}, await self._candidate.estimate_pins(self.options, self._new_settings)
        if (baseline := self._regenerated_baseline) and not self._shares_runs(baseline):
            settings = structs.replace(self._old_settings, epoch=self._candidate.epoch)
            old = await baseline.estimate_pins({name: self._get_baseline_options(name) for name in names}, settings)
        return list(old.values()), list(new.values())

    async def estimate_samples(
        self, names: Sequence[str], definitions: Sequence[GaugeDefinition]
    ) -> dict[str, CaseCost]:
        """Return what `sample_candidate` would cost for each of `names`. Call `estimate_pins` first."""
        settings = structs.replace(self._new_settings, gauges=self._list_own_gauges(definitions))
        return await self._candidate.estimate_pins(dict.fromkeys(names, CaseOptions()), settings)

    async def sample_candidate(
        self, options: dict[str, CaseOptions], definitions: Sequence[GaugeDefinition], repeat: int = 0
    ) -> dict[str, CaseSide]:
        """Evaluate only the candidate on the pins in `options`, and return its results, scored on `definitions`."""
        if not options:
            return {}
        settings = structs.replace(self._new_settings, repeat=repeat, gauges=self._list_own_gauges(definitions))
        cases = await self._candidate.evaluate_pins(options, settings, _ignore_progress)
        self.sampled_cases |= {} if repeat else cases
        return await self._build_marked_sides(cases, definitions)

    async def score_recordings(
        self, names: Sequence[str], definitions: Sequence[GaugeDefinition]
    ) -> dict[str, CaseSide]:
        """Score the recording of each pin in `names` on `definitions`, and return the results by pin name."""
        cases = {name: _extract_recording(self.candidate_cases[name]) for name in names}
        for name, readings in (
            await self._score_cases(self._candidate, cases, self._list_own_gauges(definitions))
        ).items():
            cases[name].readings = readings
        return await self._build_marked_sides(cases, definitions)

    async def audit_candidate(
        self, gauges: Sequence[str], headers: Sequence[PinHeader], alpha: float, *, dry_run: bool = False
    ) -> dict[str, Settlement]:
        """Audit each of `gauges` on the unsealed pins in `headers`. Call `evaluate_pins` or `estimate_pins` first."""
        pins = select_settle_pins(headers, sealed=False)
        return {
            gauge: await self._candidate.audit_gauge(gauge, pins, alpha, self._new_settings, dry_run=dry_run)
            for gauge in gauges
        }

    def lacks_label(self, name: str, expected: Json, definition: GaugeDefinition) -> bool:
        """Return whether the pin `name` lacks the label that the gauge of `definition` needs, so that it is skipped."""
        gauge_set = self._candidate.gauge_set
        is_own = definition.owner != "baseline" and definition.gauge in gauge_set.gauges
        return is_own and bool(gauge_set.get_skip_reason(definition.gauge, name, expected))

    def _list_own_gauges(self, definitions: Sequence[GaugeDefinition]) -> tuple[str, ...]:
        return tuple(definition.gauge for definition in definitions if definition.gauge in self.gauges[1])

    async def _build_marked_sides(
        self, cases: CasesByPin, definitions: Sequence[GaugeDefinition]
    ) -> dict[str, CaseSide]:
        by_baseline: ReadingsByPin = {}
        if baseline := self._baseline.variant:
            gauges = self._list_baseline_gauges() & {definition.gauge for definition in definitions}
            by_baseline = await self._score_cases(baseline, cases, gauges)
        sides = {}
        for name, case in cases.items():
            sides[name] = build_side(case, _select_readings(definitions, by_baseline.get(name, {}), case.readings))
            mark_side(sides[name], definitions)
        return sides

    def _list_baseline_gauges(self) -> set[str]:
        """Return the baseline's gauges whose judges differ from the candidate's, or may read other files."""
        old_gauges, new_gauges = self.gauges
        return _find_changed_gauges(old_gauges, new_gauges) | {name for name in old_gauges if old_gauges[name].by_code}

    def _is_reached(self, name: str) -> bool:
        behavior = self.candidate_cases[name].behavior
        return name not in self.unreached and not (behavior and behavior == self.baseline_cases[name].behavior)

    def build_gate_cases(
        self, headers: Sequence[PinHeader], definitions: Sequence[GaugeDefinition], pin_directory: str = ""
    ) -> list[GateCase]:
        """Return a `GateCase` for each of `headers`, with a reading on each side for each of `definitions`."""

        def build_scored_side(index: int, case: case_result.Case, name: str) -> CaseSide:
            by_baseline, by_candidate = self._by_baseline[index].get(name, {}), self._by_candidate[index].get(name, {})
            return build_side(case, _select_readings(definitions, by_baseline, by_candidate))

        def build_case(header: PinHeader) -> GateCase:
            name = header.name
            old, new = (build_scored_side(index, cases[name], name) for index, cases in enumerate(sides))
            case = build_gate_case(header, old, new, pin_directory)
            case.reached = self._is_reached(name)
            if not case.reached:  # A model judge may score equal runs differently.
                old.readings |= {gauge: reading for gauge, reading in new.readings.items() if gauge in model_gauges}
            return case

        sides = (self.baseline_cases, self.candidate_cases)
        model_gauges = {definition.name for definition in definitions if definition.by_model}
        return list(map(build_case, headers))

    async def _plan_cases(self, names: Sequence[str], again: bool, epoch: int) -> None:
        """Set the settings of both variants and the options of each pin in `names`. No effect is executed."""
        candidate, baseline = self._candidate, self._regenerated_baseline
        self._new_settings = self._old_settings = EvaluationSettings(self._concurrency)
        if baseline:
            candidate.other_stand_in, baseline.other_stand_in = baseline.call_stand_in, candidate.call_stand_in
            self._new_settings = await self._build_settings(candidate, baseline)
            self._old_settings = await self._build_settings(baseline, candidate)
            self.held = {target for _, target in self._new_settings.held | self._old_settings.held}
            restarts = again and not epoch and not self._shares_runs(baseline)
            self._old_settings = structs.replace(self._old_settings, again=restarts)
        self._new_settings = structs.replace(self._new_settings, again=again, epoch=epoch)
        options = CaseOptions(score_recording=baseline is None, hash_behavior=bool(baseline and self._followed_pins))
        self.options, self.unreached = dict.fromkeys(names, options), set()
        if self._followed_pins and not again:
            await self._follow_recordings(options)

    async def _follow_recordings(self, options: CaseOptions) -> None:
        """Set each followed pin's options to replay its recorded outcomes until either version makes another request.

        Add the pins on which the versions behave identically to `unreached`.
        """
        names, baseline = [header.name for header in self._followed_pins], self._regenerated_baseline
        old_probes = await baseline.probe_pins(names, self._old_settings) if baseline else {}
        new_probes = await self._candidate.probe_pins(names, self._new_settings)
        old_gauges, new_gauges = self.gauges
        cross_scored = (self._list_baseline_gauges(), _find_changed_gauges(new_gauges, old_gauges))
        may_skip = not any(
            gauges[name].by_model for gauges, changed in zip(self.gauges, cross_scored, strict=True) for name in changed
        )
        for header in self._followed_pins:
            new = new_probes[header.name]
            old = old_probes.get(header.name, new)
            is_unreached = bool(new.behavior) and old.behavior == new.behavior if baseline else new.is_as_recorded
            self.unreached |= {header.name} if is_unreached else set()
            self.options[header.name] = structs.replace(
                options,
                follow=min(old.followed, new.followed),
                skip_model_judges=is_unreached and may_skip and not header.critical,
                hash_behavior=options.hash_behavior and not is_unreached,
            )

    def _shares_runs(self, baseline: Variant) -> bool:
        is_same_version = self._candidate.profile.version == baseline.profile.version
        return is_same_version and not (self.held or self._old_settings.variant)

    def _get_baseline_options(self, name: str) -> CaseOptions:
        """Return the options with which the baseline evaluates the pin `name`.

        They are the candidate's, but on a pin in `unreached` model judges are skipped: the candidate's score both
        sides.
        """
        return structs.replace(self.options[name], skip_model_judges=name in self.unreached)

    async def _evaluate_candidate(self, progress: Progress) -> CasesByPin:
        """Evaluate the candidate, and make later evaluations reuse its attempt and cached outcomes (its `epoch`)."""
        cases = await self._candidate.evaluate_pins(self.options, self._new_settings, progress)
        _require_valid_inputs("candidate", cases)
        self._new_settings = structs.replace(self._new_settings, again=False, epoch=self._candidate.epoch)
        self._old_settings = structs.replace(self._old_settings, epoch=self._candidate.epoch)
        return cases

    async def _regenerate_both(self, baseline: Variant) -> tuple[CasesByPin, CasesByPin]:
        count, total = len(self.options), 2 * len(self.options)
        new = await self._evaluate_candidate(lambda done, _: self._progress(done, total))
        old_options = {
            name: structs.replace(self._get_baseline_options(name), reexecute=_get_reexecuted(case))
            for name, case in new.items()
        }
        old = await baseline.evaluate_pins(
            old_options, self._old_settings, lambda done, _: self._progress(count + done, total)
        )
        _require_valid_inputs("baseline", old)
        old_settings = structs.replace(self._old_settings, again=False)
        # If one variant re-executes a recorded effect, the other must too. Pins are often selected by their recorded
        # outcome, so reusing that outcome in one variant only would bias the comparison.
        while True:
            if options := _find_unmatched(new, old, self.options):
                self.options |= options
                new |= await self._candidate.evaluate_pins(options, self._new_settings, _ignore_progress)
            elif options := _find_unmatched(old, new, old_options):
                old |= await baseline.evaluate_pins(options, old_settings, _ignore_progress)
            else:
                self._progress(total, total)
                return old, new

    async def _build_settings(self, variant: Variant, other: Variant) -> EvaluationSettings:
        """Return the settings that make `variant` comparable with `other`.

        It holds the effects that `other` declares outward, and uses the stand-ins (substitute tools) of `other`.
        """
        effects = variant.profile.effects
        held = await other.filter_outward([effect for effect in effects if not effect.outward])
        offered = [effect for effect in other.profile.effects if effect.stand_in]
        borrowed = {
            effect: source
            for effect in effects
            for source in offered
            if (effect.outward or effect in held)
            and _can_use_stand_in(effect, source, from_working_tree=other is self._candidate)
        }
        foreign = sorted(
            (effect.target, source.stand_in)
            for effect, source in borrowed.items()
            if effect.stand_in != source.stand_in
        )
        return EvaluationSettings(
            self._concurrency,
            frozenset((effect.kind, effect.target) for effect in held),
            {effect.target: (source.workflow, source.target) for effect, source in borrowed.items()},
            compute_hash(foreign) if foreign else "",
        )

    async def _cross_score(self, baseline: Variant) -> None:
        """Score each variant's cases with those judges of the other variant that differ or may read other files."""
        old_gauges, new_gauges = self.gauges
        code_gauges = {name for name, gauge in old_gauges.items() if gauge.by_code}
        changed = _find_changed_gauges(old_gauges, new_gauges)
        self._by_baseline[1] = await self._score_cases(baseline, self.candidate_cases, changed | code_gauges)
        self.disputed = {
            gauge
            for gauge in code_gauges - changed
            for name, readings in self._by_baseline[1].items()
            if _readings_differ(readings.get(gauge), self.candidate_cases[name].readings.get(gauge))
        }
        if self._regenerates:
            gauges = _find_changed_gauges(new_gauges, old_gauges) | self.disputed
            self._by_candidate[0] = await self._score_cases(self._candidate, self.baseline_cases, gauges)
        else:
            self._by_baseline[0] = await self._score_cases(baseline, self.baseline_cases, changed | code_gauges)

    async def _score_cases(self, variant: Variant, cases: CasesByPin, gauges: Collection[str]) -> ReadingsByPin:
        runs = {name: case.run or None for name, case in cases.items() if case.status not in UNFINISHED}
        return await variant.score_runs(runs, sorted(gauges), self._concurrency) if gauges and runs else {}


def build_side(case: case_result.Case, readings: dict[str, Reading]) -> CaseSide:
    """Convert `case` to one version's entry in `gate.json`, with `readings` replacing `case.readings`."""
    details = (case.reason or "", case.mode, case.mode_reason or "", to_builtins(case.held), case.reused_from)
    return CaseSide(case.status, case.result, case.run or None, *details, readings, failure_kind=case.failure_kind)


def build_gate_case(header: PinHeader, baseline: CaseSide, candidate: CaseSide, pin_directory: str = "") -> GateCase:
    file, input_hash = f"{pin_directory}/{header.name}.json", header.recorded.input_hash
    labels = header.critical, header.expected, header.tags
    return GateCase(
        header.name,
        file,
        input_hash,
        baseline,
        candidate,
        1,
        *labels,
        input_key=header.input_key,
        chosen=header.recorded.chosen,
    )


def _ignore_progress(done: int, total: int) -> None:
    pass


def _select_readings(
    definitions: Sequence[GaugeDefinition], by_baseline: dict[str, Reading], by_candidate: dict[str, Reading]
) -> dict[str, Reading]:
    """Return the reading for each of `definitions`, from the judge of the program that defines the gauge.

    If both programs define it, the baseline's reading is preferred.
    """
    by_owner, shared = {"baseline": by_baseline, "candidate": by_candidate}, by_candidate | by_baseline
    return {
        definition.name: reading
        for definition in definitions
        if (reading := by_owner.get(definition.owner, shared).get(definition.gauge))
    }


def _get_readings(cases: CasesByPin) -> ReadingsByPin:
    return {name: case.readings for name, case in cases.items()}


def _can_use_stand_in(effect: DeclaredEffect, source: DeclaredEffect, *, from_working_tree: bool) -> bool:
    """Return whether `effect` should use the stand-in of `source`, which the other variant declares."""
    if source.target != effect.target and source.python != effect.python:
        return False
    return (from_working_tree and source.params == effect.params) if effect.stand_in else True


def _get_reexecuted(case: case_result.Case) -> frozenset[int]:
    """Return the indexes of the prefix effects that `case` executed again. For an unfinished case it is empty."""
    return frozenset(() if case.status in UNFINISHED else case.asked_afresh)


def _find_unmatched(cases: CasesByPin, others: CasesByPin, options: dict[str, CaseOptions]) -> dict[str, CaseOptions]:
    """Return options to rerun each of `cases` that replayed an effect that the same pin in `others` executed again."""
    return {
        name: structs.replace(options[name], reexecute=_get_reexecuted(case) | _get_reexecuted(others[name]))
        for name, case in cases.items()
        if case.status not in UNFINISHED and not _get_reexecuted(others[name]) <= _get_reexecuted(case)
    }


def _find_changed_gauges(gauges: Mapping[str, GaugeInfo], others: Mapping[str, GaugeInfo]) -> set[str]:
    return {name for name, gauge in gauges.items() if name not in others or others[name].digest != gauge.digest}


def _readings_differ(first: Reading | None, second: Reading | None) -> bool:
    if first is None or second is None:
        return False
    return structs.replace(first, reason="") != structs.replace(second, reason="")


def _extract_recording(case: case_result.Case) -> case_result.Case:
    return case_result.Case(
        scenario=case.scenario,
        run="",
        status=case.recorded_status or "error",
        mode="recording",
        reason=None if case.recorded_status else case.reason,
        result=case.recorded_result,
        failure_kind=case.recorded_failure_kind,
        readings=case.recorded_readings,
        outward=case.recorded_outward,
    )


def _require_valid_inputs(role: str, cases: CasesByPin) -> None:
    errors = [
        f"the {role} lacks the case `{name}`: {case.reason}"
        for name, case in cases.items()
        if case.status == "error" and not case.outage
    ]
    if errors:
        raise InputMismatchError(
            "\n".join(errors), "both sides must accept every input: make a new field optional, or pin again"
        )
