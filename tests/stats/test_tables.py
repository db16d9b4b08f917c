"""Compares the statistics with reference values from closed forms or dynamic programming."""

import random
from functools import cache
from statistics import fmean

import pytest

from whip.errors import WhipError
from whip.program.spec import Bar
from whip.stats.bars import compute_threshold, format_bar, normalize_reading
from whip.stats.betting import EProcess
from whip.stats.drift import detect_drift
from whip.stats.pairs import PairedDifferences, compute_p_better
from whip.stats.posterior import compute_probability_above
from whip.stats.sequential import BarEvidence


def approx_equal(value):
    return pytest.approx(value, rel=1e-5)


def build_readings(passes, failures):
    return [1.0] * passes + [0.0] * failures


@pytest.mark.parametrize(
    ("b", "readings", "e_met", "e_not", "level", "p_bar_met", "best", "pace"),
    [
        (0.9, build_readings(0, 0), 1, 1, 0, 0.204833, 36, None),
        (0.9, build_readings(1, 0), 1.07696, 0.391142, 0, 0.395819, 35, 35),
        (0.9, build_readings(20, 0), 5.06325, 0.0245125, 1, 0.961161, 16, 16),
        (0.9, build_readings(35, 0), 19.6291, 0.00858019, 2, 0.99358, 1, 1),
        (0.9, build_readings(36, 0), 21.544, 0.00804441, 3, 0.994289, 0, 0),
        (0.9, build_readings(95, 5), 1.93845, 0.00185565, 0, 0.962138, 40, 166),
        (0.9, build_readings(0, 2), 0.174033, 50.1962, 0, 0.00111444, 84, None),
        (0.9, build_readings(14, 6), 0.0701657, 4.71427, 0, 0.00531352, 136, None),
        (0.8, build_readings(28, 2), 3.88055, 0.0144154, 1, 0.977033, 11, 28),
        (0.5, build_readings(10, 2), 8.09701, 0.0416658, 2, 0.991606, 2, 5),
        (0.7, [0.9, 0.8, 1, 0.6] * 3, 3.86028, 0.0940382, 1, 0.960011, 6, 14),
        (0.7, [0.5, 0.4] * 5, 0.133328, 158.244, 0, 0.000492488, 23, None),
    ],
)
def test_evidence_level_and_needed_readings_match_reference(b, readings, e_met, e_not, level, p_bar_met, best, pace):
    evidence = BarEvidence(b, readings)

    assert (evidence.e_met, evidence.e_not, evidence.p_bar_met) == (
        approx_equal(e_met),
        approx_equal(e_not),
        approx_equal(p_bar_met),
    )
    assert (evidence.level, evidence.more_needed, evidence.more_at_pace) == (level, best, pace)


@pytest.mark.parametrize(
    ("b", "alpha", "fewest"),
    [
        (0.5, 0.05, [6, 11, 14, 18]),
        (0.8, 0.05, [17, 31, 41, 51]),
        (0.9, 0.05, [36, 64, 86, 105]),
        (0.95, 0.05, [73, 131, 174, 213]),
        (0.99, 0.05, [370, 664, 883, 1080]),
        (0.9, 0.005, [60, 91, 114, 135]),
    ],
)
def test_minimum_sample_size_to_certify(b, alpha, fewest):
    for failures, n in enumerate(fewest):
        evidence = BarEvidence(b, build_readings(n - failures - 1, failures), alpha=alpha)
        assert (evidence.verdict, evidence.more_needed) == ("undetermined", 1)
        evidence.add_reading(1.0)
        assert evidence.verdict == "certified"


def is_significant(b, passes, failures):
    process = EProcess(b)
    process.add_reading(1.0, passes)
    process.add_reading(0.0, failures)
    return process.is_significant()


@cache
def compute_undetermined_bands(b):
    """Return, for each n, the range of failure counts that leaves the bar undetermined. Both bounds are monotonic."""
    lower, upper, bands = 0, 0, []
    for n in range(1, 1001):
        while is_significant(b, n - lower, lower):
            lower += 1
        while upper < n and not is_significant(1 - b, upper + 1, n - upper - 1):
            upper += 1
        bands.append((lower, upper))
    return bands


