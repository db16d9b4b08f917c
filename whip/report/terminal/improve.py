"""Formats the output of `whip improve`, `whip campaigns` and `whip adopt`."""

from collections.abc import Iterator, Sequence

from whip.improve.holdout import MAX_OPENINGS, get_holdout_alpha, get_min_inputs
from whip.improve.results import UNHELD_OUT, Campaign, Candidate, CandidateComparison, Goals
from whip.program.spec import Reach
from whip.report.terminal.formatting import format_count, format_table, format_time

_REPAIR = "(repair)"
_SHORT_VERSION = 12


def format_campaign_list(campaigns: Sequence[Campaign]) -> Iterator[str]:
    if not campaigns:
        yield "no campaigns yet: start one with `whip improve`"
    rows = [
        (
            campaign.campaign,
            campaign.name or _REPAIR,
            campaign.program,
            format_time(campaign.started_at),
            campaign.status,
            str(len(campaign.candidates)),
            " ".join(candidate.id + " (adopted)" * bool(candidate.adopted) for candidate in campaign.proposed),
            " ".join(campaign.tags),
        )
        for campaign in campaigns
    ]
    header = ("campaign", "name", "program", "started", "status", "candidates", "proposed", "tags")
    yield from format_table(header, rows, right=("candidates",))


def format_campaign(campaign: Campaign, *, in_full: bool) -> Iterator[str]:
    """Yield the lines for `campaign`. Unless `in_full`, only proposed candidates show their evidence and diff."""
    tags = "".join(f" [{tag}]" for tag in campaign.tags)
    summary = f"{len(campaign.proposed)} of {format_count(len(campaign.candidates), 'candidate')} proposed"
    yield f"campaign {campaign.campaign} {campaign.name or _REPAIR}{tags}: {campaign.status}, {summary}"
    yield from (f"  · {line}" for line in _format_setup(campaign))
    for candidate in campaign.candidates:
        detailed = in_full or candidate.verdict == "proposed"
        yield from [""] * (detailed or candidate is campaign.candidates[0])
        yield from _format_candidate(candidate, campaign.goals or Goals(), detailed=detailed)
        yield from [""] * (detailed and not in_full and candidate is not campaign.candidates[-1])
    for candidate in campaign.proposed:
        if not candidate.adopted and not candidate.forgotten:
            yield from ("", f"to adopt it: whip adopt {campaign.campaign}:{candidate.id}")


def _format_setup(campaign: Campaign) -> Iterator[str]:
    pins, goals = campaign.pins, campaign.goals or Goals()
    yield f"baseline: {campaign.program}, version {campaign.version[:_SHORT_VERSION]}"
    objectives = {
        "focus": goals.focus,
        "to reach": [*map(_format_target, goals.targets)],
        "reached, and held": [*map(_format_target, goals.held)],
        "guarded": [*goals.guarded, *(f"{gauge} within {band:g} percent" for gauge, band in goals.bands.items())],
        "may at most double": goals.cost_guards,
        "sacrificed": goals.sacrificed,
    }
    if terms := [f"{label}: {', '.join(names)}" for label, names in objectives.items() if names]:
        yield " · ".join(terms)
    method = "split off by hash" if pins.split else "sealed"
    retired = f", {pins.retired:,} retired" * bool(pins.retired)
    yield f"inputs: {pins.open:,} open, {pins.holdout:,} held out ({method}){retired}"
    if UNHELD_OUT in campaign.tags:
        needed = get_min_inputs(len(goals.focus))
        yield f"it claims nothing: a holdout needs at least {needed} unspent inputs, so pin more (whip pin --seal)"
    else:
        risk = f"each at alpha {get_holdout_alpha(len(goals.focus)):.3g}"
        yield f"holdout: {campaign.openings} of {MAX_OPENINGS} openings used by all campaigns, {risk}"
    if campaign.calls:
        spend = f", ${campaign.spend:.4g}" * (campaign.unpriced < campaign.calls)
        unpriced = f" ({campaign.unpriced:,} of unknown cost)" * bool(campaign.unpriced)
        yield f"{format_count(campaign.calls, 'model call')}{spend}{unpriced}"
    yield from campaign.notes


def _format_target(target: Reach) -> str:
    return f"{target.gauge} {target.direction} {target.threshold:g}"


def _format_candidate(candidate: Candidate, goals: Goals, *, detailed: bool) -> Iterator[str]:
    source = candidate.source + (f", from {candidate.parent}" if candidate.parent else "")
    yield f"{candidate.id} {candidate.verdict} ({source}): {candidate.reason or 'its evaluation has not finished'}"
    error_lines = candidate.fault.splitlines()
    yield from (f"    {line}" for line in (error_lines if detailed else error_lines[:1]))
    if not detailed:
        return
    for label, evidence in (("open pins, searched on", candidate.open), ("holdout", candidate.sealed)):
        if evidence:
            yield f"  {label} (regen, {format_count(evidence.cases, 'case')}):"
            yield from (
                f"    {line}" for line in _format_evidence(evidence, goals, is_holdout=evidence is candidate.sealed)
            )
    if candidate.adopted:
        yield f"  adopted by {candidate.adopted.by}, {format_time(candidate.adopted.at)}"
    if candidate.forgotten:
        yield "  its text has been erased: it may have quoted an input that was forgotten"
    yield from (f"  {line.expandtabs(4)}" for line in candidate.diff.split("\n") if line)


def _format_evidence(evidence: CandidateComparison, goals: Goals, *, is_holdout: bool) -> Iterator[str]:
    named = {*goals.focus, *goals.bands, *(target.gauge for target in goals.held)}
    for name, summary in evidence.gauges.items():
        old, new, pairs = summary.baseline.mean, summary.candidate.mean, summary.pairs
        is_irrelevant = summary.exam.owner == "whip" and name not in named and (old == new or name == "std.latency")
        if old is None or new is None or is_irrelevant:
            continue
        line = f"{name}: {old:.4g} -> {new:.4g} · won {pairs.wins}, lost {pairs.losses}, tied {pairs.ties}"
        line += f" · E={pairs.e_better:.3g}" * (is_holdout and name in goals.focus)
        yield line + " · sacrificed" * (name in goals.sacrificed)


def format_stop_reason(campaign: Campaign) -> str:
    stopped = " ".join((campaign.stopped or "").split())
    hint = f"`whip improve {campaign.campaign} --resume` resumes it, and repeats no model call"
    return f"{'error: ' * (campaign.status == 'outage')}{stopped}\nhint: {hint}"


def format_adoption(candidate: Candidate) -> Iterator[str]:
    if adoption := candidate.adopted:
        yield f"adopted {candidate.id} into {', '.join(adoption.files)} (by {adoption.by})"
    if candidate.fate == "unconfirmed":
        yield "  · no holdout has confirmed it"
    yield "  · it still has to pass the gate: whip gate --baseline HEAD"
