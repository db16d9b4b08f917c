"""Creates or resumes a campaign. All validation happens here, before any model call is paid for."""

import os
from pathlib import Path

from whip.config.models import ModelSettings
from whip.errors import WhipError, suggest_name
from whip.improve.campaign_repository import CampaignRepository, load_campaign, match_campaign_ids
from whip.improve.candidate_evaluator import CandidateEvaluator
from whip.improve.edits import format_diff, get_rewritable_prompts
from whip.improve.holdout import Holdout, PinSplit, get_input_keys
from whip.improve.results import PROPOSER, Campaign, PinCounts
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.discovery import read_program_text
from whip.runtime.clock import get_time_micros
from whip.scoring.gauge_set import hash_label
from whip.store.backends.base import Database
from whip.store.tables.evidence import get_attempt

MAX_CANDIDATES = 10_000


def create_campaign(
    evaluator: CandidateEvaluator, pins: PinSplit, name: str | None, directory: Path | None, rounds: int
) -> CampaignRepository:
    loaded, declared = evaluator.baseline, evaluator.baseline.workflow.campaigns
    if name is not None and name not in declared:
        hint = f"it has `{'`, `'.join(declared)}`" if declared else f"declare it: campaign {name} {{ ascend GAUGE }}"
        raise WhipError(f"`{loaded.workflow.name}` has no campaign `{name}`", suggest_name(name, [*declared]) or hint)
    holdout = Holdout(evaluator.run_manager.store.db, pins.holdout)
    campaign = Campaign(
        campaign=f"cmp_{os.urandom(4).hex()}",
        name=name,
        workflow=loaded.workflow.name,
        program=loaded.source.path,
        version=loaded.version,
        models=loaded.source.swaps,
        sources={path: compute_hash(text) for path, text in loaded.source.files.items()},
        basis=_hash_basis(evaluator, pins),
        started_at=get_time_micros(),
        rounds=0 if directory else rounds,
        redacted=declared[name].redacted if name else any(other.redacted for other in declared.values()),
        pins=PinCounts(len(get_input_keys(pins.open)), len(holdout.inputs), holdout.retired, pins.is_automatic),
        openings=holdout.count_openings(),
    )
    repository = CampaignRepository(campaign)
    for file in _list_candidate_files(directory, Path(loaded.source.path).suffix) if directory else ():
        candidate = repository.add_candidate(
            evaluator.run_manager.context.loader.get_relative_path(file.absolute()), {}
        )
        try:
            repository.files[candidate.id] = {campaign.program: read_program_text(candidate.source, file)}
        except (WhipError, OSError) as error:
            candidate.set_fate("invalid", "it cannot be read")
            candidate.fault = str(error)
        candidate.diff = format_diff(loaded.source.files, repository.files[candidate.id])
    return repository


def _list_candidate_files(directory: Path, suffix: str) -> list[Path]:
    if not directory.is_dir():
        raise WhipError(f"there is no directory {directory}", f"--candidates takes a directory of {suffix} files")
    files = sorted(file for file in directory.iterdir() if file.suffix.lower() == suffix and file.name[0] != ".")
    if not 0 < len(files) <= MAX_CANDIDATES:
        message = f"{directory} holds {len(files):,} {suffix} files, and a campaign takes from 1 to {MAX_CANDIDATES:,}"
        raise WhipError(message, "each file is a complete program that replaces the baseline")
    return files


def _hash_basis(evaluator: CandidateEvaluator, pins: PinSplit) -> str:
    loaded = evaluator.baseline
    groups = [
        sorted((header.checksum, hash_label(header.expected), header.critical) for header in group)
        for group in (pins.open, pins.holdout, pins.critical)
    ]
    judges = {name: facts.digest for name, facts in evaluator.judges.items()}
    return compute_hash((loaded.version, get_attempt(evaluator.run_manager.store.db, loaded.version), judges, groups))


def find_unfinished_campaign(db: Database, query: str | None) -> CampaignRepository:
    """Return the latest unfinished campaign whose name or id matches `query`."""
    ids = match_campaign_ids(db, query)
    for id in ids:
        if (repository := load_campaign(db, id)).campaign.status != "finished":
            return repository
    subject = f"campaign `{query}`" if query else "campaign"
    cause = f"the campaign {ids[0]} has finished" if ids else f"no {subject} has been started"
    raise WhipError(f"there is nothing to resume: {cause}", "`whip campaigns` lists them")


def require_unchanged(repository: CampaignRepository, evaluator: CandidateEvaluator, pins: PinSplit) -> None:
    campaign, files = repository.campaign, evaluator.baseline.source.files
    same_text = campaign.sources == {path: compute_hash(text) for path, text in files.items()}
    if (
        not same_text
        or campaign.basis != _hash_basis(evaluator, pins)
        or any(candidate.forgotten for candidate in campaign.candidates)
    ):
        subject = "its tools, models, judges or pins have" if same_text else f"{campaign.program} has"
        hint = "omit --resume: a new campaign reuses every case that is still valid"
        raise WhipError(f"{campaign.campaign} cannot resume: {subject} changed since it began", hint)


def prepare_proposer(repository: CampaignRepository, evaluator: CandidateEvaluator) -> ModelSettings | None:
    """Check that all models are usable, and return the proposer's settings, or None if candidates come from files."""
    loaded, dispatch = evaluator.baseline, evaluator.run_manager.context.dispatcher
    dispatch.check_ready(loaded, evaluator.budget)
    if not repository.campaign.rounds:
        return None
    if (model := loaded.settings.models.get(PROPOSER)) is None:
        hint = "add [models.proposer] to whip.toml, or bring your own with --candidates DIR"
        raise WhipError("no model is configured to propose candidates", hint)
    if not get_rewritable_prompts(loaded.program):
        hint = "bring your own candidates with --candidates DIR"
        raise WhipError(f"{loaded.source.path} has no prompt for the proposer to rewrite", hint)
    dispatch.models.check_ready(model, evaluator.budget)
    return model
