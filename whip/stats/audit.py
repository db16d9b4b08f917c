"""Combines a judge's verdicts with sampled human verdicts, so that a test of a bar is valid whatever the judge does.

Every input that the judge fails is reviewed, and one that it passes is reviewed with probability `AUDIT_RATE`.
Weighting a sampled failure by 1 / `AUDIT_RATE` makes the estimate unbiased (prediction-powered inference).
"""

from hashlib import sha256

AUDIT_RATE = 0.5


def is_selected_for_review(version: str, judge: str, input_key: str) -> bool:
    """Return true with probability `AUDIT_RATE`, independently of the sample order.

    The hash covers `judge`, because a judge that was tuned on the reviewed inputs needs a new selection.
    """
    return sha256(f"audit {version} {judge} {input_key}".encode()).digest()[0] < 256 * AUDIT_RATE


def format_audit_status(is_audited: bool) -> str:
    return "audited" if is_audited else "unaudited"


def scale_pass_rate(rate: float) -> float:
    """Return the expected mean of `compute_audited_value` if reviewers would pass the fraction `rate` of all inputs."""
    return 1 - AUDIT_RATE * (1 - rate)


def estimate_pass_rate(mean: float) -> float:
    """Estimate the reviewers' pass rate from the `mean` of `compute_audited_value`. Inverts `scale_pass_rate`."""
    return max(0.0, 1 - (1 - mean) / AUDIT_RATE)


def compute_audited_value(*, judge_passed: bool, reviewer_passed: bool | None) -> float:
    """Return the value in [0, 1] of one input. `reviewer_passed` is None if the input needs no review."""
    if reviewer_passed is not False:
        return 1.0
    return 0.0 if judge_passed else 1 - AUDIT_RATE