def compute_operating_characteristic(b, p, pins):
    undetermined, certified, refuted, samples = {0: 1.0}, 0.0, 0.0, 0.0
    for lower, upper in compute_undetermined_bands(b)[:pins]:
        samples += sum(undetermined.values())
        after = {
            f: undetermined.get(f, 0) * p + undetermined.get(f - 1, 0) * (1 - p)
            for f in range(min(undetermined), max(undetermined) + 2)
        }
        certified += sum(mass for f, mass in after.items() if f < lower)
        refuted += sum(mass for f, mass in after.items() if f > upper)
        undetermined = {f: mass for f, mass in after.items() if lower <= f <= upper}
    return certified, refuted, samples


@pytest.mark.parametrize(
    ("b", "p", "with_100", "with_1000"),
    [
        (0.9, 0.8, (0.000331, 0.545156, 70.499), (0.000331, 0.999669, 107.401)),
        (0.9, 0.85, (0.003114, 0.150467, 90.630), (0.003144, 0.936176, 408.436)),
        (0.9, 0.9, (0.029591, 0.021360, 96.484), (0.042481, 0.024420, 939.709)),
        (0.9, 0.95, (0.283929, 0.003068, 86.274), (0.996230, 0.003068, 215.769)),
        (0.9, 0.99, (0.957912, 0.000102, 47.554), (0.999898, 0.000102, 48.180)),
        (0.5, 0.5, (0.030403, 0.030403, 95.006), (0.035317, 0.035317, 933.730)),
        (0.8, 0.8, (0.034948, 0.023144, 95.547), (0.043225, 0.026741, 935.378)),
        (0.99, 0.99, (0.000000, 0.015305, 98.603), (0.031496, 0.017077, 966.417)),
    ],
)
def test_verdict_probabilities_and_mean_sample_size(b, p, with_100, with_1000):
    for pins, (certified, refuted, samples) in ((100, with_100), (1000, with_1000)):
        assert compute_operating_characteristic(b, p, pins) == (
            pytest.approx(certified, abs=1e-6),
            pytest.approx(refuted, abs=1e-6),
            pytest.approx(samples, abs=1e-3),
        )


@pytest.mark.parametrize(
    ("wins", "losses", "expected"),
    [(0, 0, 0.5), (1, 0, 0.818310), (0, 1, 0.181690), (3, 1, 0.839531), (10, 2, 0.991606)],
)
def test_p_better_matches_reference(wins, losses, expected):
    assert compute_p_better(wins, losses) == approx_equal(expected)


@pytest.mark.parametrize(
    ("wins", "losses", "ties", "better", "worse", "non_inferior"),
    [(6, 0, 0, 30.7484, 0.0641431, 40.6692), (0, 0, 70, 1, 1, 16.888), (3, 3, 94, 0.28125, 0.28125, 2.42282)],
)
def test_paired_e_values_match_reference(wins, losses, ties, better, worse, non_inferior):
    pairs = PairedDifferences([1.0] * wins + [-1.0] * losses + [0.0] * ties)

    assert (pairs.wins, pairs.losses, pairs.ties) == (wins, losses, ties)
    assert (pairs.build_superiority_test().e, pairs.build_inferiority_test().e) == (
        approx_equal(better),
        approx_equal(worse),
    )
    assert pairs.build_non_inferiority_test(0.05).e == approx_equal(non_inferior)


def test_estimated_pin_count_is_minimal():
    additional = PairedDifferences([0.0] * 70).build_non_inferiority_test(0.05).estimate_needed_at_current_rate()

    assert PairedDifferences([0.0] * (70 + additional)).build_non_inferiority_test(0.05).is_significant()
    assert not PairedDifferences([0.0] * (69 + additional)).build_non_inferiority_test(0.05).is_significant()
    assert PairedDifferences([0.0] * 70).build_superiority_test().estimate_needed_at_current_rate() is None


@pytest.mark.parametrize(
    ("readings", "r"), [([1], 0.833333), ([0] * 3, 24.375), ([1] * 100, 5), ([1] * 100 + [0, 1, 0, 0], 92.0833)]
)
def test_drift_statistic_matches_reference(readings, r):
    assert detect_drift(readings, 0.9).r == approx_equal(r)


