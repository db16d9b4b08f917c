"""Formats the result of `whip settle`: the verdict, the missing evidence and the scope of the certificate."""

from collections.abc import Iterator

from whip.experiments.case_result import UNFINISHED
from whip.experiments.removed_pins import format_removed_failures
from whip.experiments.settle import Settlement
from whip.receipts.repository import VERSION_DIGITS
from whip.report.terminal.formatting import format_count, format_list, format_time
from whip.report.terminal.suppose import flatten_reason, format_cost, format_groups, format_probability
from whip.stats.sequential import LEVELS

_MISSING_OUTCOMES = ("blocked", "error", "fixture", "missing")
_MAX_PENDING_REVIEWS = 10
_SELECTION_LABELS = {
    "hand": "picked by hand",
    "failing": "picked for failing",
    "dataset": "from a data set",
    "trace": "imported",
}


def format_settlement(result: Settlement) -> Iterator[str]:
    yield f"settle {result.gauge}: {result.verdict} ({_format_statistics(result)})"
    for format_section in (_format_missing_evidence, _format_samples, _format_provenance):
        yield from (f"  · {line}" for line in format_section(result))
    yield from _format_pending_reviews(result)


def format_basis(gauge: str, *, audited: bool) -> str:
    """Return a sentence that says whether the verdict on `gauge` reflects human reviewers or only the judge."""
    if audited:
        return "audited: the verdict is about what the reviewers would say, even if the judge is wrong"
    return (
        f"unaudited: the verdict is only about what the judge scores; `whip settle {gauge} --audit` has people check it"
    )


def format_audit_counts(input_count: int, review_count: int) -> str:
    return f"audited · {format_count(input_count, 'input')} counted, with {format_count(review_count, 'human verdict')}"


def format_error_event(*, audited: bool) -> str:
    """Return the phrase for the false-positive error whose probability is at most the significance level alpha."""
    return "a false certificate" if audited else "certifying a bar that the judge's scores miss"


def _format_pending_reviews(result: Settlement) -> Iterator[str]:
    if pending := result.pending_reviews:
        yield f"review these with `whip review {result.gauge} RUN --show`, then --pass or --fail, and run this again:"
        yield from (f"  {review.run}  {review.scenario}" for review in pending[:_MAX_PENDING_REVIEWS])
        if len(pending) > _MAX_PENDING_REVIEWS:
            yield f"  and {len(pending) - _MAX_PENDING_REVIEWS:,} more: --json has them all"


def _format_statistics(result: Settlement) -> str:
    level = f"level {result.level}/{LEVELS}"
    if result.audited:
        estimate = "" if result.mean is None or not result.reviews else f" · estimated pass rate {result.mean:.1%}"
        return f"{format_audit_counts(result.n, result.reviews)}{estimate} · {level}"
    if result.p_bar_met is None:
        return f"no informative readings at N=0 · {level}"
    is_pass_fail = result.passed + result.failed == result.n
    observed = (
        f"{result.passed:,} of {result.n:,} passed"
        if is_pass_fail
        else f"N={result.n:,}, mean {result.mean:.4f} of the range"
    )
    return f"{observed} · P(bar met){format_probability(result.p_bar_met)} · {level}"


def _format_missing_evidence(result: Settlement) -> Iterator[str]:
    if not result.certifiable:
        yield f"no sample can certify `{result.bar}`, and one failure refutes it: lower the bar to be able to certify"
    if result.verdict != "undetermined":
        return
    if result.pending_reviews:
        yield f"waiting for {format_count(len(result.pending_reviews), 'human verdict')}; failures would call for more"
        if (shortfall := (result.more_needed or 0) - result.undrawn) > 0:
            yield f"even if all pass, a certificate needs at least {format_count(shortfall, 'more pin')} (whip pin)"
        return
    if result.undrawn:
        cause = (
            "paused"
            if result.paused
            else "stopped by an outage"
            if result.outage
            else "stopped, as no case can be scored"
        )
        yield f"{cause}, with {format_count(result.undrawn, 'input')} not yet sampled"
    if not result.certifiable or any(sample.outcome in (*UNFINISHED, "fixture") for sample in result.draws):
        return  # The missing readings are needed first, before any more pins.
    if result.more_needed is None:
        yield "no likely number of pins would certify this: revisit the program or the bar"
    elif result.more_needed:
        needed = f"{result.more_needed:,} more passing {'pin is' if result.more_needed == 1 else 'pins are'}"
        remedy = (
            ": pin more (whip pin) or revisit the bar" if result.more_needed > result.undrawn + result.holes else ""
        )
        yield f"at least {needed} needed{remedy}"
        if result.n and not result.holes and result.more_at_pace != result.more_needed:
            estimate = result.more_at_pace
            yield (
                f"at this pass rate it would take about {estimate:,} more"
                if estimate
                else "at this pass rate it will not be certified"
            )


