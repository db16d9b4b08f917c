"""Seeded simulations of the audited test. The judge's and the reviewers' verdicts are simulated."""

import random
from statistics import fmean

import pytest

from whip.stats.agreement import compute_kappa, estimate_rate
from whip.stats.audit import compute_audited_value, is_selected_for_review, scale_pass_rate
from whip.stats.sequential import BarEvidence

BAR, TRIAL_COUNT = 0.9, 300


def simulate_trials(mode, true_rate, miss_rate, false_alarm_rate, *, pin_count=4000, trial_count=TRIAL_COUNT):
    """Return the certified share and the mean counts of human verdicts and cases. `mode` names who decides."""
    generator, trials = random.Random(1), []
    for trial in range(trial_count):
        evidence, review_count = BarEvidence(scale_pass_rate(BAR) if mode == "audit" else BAR), 0
        while evidence.verdict == "undetermined" and evidence.n < pin_count:
            is_good = generator.random() < true_rate
            judge_passed = generator.random() < (1 - false_alarm_rate if is_good else miss_rate)
            if mode == "audit":
                is_reviewed = not judge_passed or is_selected_for_review(str(trial), "judge", str(evidence.n))
                x = compute_audited_value(judge_passed=judge_passed, reviewer_passed=is_good if is_reviewed else None)
            else:
                is_reviewed = mode == "reviewers"
                x = float(is_good if is_reviewed else judge_passed)
            evidence.add_reading(x)
            review_count += is_reviewed
        trials.append((evidence.verdict == "certified", review_count, evidence.n))
    return [fmean(column) for column in zip(*trials, strict=True)]


def test_lenient_judge_certifies_a_bad_program_only_without_an_audit():
    assert simulate_trials("audit", 0.85, 0.5, 0.01, trial_count=60)[0] <= 0.05
    assert simulate_trials("judge", 0.85, 0.5, 0.01, pin_count=1000, trial_count=60)[0] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("true_rate", "unaudited_share"), [(0.85, 0.21), (0.9, 0.98)])
def test_false_certificates_stay_within_alpha_under_a_judge_that_misses_half(true_rate, unaudited_share):
    assert simulate_trials("audit", true_rate, 0.5, 0.01)[0] <= 0.05
    unaudited = simulate_trials("judge", true_rate, 0.5, 0.01, pin_count=1000)
    assert unaudited[0] == pytest.approx(unaudited_share, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "review_count", "case_count"),
    [((0.95, 0.1, 0.02), 122, 229), ((0.95, 0.3, 0.05), 143, 264), ((0.99, 0.1, 0.02), 45, 86)],
)
def test_audit_certifies_a_good_program_with_the_expected_number_of_reviews(rates, review_count, case_count):
    certified_share, *counts = simulate_trials("audit", *rates, trial_count=1000)
    assert certified_share >= 0.98
    assert counts == pytest.approx([review_count, case_count], rel=0.15)


@pytest.mark.slow
def test_reviewing_every_case_needs_about_217_verdicts():
    assert simulate_trials("reviewers", 0.95, 0, 0)[1] == pytest.approx(217, rel=0.15)


@pytest.mark.parametrize("miss_rate", [0, 0.3, 1])
def test_expected_audited_value_does_not_depend_on_the_judge(miss_rate):
    caught = compute_audited_value(judge_passed=False, reviewer_passed=False)
    missed = fmean(compute_audited_value(judge_passed=True, reviewer_passed=verdict) for verdict in (False, None))
    assert 0.8 + 0.2 * (miss_rate * missed + (1 - miss_rate) * caught) == pytest.approx(scale_pass_rate(0.8))


def test_wilson_interval_and_kappa_match_hand_computed_values():
    rate = estimate_rate([1] * 2, [1] * 8)
    assert (rate.value, rate.low, rate.high) == pytest.approx((0.2, 0.0567, 0.5098), abs=1e-4)
    assert estimate_rate([], []) is None
    assert compute_kappa(20, 5, 10, 15) == pytest.approx(0.4)
    assert compute_kappa(7, 0, 0, 0) is None
