"""The Jeffreys posterior of a rate. It is for display only and never affects a verdict."""

from math import acos, exp, lgamma, log, pi, sqrt

_MAX_SERIES_TERMS = 2_000
"""Up to this many readings, summing one term per reading is about 100 times faster than importing SciPy."""


def compute_probability_above(b: float, passes: int, failures: int) -> float:
    """Return the posterior probability that the pass rate exceeds `b`, for 0 < b < 1, under a Beta(1/2, 1/2) prior."""
    if passes + failures > _MAX_SERIES_TERMS:
        from scipy.special import betainc

        return float(betainc(failures + 0.5, passes + 0.5, 1 - b))
    if passes == failures and b == 0.5:
        return 0.5

    def compute_term(p: float, q: float) -> float:
        return exp(p * log(1 - b) + q * log(b) + lgamma(p + q) - lgamma(p) - lgamma(q))

    # Start from the prior (the arcsine distribution) and increment each beta parameter by recurrence.
    probability = 2 / pi * acos(sqrt(b))
    probability += sum(compute_term(0.5, s + 0.5) / (s + 0.5) for s in range(passes))
    probability -= sum(compute_term(f + 0.5, passes + 0.5) / (f + 0.5) for f in range(failures))
    return min(1.0, max(0.0, probability))
