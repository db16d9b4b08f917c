"""Runs a campaign: measures the baseline, evaluates candidates on the open pins, then confirms them on the holdout.

Every step and case is stored when it ends, so a campaign resumes by running the same steps again.
The search ends before the first opening, so no holdout result can reach the proposer.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import msgspec

from whip.config.models import ModelSettings
from whip.effects.call import Call
from whip.errors import Outage, Paused, WhipError
from whip.experiments.sample_order import decode_verdict
from whip.gate.paired_evaluation import InputMismatchError
from whip.gate.result import GateCase
from whip.history.effects import EffectRequest
from whip.improve import holdout
from whip.improve.campaign_repository import CampaignRepository
from whip.improve.candidate_evaluator import CandidateEvaluator, InvalidCandidateError
from whip.improve.edits import format_diff, get_rewritable_prompts, replace_prompt
from whip.improve.holdout import MAX_OPENINGS, PinSplit
from whip.improve.objectives import Scoreboard, build_goals
from whip.improve.proposer import MAX_EXAMPLES, build_proposer_prompt, parse_rewrite
from whip.improve.results import PROPOSER, UNHELD_OUT, Candidate, CandidateComparison, Goals, Status
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import PinHeader
from whip.program import spec
from whip.schema.types import STRING
from whip.stats.bars import format_bar
from whip.store.tables import campaigns as tables
from whip.store.tables import evidence

FIRST_BATCH_SIZE = 9
"""The cases run before a harmful candidate can be dropped. Each later batch doubles the total and requires a gain."""


class CampaignRunner:
    def __init__(
        self,
        evaluator: CandidateEvaluator,
        repository: CampaignRepository,
        pins: PinSplit,
        proposer: ModelSettings | None,
    ) -> None:
        self._evaluator, self._repository, self._pins, self._proposer = evaluator, repository, pins, proposer
        self._campaign, self._writer, self._db = (
            repository.campaign,
            evaluator.run_manager.writer,
            evaluator.run_manager.store.db,
        )
        declared = evaluator.baseline.workflow.campaigns
        self._declared = declared[repository.campaign.name] if repository.campaign.name else spec.Campaign("")
        self._goals = Goals()
        self._order: list[PinHeader] = []
        self._scoreboards: dict[str | None, Scoreboard] = {}

    async def run_campaign(self) -> None:
        """Run or resume the campaign. A spending cap or an outage leaves it unfinished, with `stopped` set."""
        campaign, budget = self._campaign, self._evaluator.budget
        campaign.status = "running"
        await self._writer.write_statements(
            self._repository.build_campaign_statement(),
            *map(self._repository.build_candidate_statement, campaign.candidates),
        )
        status: Status = "paused"
        try:
            await self._run_steps()
            status = "finished"
        except (Paused, Outage) as stop:
            status, campaign.stopped = "paused" if isinstance(stop, Paused) else "outage", stop.message
        finally:
            campaign.status = status
            campaign.calls += budget.calls
            campaign.spend += budget.spend
            campaign.unpriced += budget.unpriced
            await self._writer.write_statements(self._repository.build_campaign_statement())

    async def _run_steps(self) -> None:
        campaign = self._campaign
        await self._writer.call_store(
            tables.record_exposures, self._db, holdout.get_input_keys(self._pins.open), tables.SEARCHED
        )
        baseline = await self._score_open_pins(None)
        campaign.goals = self._goals = campaign.goals or await self._resolve_goals(baseline)
        if campaign.pins.holdout < holdout.get_min_inputs(len(self._goals.focus)):
            campaign.tags = [UNHELD_OUT]
        await self._writer.write_statements(self._repository.build_campaign_statement())
        self._order = _order_pins(self._pins.open, baseline.get_failing_cases(self._goals.focus))
        for candidate in campaign.candidates:
            if candidate.fate == "untried":
                await self._evaluate_candidate(candidate)
        while (
            self._goals.focus
            and len(campaign.candidates) < campaign.rounds
            and (new := await self._propose_candidate())
        ):
            if new.fate == "untried":
                await self._evaluate_candidate(new)
        for finalist in sorted(campaign.candidates, key=_get_merit, reverse=True):
            if finalist.fate == "contender":
                await self._confirm_finalist(finalist)
                await self._writer.write_statements(self._repository.build_candidate_statement(finalist))
        if any(entry.opened for entry in campaign.candidates):
            campaign.tags = []
        elif any(entry.fate == "unconfirmed" for entry in campaign.candidates):
            campaign.tags = [UNHELD_OUT]

    async def _score_open_pins(self, candidate: Candidate | None) -> Scoreboard:
        key = candidate.id if candidate else None
        if key not in self._scoreboards:
            self._scoreboards[key] = self._build_scoreboard(
                await self._evaluator.evaluate_alone(self._load_candidate(candidate), self._pins.open)
            )
        return self._scoreboards[key]

    def _load_candidate(self, candidate: Candidate | None) -> LoadedProgram:
        return (
            self._evaluator.load_candidate(self._repository.files[candidate.id])
            if candidate
            else self._evaluator.baseline
        )

    def _build_scoreboard(self, cases: Sequence[GateCase]) -> Scoreboard:
        return Scoreboard(cases, self._evaluator.definitions, self._declared.reach)

    async def _resolve_goals(self, baseline: Scoreboard) -> Goals:
        declared, notes = self._declared, self._campaign.notes
        if not declared.name:
            refuted = {*baseline.get_refuted_gauges(), *await self._writer.call_store(self._get_settle_refutations)}
            declared = spec.Campaign("", tuple(name for name in baseline.declared if name in refuted))
        goals = build_goals(declared, baseline)
        broken = (name for name in baseline.declared if _get_first_reason(baseline, name, ("error",)))
        for name in (*goals.focus, *goals.bands, *broken):
            if not baseline.gauges[name].baseline.scored:
                message = f"`{name}` has no reading that counts on any open pin"
                if crash := _get_first_reason(baseline, name, ("error",)):
                    raise Outage(f"{message}: {crash}")
                cause = _get_first_reason(baseline, name, ("skipped", "missing")) or "they used the fixture model"
                raise WhipError(
                    f"{message}: {cause}", "a campaign needs readings of each gauge that it improves or guards"
                )
        if not goals.focus:
            idle = "it has no `ascend`, and no target left to reach" if declared.name else "no bar is refuted"
            notes.append(f"there is nothing to do: {idle}")
        return goals

    def _get_settle_refutations(self) -> list[str]:
        """Return the gauges whose bars `settle` has refuted for the baseline.

        `settle` also samples the pins that the campaign excludes from its search.
        """
        version, judges = self._evaluator.baseline.version, self._evaluator.judges
        attempt = evidence.get_attempt(self._db, version)
        return [
            row.gauge
            for row in evidence.list_sample_orders(self._db, "version = ? AND attempt = ?", (version, attempt))
            if (standing := decode_verdict(row)) and (current := judges.get(row.gauge)) and current.scale.bar
            if (standing.verdict, standing.judge, standing.bar)
            == ("refuted", current.judge, format_bar(current.scale.bar))
        ]

    async def _propose_candidate(self) -> Candidate | None:
        """Ask the proposer to rewrite one prompt of the best program so far. Return None if no case needs improving."""
        campaign, goals, evaluator = self._campaign, self._goals, self._evaluator
        assert self._proposer is not None
        earlier = campaign.candidates
        parent = max((previous for previous in earlier if _get_merit(previous) > (0, 0)), key=_get_merit, default=None)
        board, loaded = await self._score_open_pins(parent), self._load_candidate(parent)
        critical = [case for case in board.cases if case.critical and case.candidate.mark == "fail"]
        if not (failing := {case.case: case for case in (*critical, *board.get_failing_cases(goals.focus))}):
            campaign.notes += [] if parent else ["there is nothing to learn from: no open pin fails"]
            return None
        showable = (
            [] if campaign.redacted else [c for c in failing.values() if c.input_key not in self._pins.hidden_inputs]
        )
        showable.sort(key=lambda case: (not case.critical, compute_hash((len(earlier), case.input_hash))))
        examples = [(evaluator.pins.load_pin(case.case), case) for case in showable[:MAX_EXAMPLES]]
        prompts = get_rewritable_prompts(loaded.program)
        prompt = prompts[len(earlier) % len(prompts)]
        text = build_proposer_prompt(
            prompt, goals, board, [(pin.recording.input, case) for pin, case in examples], earlier
        )
        request = EffectRequest("schema.coerce", PROPOSER, prompt=text, provider=PROPOSER)
        call = Call(campaign.campaign, f"{campaign.campaign}/{len(earlier)}", request, STRING)
        outcome = await evaluator.run_manager.context.dispatcher.models.call_model(
            self._proposer, call, budget=evaluator.budget
        )

        candidate = self._repository.add_candidate(PROPOSER, dict(self._repository.files[parent.id]) if parent else {})
        candidate.parent = parent.id if parent else None
        if not (rewrite := parse_rewrite(outcome, prompt)):
            candidate.set_fate("invalid", "the proposer gave no prompt")
            candidate.fault = outcome.failure.reason if outcome.failure else ""
        else:
            files, source = self._repository.files[candidate.id], loaded.source.files[prompt.file]
            files[prompt.file] = source if rewrite == prompt.text else replace_prompt(source, prompt, rewrite)
            candidate.diff = format_diff(evaluator.baseline.source.files, files)
        # The proposer also saw earlier rewrites, which may quote the pins shown in earlier rounds.
        shown = await self._writer.call_store(tables.get_shown_pins, self._db, campaign.campaign)
        await self._writer.write_statements(
            self._repository.build_candidate_statement(candidate, shown | {pin.header.checksum for pin, _ in examples})
        )
        return candidate

    async def _evaluate_candidate(self, candidate: Candidate) -> None:
        try:
            await self._run_open_batches(candidate, await self._validate_candidate(candidate))
        except InvalidCandidateError as error:
            candidate.set_fate("invalid", error.reason)
            candidate.fault = error.detail
        except InputMismatchError:
            candidate.set_fate("invalid", "a pinned input does not fit it")
        await self._writer.write_statements(self._repository.build_candidate_statement(candidate))

    async def _validate_candidate(self, candidate: Candidate) -> LoadedProgram:
        if not self._goals.focus:
            raise InvalidCandidateError("it was not tried, since the campaign has no gauge to improve")
        loaded, baseline = self._load_candidate(candidate), self._evaluator.baseline
        if loaded.version == baseline.version:
            raise InvalidCandidateError("it changes nothing that a run depends on")
        for other in self._campaign.candidates:
            if other is not candidate and other.version == loaded.version:
                raise InvalidCandidateError(f"it is the same version as {other.id}")
        await self._evaluator.require_tests(loaded)
        files = {path: text for path, text in loaded.source.files.items() if text != baseline.source.files.get(path)}
        self._repository.files[candidate.id] = files
        candidate.version, candidate.diff = loaded.version, format_diff(baseline.source.files, files)
        await self._writer.write_statements(
            self._repository.build_candidate_statement(candidate)
        )  # Before it runs, so that `forget` can find its runs.
        return loaded

    async def _run_open_batches(self, candidate: Candidate, loaded: LoadedProgram) -> None:
        goals, cases = self._goals, list[GateCase]()
        for batch_index, batch in enumerate(_iter_batches(self._order)):
            cases += await self._evaluator.compare_with_baseline(loaded, batch)
            board = self._build_scoreboard(cases)
            candidate.open = board.get_comparison()
            if broken := next(board.iter_case_violations(goals), None):
                return candidate.set_fate("breach", broken)
            if len(cases) < len(self._order):
                after = f"after {len(cases)} of {len(self._order)} cases"
                # Early batches over-represent the baseline's failures, so only the focus gauges are checked.
                if harm := next(board.iter_losses([name for name in goals.focus if name not in goals.bands]), None):
                    return candidate.set_fate("dropped", f"{after}, {harm}")
                if batch_index and not board.has_any_gain(goals):
                    return candidate.set_fate("dropped", f"{after}, it had won no more pairs than it lost")
        if regression := next(board.iter_regressions(goals), None):
            return candidate.set_fate("breach", regression)
        candidate.merit = sum(map(board.reaches_target, goals.targets)), board.compute_gain(goals)
        if not board.is_promising(goals):
            return candidate.set_fate("weak", "it is not clearly better on the open pins")
        if shortfall := next(board.iter_gate_blockers(), None):
            return candidate.set_fate("breach", shortfall)
        return candidate.set_fate("contender", "it is better on the open pins, and has not been tested on the holdout")

    async def _confirm_finalist(self, finalist: Candidate) -> None:
        campaign, goals = self._campaign, self._goals
        if campaign.proposed:
            return finalist.set_fate("outranked", f"{campaign.proposed[0].id} came first, and that retired the holdout")
        # An identical evaluation reuses the stored result, and does not count as another opening.
        opening = compute_hash((campaign.basis, self._evaluator.reads, finalist.version, goals))[:32]
        stored = await self._writer.call_store(tables.get_opening, self._db, opening)
        accepted, comparison_json = stored or (None, None)
        if accepted is None:
            min_inputs = holdout.get_min_inputs(len(goals.focus))
            pins: list[PinHeader] = []
            if sum(candidate.opened for candidate in campaign.candidates) < MAX_OPENINGS:
                pins = await self._writer.call_store(
                    holdout.begin_opening, self._db, self._pins.holdout, opening, min_inputs
                )
            if not pins:
                return finalist.set_fate(
                    "unconfirmed", "it looks better on the open pins, with no holdout to confirm it"
                )
            comparison = await self._run_holdout(self._load_candidate(finalist), pins)
            accepted, comparison_json = comparison is not None, msgspec.json.encode(comparison).decode()
            await self._writer.call_store(tables.close_opening, self._db, opening, accepted, comparison_json)
        campaign.openings = (
            await self._writer.call_store(holdout.Holdout, self._db, self._pins.holdout)
        ).count_openings(opening)
        finalist.opened, finalist.sealed = (
            True,
            msgspec.json.decode(comparison_json or "null", type=CandidateComparison | None),
        )
        if accepted:
            return finalist.set_fate("held", "it is proven better on the holdout, and keeps every limit")
        return finalist.set_fate("not-held", "it looks better on the open pins, but the holdout did not accept it")

    async def _run_holdout(self, loaded: LoadedProgram, pins: list[PinHeader]) -> CandidateComparison | None:
        """Test `loaded` on the holdout `pins`, and return the comparison if it is accepted.

        Every pin runs regardless of results, so that the cost does not reveal how close a rejection was.
        """
        goals, holdout_names = self._goals, {header.name for header in pins}
        cases = await self._evaluator.compare_with_baseline(
            loaded, [*pins, *(h for h in self._pins.critical if h.name not in holdout_names)]
        )
        board, critical_board = self._build_scoreboard(cases[: len(pins)]), self._build_scoreboard(cases[len(pins) :])
        violations = chain(
            board.iter_regressions(goals),
            critical_board.iter_case_violations(goals),
            board.iter_gate_blockers(),
            critical_board.iter_critical_failures(),
        )
        accepted = board.is_proven_better(goals, holdout.get_holdout_alpha(len(goals.focus))) and not any(violations)
        return board.get_comparison() if accepted else None


def _get_merit(candidate: Candidate) -> tuple[int, float]:
    return candidate.merit or (0, 0.0)


def _get_first_reason(board: Scoreboard, gauge: str, statuses: tuple[str, ...]) -> str | None:
    readings = (case.baseline.readings[gauge] for case in board.cases)
    return next((reading.reason for reading in readings if reading.status in statuses), None)


def _order_pins(headers: Sequence[PinHeader], failing: Sequence[GateCase]) -> list[PinHeader]:
    """Order `headers`: critical pins first, then two pins from `failing` for every other pin, to show gains early."""
    names = {case.case for case in failing}
    rest = sorted((header for header in headers if not header.critical), key=lambda h: h.recorded.input_hash)
    weak, strong = [h for h in rest if h.name in names], [h for h in rest if h.name not in names]
    mixed = filter(None, chain.from_iterable(zip_longest(weak[::2], weak[1::2], strong)))
    return [*(header for header in headers if header.critical), *mixed]


def _iter_batches(order: Sequence[PinHeader]) -> Iterator[Sequence[PinHeader]]:
    start, end = 0, FIRST_BATCH_SIZE + sum(header.critical for header in order)
    while start < len(order):
        yield order[start:end]
        start, end = end, 2 * end
