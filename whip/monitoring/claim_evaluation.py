"""Evaluates a claim against a metrics file, or against the live runs before and after its release. Pure."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from math import ceil, fsum
from typing import Literal

from msgspec import Struct

from whip.errors import suggest_name
from whip.gate.external.outputs import to_finite_float
from whip.monitoring.claims_file import STATUSES, Claim, parse_number
from whip.schema.types import Json
from whip.scoring.readings import Reading, Scale
from whip.stats.bars import UNIT_RANGE
from whip.stats.betting import ALPHA
from whip.stats.pairs import PairedDifferences, compute_sign

type Verdict = Literal["verified", "regressed", "pending", "skipped"]
LIVE_METRICS = "gauges.NAME.mean, gauges.NAME.pass_rate and quantiles such as gauges.NAME.p90"
_STATISTIC = r"mean|pass_rate|p\d{1,2}"
_NOT_SCALAR = "names a group of values; expected the path of one number"


class ClaimResult(Struct, frozen=True):
    id: str
    metric: str
    baseline: float
    direction: str
    status: str
    """The status in the claims file."""
    now: float | None
    verdict: Verdict
    reason: str
    source: Literal["live", "metrics"] | None = None
    n: int | None = None
    """The number of live readings that `now` is computed from."""
    workflow: str = ""

    @staticmethod
    def from_claim(
        claim: Claim,
        verdict: Verdict,
        reason: str,
        now: float | None = None,
        source: Literal["live", "metrics"] | None = None,
        n: int | None = None,
    ) -> ClaimResult:
        fields = (claim.id, claim.metric, claim.baseline, claim.direction, claim.status)
        return ClaimResult(*fields, now, verdict, reason, source, n)


class ClaimsReport(Struct, frozen=True):
    claims: list[ClaimResult]
    warnings: list[str] = []

    @property
    def counts(self) -> dict[str, int]:
        """The number of claims with each status in the claims file."""
        return {status: sum(claim.status == status for claim in self.claims) for status in STATUSES}

    @property
    def regressed(self) -> list[ClaimResult]:
        return [claim for claim in self.claims if claim.verdict == "regressed"]


def skip_claim(claim: Claim) -> ClaimResult:
    return ClaimResult.from_claim(claim, "skipped", f"the ledger has it as {claim.status}")


def _decide_verdict(claim: Claim, change_sign: float) -> Verdict:
    return (
        "pending" if not change_sign else "verified" if (change_sign > 0) == (claim.direction == "up") else "regressed"
    )


class MetricsDocument:
    """A nested JSON document of metrics, addressed by dotted path. A key may contain dots, as `std.tokens` does."""

    def __init__(self, data: Json, name: str) -> None:
        self._data, self._name = data, name

    def get_metric_error(self, metric: str) -> str | None:
        return _NOT_SCALAR if isinstance(_look_up_path(self._data, metric), dict | list) else None

    def get_value(self, metric: str) -> float | None:
        value = _look_up_path(self._data, metric)
        return parse_number(value) if isinstance(value, str) else to_finite_float(value)

    def evaluate_claim(self, claim: Claim) -> ClaimResult:
        now = self.get_value(claim.metric)
        if now is None:
            cause = "absent from" if _look_up_path(self._data, claim.metric) is None else "not a number in"
            return ClaimResult.from_claim(claim, "pending", f"the metric is {cause} {self._name}", source="metrics")
        change_sign = compute_sign(now - claim.baseline)
        reason = (
            f"it went {'up' if change_sign > 0 else 'down'} from {claim.baseline:g} to {now:g}"
            if change_sign
            else "unchanged"
        )
        return ClaimResult.from_claim(claim, _decide_verdict(claim, change_sign), reason, now, "metrics")


def _look_up_path(data: Json, path: str) -> Json:
    if isinstance(data, list):
        data = {str(index): item for index, item in enumerate(data)}
    if not isinstance(data, dict):
        return None
    if path in data:
        return data[path]
    splits = ((path[: dot.start()], path[dot.end() :]) for dot in re.finditer(r"\.", path))
    return next((v for key, rest in splits if key in data and (v := _look_up_path(data[key], rest)) is not None), None)


def parse_live_metric(metric: str) -> tuple[str, str] | None:
    """Split `metric` into (gauge, statistic), or return None if it is not a metric of live runs."""
    match = re.fullmatch(rf"gauges\.(.+)\.({_STATISTIC})", metric)
    return (match[1], match[2]) if match else None


def get_live_metric_error(metric: str, gauges: Collection[str]) -> str | None:
    if metric in ("gauges", "gauges.std") or metric.removeprefix("gauges.") in gauges:
        return f"{_NOT_SCALAR}: live runs give {LIVE_METRICS}"
    if not metric.startswith("gauges."):
        return None
    name, _, statistic = metric.removeprefix("gauges.").rpartition(".")
    if name not in gauges:
        hint = suggest_name(name or statistic, list(gauges)) or f"expected one of {', '.join(gauges)}"
        return f"names the gauge `{name or statistic}`, which does not exist; {hint}"
    return None if parse_live_metric(metric) else f"ends in `{statistic}`; expected one of {LIVE_METRICS}"


def get_reading_value(statistic: str, scale: Scale, reading: Reading) -> float | None:
    """Return the value that `reading` contributes to `statistic`, or None if the reading does not count."""
    value = scale.is_passing(reading) if statistic == "pass_rate" else scale.get_value(scale.validate_reading(reading))
    return float(value) if reading.counts and value is not None else None


class GaugeSeries:
    """One gauge's values over live runs, for one statistic. `points` are (run start time, value), in time order."""

    def __init__(self, scale: Scale, statistic: str, points: Sequence[tuple[int, float]]) -> None:
        self._quantile = float(statistic[1:]) / 100 if statistic[1:].isdigit() else None
        bounds = scale.bounds or (UNIT_RANGE if scale.bar and scale.bar.statistic == "mean" else None)
        self._span = 1.0 if statistic == "pass_rate" else bounds and bounds[1] - bounds[0]
        self._times = [time for time, _ in points]
        self._values = [value for _, value in points]

    def summarize_since(self, time: int) -> tuple[float | None, int]:
        """Return the statistic over the runs that started at or after `time`, and the number of readings."""
        values = self._values[bisect_left(self._times, time) :]
        return self._compute_statistic(values) if values else None, len(values)

    def evaluate_claim(self, claim: Claim, released_at: int, event: str) -> ClaimResult:
        """Test whether the metric changed as `claim` predicts, by pairing readings from before and after `released_at`.

        `event` describes the release in the result's message.
        """
        now, n = self.summarize_since(released_at)
        if now is None:
            return ClaimResult.from_claim(
                claim, "pending", f"the metric is absent from the live runs since {event}", None, "live", 0
            )
        split_index = len(self._values) - n
        pair_count = min(n, split_index)
        if not pair_count:
            return ClaimResult.from_claim(
                claim, "pending", f"no live readings before {event} to pair with", now, "live", n
            )
        # Pair outward from the release, so that later evaluations of the claim keep the same pairs.
        before, after = (
            self._values[split_index - pair_count : split_index][::-1],
            self._values[split_index : split_index + pair_count],
        )
        pairs = PairedDifferences(self._compute_differences(before, after, claim.baseline))
        up, down = pairs.build_superiority_test(), pairs.build_inferiority_test()
        change_sign, e_process = (1, up) if up.e >= down.e else (-1, down)
        direction, previous = "up" if change_sign > 0 else "down", self._compute_statistic(before)
        strength = (
            f"E={min(e_process.e, 1e300):.3g}, and {1 / ALPHA:g} is needed; {pair_count:,} live pairs around {event}"
        )
        verdict: Verdict = "pending"
        if not e_process.is_significant(ALPHA):
            reason = "no change beyond noise"
        elif compute_sign(self._compute_statistic(after) - previous) != change_sign:
            reason = f"most runs went {direction}, but the statistic did not"
        elif compute_sign(now - claim.baseline) != change_sign:
            reason = f"it went {direction} from {previous:.4g}, but has not passed the ledger's baseline"
        else:
            verdict, reason = (
                _decide_verdict(claim, change_sign),
                f"it went {direction} from {previous:.4g}, beyond noise",
            )
        return ClaimResult.from_claim(claim, verdict, f"{reason} ({strength})", now, "live", n)

    def _compute_differences(self, before: Sequence[float], after: Sequence[float], baseline: float) -> Iterable[float]:
        pairs, span = zip(before, after, strict=True), self._span
        if self._quantile is not None:  # A quantile changes when the fraction of values above it changes.
            return (compute_sign(new - baseline) / 2 - compute_sign(old - baseline) / 2 for old, new in pairs)
        # Round, so that 100,000 pairs have only a few thousand distinct differences to process.
        return (round((new - old) / span, 3) if span else compute_sign(new - old) for old, new in pairs)

    def _compute_statistic(self, values: Sequence[float]) -> float:
        if self._quantile is None:
            return fsum(values) / len(values)
        return sorted(values)[max(0, ceil(self._quantile * len(values)) - 1)]