def _format_samples(result: Settlement) -> Iterator[str]:
    samples = result.draws
    if failed := [sample.scenario for sample in samples if sample.outcome == "failed"]:
        yield f"failed: {format_list(failed, 5)}"
    if result.holes:
        yield (
            f"{format_count(result.holes, 'sample')} gave no reading, which "
            "counts against both verdicts until it has one:"
        )
    missing = (
        (f"{sample.outcome}: {flatten_reason(sample.reason)}", sample.scenario)
        for sample in samples
        if sample.outcome in _MISSING_OUTCOMES
    )
    yield from format_groups(missing, "")
    if kept := [sample.scenario for sample in samples if sample.run is None]:
        yield f"still in this version's sample, though unpinned or unlabelled: {format_list(kept, 5)}"
    yield from format_removed_failures(result.removed_failures, result.excused_failures)
    for reason, count in result.skipped.items():
        yield f"skipped {count:,}: {reason}"
    for reason, count in list(result.input_replay.items())[:5]:
        yield f"{count:,} ran as input-replay: {reason}"
    if result.unexercised:
        names = format_list(result.unexercised, 5)
        yield f"not exercised: outward {names}, new or edited since the pins were recorded, and held in every case"
    if result.rerolled:
        yield f"{result.rerolled:,} ran again, because a file that they read has changed"
    if result.reused_from:
        yield f"reused {format_count(result.reused, 'reading')}, the oldest from {format_time(result.reused_from)}"


def _format_provenance(result: Settlement) -> Iterator[str]:
    if result.verdict == "undetermined":
        yield f"the level is the strength of the evidence for the bar, and {LEVELS}/{LEVELS} certifies it"
    sampled_count = result.inputs - result.undrawn
    pins = format_count(result.pins, "sealed pin" if result.sealed else "pin")
    attempt = f", attempt {result.attempt}" if result.attempt > 1 else ""
    usage = f" · {format_cost(result.model_calls, result.spend)}" if result.model_calls else ""
    yield (
        f"`{result.bar}` on regen under {result.program} (version {result.version[:VERSION_DIGITS]}{attempt}): "
        f"sampled {sampled_count:,} of {format_count(result.inputs, 'distinct input')} in {pins}{usage}"
    )
    yield format_basis(result.gauge, audited=result.audited)
    event = format_error_event(audited=result.audited)
    if result.tries > 1:
        tried = f"{format_count(result.versions_tried, 'version')} {'has' if result.versions_tried == 1 else 'have'}"
        attempts = f" in {result.tries:,} tries" if result.tries > result.versions_tried else ""
        risk = min(1.0, result.tries * result.alpha)
        yield f"{tried} tried this bar{attempts}, so the risk of {event} among them is up to {risk:.3g}"
    elif result.verdict == "certified":
        yield f"1 version has tried this bar, so the risk of {event} is at most {result.alpha:g}"
    if result.verdict == "certified":
        yield _format_scope(result)


def _format_scope(result: Settlement) -> str:
    if picked := [
        f"{count:,} {_SELECTION_LABELS[method]}"
        for method, count in result.chosen.items()
        if method in _SELECTION_LABELS
    ]:
        return f"it holds for inputs like the pinned ones ({', '.join(picked)}), which need not be like production's"
    caveat = "" if result.sealed else ", unless they were used to tune the program"
    return f"the pins were sampled blind to outcome, so it holds for production's distinct inputs{caveat}"
