"""Formats the output of `whip review` and `whip agreement`."""

from collections.abc import Iterator

from msgspec.structs import asdict

from whip.experiments.agreement import Agreement
from whip.experiments.reviews import Review, ReviewCase
from whip.report.terminal.formatting import format_count, format_json, format_list, format_table
from whip.report.terminal.suppose import flatten_reason, format_cost
from whip.stats.agreement import CONFIDENCE, Rate

_MAX_DISAGREEMENTS = 20


def format_review(review: Review, *, withdrawn: bool) -> str:
    action = "withdrew" if withdrawn else "recorded"
    return (
        f"{action} {_format_verdict(review.passed)} by {review.reviewer} for `{review.gauge}` on {_format_run(review)}"
    )


def format_review_case(case: ReviewCase) -> Iterator[str]:
    for name, value in asdict(case).items():
        if value not in (None, []) or (name == "result" and case.status == "completed"):
            yield f"{name}: {format_json(value, None)}"


def format_agreement(result: Agreement) -> Iterator[str]:
    if not result.reviewers:
        yield f"agreement {result.gauge}: no human verdicts yet; `whip settle {result.gauge} --audit` asks for them"
        return
    kappa = "undefined" if result.kappa is None else f"{result.kappa:.2f}"
    agreed_count = result.both_passed + result.both_failed
    yield (
        f"agreement {result.gauge}: the judge agrees on {agreed_count:,} of "
        f"{format_count(result.n, 'output')} · kappa {kappa}"
    )
    header = ("", "reviewer: pass", "reviewer: fail")
    rows = [
        ("judge: pass", f"{result.both_passed:,}", f"{result.misses:,}"),
        ("judge: fail", f"{result.false_alarms:,}", f"{result.both_failed:,}"),
    ]
    yield from (f"  {line}" for line in format_table(header, rows, right=header[1:]))
    yield from (f"  · {line}" for line in _format_remarks(result))
    for disagreement in result.disagreements[:_MAX_DISAGREEMENTS]:
        review = disagreement.review
        yield f"{'miss' if disagreement.judge_passed else 'false alarm'}: {_format_run(review)}"
        yield f"  judge: {_format_verdict(disagreement.judge_passed, disagreement.judge_reason)}"
        yield f"  {review.reviewer}: {_format_verdict(review.passed, review.reason)}"
    if (hidden_count := len(result.disagreements) - _MAX_DISAGREEMENTS) > 0:
        yield f"and {format_count(hidden_count, 'more disagreement')}: --json has them all"
    if result.disagreements:
        yield f"`whip review {result.gauge} RUN --show` prints a case"


def _format_remarks(result: Agreement) -> Iterator[str]:
    yield f"miss rate (failures that the judge passes): {_format_rate(result.miss_rate)}"
    yield f"false-alarm rate (passes that the judge fails): {_format_rate(result.false_alarm_rate)}"
    if result.pass_weight != 1:
        yield (
            "audits reviewed a sample of the judge's passes, so each weighs "
            f"{result.pass_weight:.2f} in the rates and kappa"
        )
    yield f"reviewed by {format_list(result.reviewers)}"
    if result.disputed:
        yield f"the reviewers differ on {format_count(result.disputed, 'output')}, where the failure counts"
    for reason, count in list(result.unscored.items())[:5]:
        yield f"left out {count:,}: {flatten_reason(reason)}"
    if result.model_calls:
        yield f"scoring took {format_cost(result.model_calls, result.spend)}"


def _format_rate(rate: Rate | None) -> str:
    return f"{rate.value:.1%} ({CONFIDENCE:.0%} interval {rate.low:.1%} to {rate.high:.1%})" if rate else "no data"


def _format_run(review: Review) -> str:
    return f"{review.scenario} ({review.run})" if review.scenario else review.run


def _format_verdict(passed: bool, reason: str = "") -> str:
    return ("pass" if passed else "fail") + (f" ({flatten_reason(reason)})" if reason else "")