@pytest.mark.parametrize(
    ("p", "mean", "error_of_4000", "streams"),
    [
        pytest.param(0.9, 14018.6, 220.6, 100, marks=pytest.mark.slow),
        (0.85, 471.3, 6.5, 100),
        (0.8, 130.4, 1.3, 250),
        (0.7, 48.2, 0.3, 500),
        (0.5, 22.4, 0.1, 500),
    ],
)
def test_mean_run_length_to_drift_flag(p, mean, error_of_4000, streams):
    rng = random.Random(6)
    length = int(mean * 12)
    alarms = [detect_drift((rng.random() < p for _ in range(length)), 0.9).flagged_at for _ in range(streams)]

    assert fmean(alarms) == pytest.approx(mean, abs=4 * error_of_4000 * (4000 / streams) ** 0.5)


def test_drift_flag_persists_after_recovery():
    drift = detect_drift([0] * 12 + [1] * 500, 0.9)

    assert drift.r < 6
    assert drift.flagged_at == 10


def test_series_posterior_agrees_with_scipy():
    from scipy.special import betainc

    rng = random.Random(1)
    for _ in range(200):
        n, b = rng.choice([3, 40, 2000, 2001]), rng.uniform(0.01, 0.99)
        passes = min(n, max(0, round(rng.gauss(n * b, n**0.5 / 2))))
        exact = betainc(n - passes + 0.5, passes + 0.5, 1 - b)
        assert compute_probability_above(b, passes, n - passes) == pytest.approx(exact, abs=1e-9)


def test_missing_reading_supports_neither_verdict():
    complete, incomplete = BarEvidence(0.9, build_readings(30, 1)), BarEvidence(0.9, [*build_readings(30, 1), None])

    assert incomplete.e_met == approx_equal(BarEvidence(0.9, build_readings(30, 2)).e_met)
    assert incomplete.e_not == approx_equal(BarEvidence(0.9, build_readings(31, 1)).e_not)
    assert incomplete.e_met < complete.e_met and incomplete.e_not < complete.e_not
    assert BarEvidence(0.9, [None] * 500).verdict == "undetermined"


def test_threshold_of_one_is_never_certified_and_one_failure_refutes_it():
    evidence = BarEvidence(1.0, [*build_readings(5000, 0), None])
    assert (evidence.verdict, evidence.more_needed, evidence.level) == ("undetermined", None, 0)

    evidence.add_reading(0.99)
    assert evidence.verdict == "refuted"


def test_large_e_value_stays_finite():
    evidence = BarEvidence(0.5, [0.99] * 5000)

    assert evidence.e_met < float("inf")
    assert evidence.p_bar_met == 1


@pytest.mark.parametrize(
    ("bar", "bounds", "text", "b", "value", "x"),
    [
        (Bar("rate", "at least", 0.9), None, "P(ok) at least 0.9", 0.9, True, 1),
        (Bar("rate", "at most", 0.2, "leak"), None, "P(leak) at most 0.2", 0.8, True, 0),
        (Bar("quantile", "at most", 800, quantile=90), None, "p90 at most 800", 0.9, 800, 1),
        (Bar("quantile", "at least", 3, quantile=10), None, "p10 at least 3", 0.9, 2.9, 0),
        (Bar("mean", "at least", 7), (2, 12), "mean at least 7", 0.5, 10, 0.8),
        (Bar("mean", "at most", 0.3), None, "mean at most 0.3", 0.7, 0.25, 0.75),
    ],
)
def test_every_bar_normalizes_to_threshold_on_mean(bar, bounds, text, b, value, x):
    assert (format_bar(bar), compute_threshold(bar, bounds), normalize_reading(bar, value, bounds)) == (
        text,
        approx_equal(b),
        approx_equal(x),
    )


def test_vacuous_bar_and_out_of_range_score_are_rejected():
    with pytest.raises(WhipError, match="vacuous"):
        compute_threshold(Bar("rate", "at most", 1))
    with pytest.raises(WhipError, match="quantile bar"):
        compute_threshold(Bar("mean", "at most", 800))
    with pytest.raises(WhipError, match="outside the range 0 to 1"):
        normalize_reading(Bar("mean", "at least", 0.5), 7)
