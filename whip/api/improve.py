"""Runs and lists improvement campaigns, and adopts their candidates."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    DEFAULT_CONCURRENCY,
    ModelSwaps,
    ProgramPath,
    Progress,
    require_positive,
)
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.improve.results import Campaign, Candidate

DEFAULT_ROUNDS = 8


class ImproveService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime

    async def run_campaign(
        self,
        campaign: str | None = None,
        *,
        program: ProgramPath = None,
        root: str | None = None,
        model: ModelSwaps = None,
        candidates: str | Path | None = None,
        rounds: int | None = None,
        resume: bool = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        progress: Progress | None = None,
    ) -> Campaign:
        """Run `campaign`, or search for a fix to a refuted bar if it is None. No project file is changed.

        Candidates are the programs in the directory `candidates`, or else `rounds` rewrites by `[models.proposer]`.
        After a cap or an outage the campaign is unfinished, with `stopped` set. `resume` continues the latest
        unfinished campaign with that name or id, using its original program and candidates.
        """
        from whip.effects.budget import Budget
        from whip.improve import setup
        from whip.improve.candidate_evaluator import CandidateEvaluator
        from whip.improve.holdout import split_pins
        from whip.improve.search import CampaignRunner

        require_positive("concurrency", concurrency)
        if rounds is not None and require_positive("rounds", rounds) and candidates is not None:
            raise WhipError("--rounds is for the proposer, and --candidates takes its place")
        budget, notes, headers = Budget(max_calls, max_spend), list[str](), self.workspace.pins.load_headers()
        if not headers:
            raise WhipError("there are no pins to search on", "make some with `whip pin --from FILE --as PREFIX`")
        repository = (
            await self.runtime.writer.call_store(setup.find_unfinished_campaign, self.store.db, campaign)
            if resume
            else None
        )
        if repository:
            resumed = repository.campaign
            program, root, model = program or resumed.program, root or resumed.workflow, model or resumed.models
            resumed.rounds = resumed.rounds and (rounds or resumed.rounds)
        loaded, workflow_headers = self.workspace.load_program_for_pins(headers, program, root, model, notes)
        if not workflow_headers:
            raise WhipError(f"no pin is of the workflow `{loaded.workflow.name}`", "`whip pins` lists them")
        evaluator, pins = (
            CandidateEvaluator(self.runtime.manager, loaded, self.workspace.pins, budget, concurrency, progress),
            split_pins(workflow_headers),
        )
        if repository:
            await self.runtime.writer.call_store(setup.require_unchanged, repository, evaluator, pins)
        else:
            directory = None if candidates is None else self.workspace.find_file(candidates)
            repository = await self.runtime.writer.call_store(
                setup.create_campaign, evaluator, pins, campaign, directory, rounds or DEFAULT_ROUNDS
            )
            repository.campaign.notes += notes
        await CampaignRunner(evaluator, repository, pins, setup.prepare_proposer(repository, evaluator)).run_campaign()
        return repository.campaign

    def list_campaigns(self) -> list[Campaign]:
        """Return all stored campaigns, oldest first."""
        from whip.improve.campaign_repository import load_campaign, match_campaign_ids

        ids = match_campaign_ids(self.store.db, None) if self.store.exists else []
        return [load_campaign(self.store.db, id).campaign for id in reversed(ids)]

    def get_campaign(self, id: str) -> Campaign:
        """Return the latest campaign that matches `id`: an id, an id prefix, a campaign name or `last`."""
        from whip.improve.campaign_repository import build_not_found_error, find_campaign

        if not self.store.exists:
            raise build_not_found_error(id, [])
        return find_campaign(self.store.db, id).campaign

    def adopt_candidate(self, candidate: str, *, unconfirmed: bool = False) -> Candidate:
        """Write `candidate`, given as "ID:CANDIDATE", to the program file, unless that changed after the campaign.

        `unconfirmed` allows a candidate that scored better on the unsealed pins but was not tested on a holdout.
        """
        from whip.improve.adopt import adopt_candidate

        id, _, name = candidate.partition(":")
        if not id or not name:
            raise WhipError(f"`{candidate}` does not name a candidate", "write ID:CANDIDATE, such as last:c1")
        id = self.get_campaign(id).campaign
        return adopt_candidate(self.store.db, self.workspace.root, id, name, unconfirmed=unconfirmed)
