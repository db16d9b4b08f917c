"""Readings (a judge's answer for one run) and their conversion to numbers under a gauge's bar."""

from functools import lru_cache
from math import isfinite
from typing import Literal

import msgspec
from msgspec import Struct, structs

from whip.errors import WhipError
from whip.history.ids import encode_canonical
from whip.program.spec import Bar, Gauge
from whip.schema.types import Json
from whip.stats import bars
from whip.stats.pairs import compute_sign

type ReadingStatus = Literal["scored", "failed", "skipped", "missing", "error"]
REASON_LIMIT = 2000
_ANSWER_FORMATS = 'answer true or false, a number, or {"ok": …, "score": …, "reason": …}'


class Reading(Struct, frozen=True, omit_defaults=True):
    """The result of one gauge for one run. `status` is one of:

    scored   the judge answered
    failed   the run failed, which is the worst reading regardless of the judge
    skipped  the gauge does not apply
    missing  the gauge applies but could not be scored, for example because the case is blocked
    error    the judge failed, or a provider was unavailable
    """

    status: ReadingStatus
    ok: bool | None = None
    score: float | None = None
    flags: dict[str, bool] = {}
    """The answer's other booleans, for `P(field)`."""
    reason: str = ""
    fixture: bool = False
    """Whether it depends on the fixture model, and so never counts toward a verdict."""
    outage: bool = False
    """Whether the error is a provider outage, which would affect the next case too."""
    reads: dict[str, str] = {}
    """The project files that the judge read, with their hashes."""

    @property
    def informative(self) -> bool:
        return self.status == "scored" or self.status == "failed"

    @property
    def counts(self) -> bool:
        return self.informative and not self.fixture


PASS, FAIL = Reading("scored", True), Reading("scored", False)
NOT_JUDGED = Reading("skipped", reason="the change does not reach this pin, so no model judged it")
decode_reading = lru_cache(maxsize=4096)(msgspec.json.Decoder(Reading).decode)


def encode_text(value: object) -> str:
    """Return `value` as canonical JSON, in which equal values have equal text."""
    return encode_canonical(value).decode()


def build_error_reading(reason: str) -> Reading:
    return Reading("error", reason=reason[:REASON_LIMIT])


def parse_answer(answer: Json) -> Reading:
    """Convert a judge's `answer` to a reading. An ambiguous one is an error: coercion could make `"false"` a pass."""
    if answer is True or answer is False:
        return PASS if answer else FAIL
    if _is_number(answer):
        return Reading("scored", score=float(answer))
    if not isinstance(answer, dict):
        return _reject_answer(answer, _ANSWER_FORMATS)
    flags = {name: value for name, value in answer.items() if isinstance(value, bool)}
    verdicts = [answer[name] for name in ("ok", "passed") if answer.get(name) is not None]
    score, reason = answer.get("score"), str(answer.get("reason") or "")[:REASON_LIMIT]
    if any(not isinstance(verdict, bool) for verdict in verdicts) or len(set(verdicts)) > 1:
        return _reject_answer(answer, "`ok` (or `passed`) must be either true or false")
    if score is not None and not _is_number(score):
        return _reject_answer(answer, "`score` must be a finite number")
    if flags == {"applies": False} and score is None:
        return Reading("skipped", flags=flags, reason=reason or "the judge says that it does not apply")
    if not flags and score is None:
        return _reject_answer(answer, _ANSWER_FORMATS)
    extra_flags = {name: value for name, value in flags.items() if name not in ("ok", "passed")}
    return Reading(
        "scored", verdicts[0] if verdicts else None, None if score is None else float(score), extra_flags, reason
    )


def _is_number(value: Json) -> bool:
    if isinstance(value, float):
        return isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63


def _reject_answer(answer: Json, expected: str) -> Reading:
    return build_error_reading(f"the judge answered {repr(answer)[:200]}: {expected}")


class Scale(Struct, frozen=True):
    """Converts a gauge's readings to numbers. It is applied on use, so stored readings survive an edit of the bar."""

    bar: Bar | None = None
    bounds: tuple[float, float] | None = None
    lower_is_better: bool = False

    @staticmethod
    def from_gauge(gauge: Gauge) -> Scale:
        return Scale(gauge.bar, gauge.range, gauge.bar is not None and gauge.bar.direction == "at most")

    @property
    def normalized_threshold(self) -> float | None:
        return bars.compute_threshold(self.bar, self.bounds) if self.bar else None

    def validate_reading(self, reading: Reading) -> Reading:
        """Return `reading`, or an error reading if it lacks the field that the bar tests or is out of range."""
        bar = self.bar
        if reading.status != "scored":
            if reading.flags and bar and bar.field in reading.flags and reading.status == "skipped":
                return structs.replace(reading, status="scored")  # The bar is on `applies` itself.
            return reading
        if bar and bar.statistic == "rate":
            if self._get_flag(reading) is None:
                return build_error_reading(
                    f"the bar is on P({bar.field}), but the judge gave no true or false `{bar.field}`"
                )
        elif bar and self.get_value(reading) is None:
            return build_error_reading(f"the bar is `{bars.format_bar(bar)}`, but the judge gave no score")
        if reading.score is not None and (self.bounds or (bar and bar.statistic == "mean")):
            try:
                bars.normalize_score(reading.score, self.bounds or bars.UNIT_RANGE)
            except WhipError as error:
                return structs.replace(reading, status="error", reason=f"the score {error.message}; {error.hint}")
        return reading

    def get_value(self, reading: Reading) -> float | None:
        """Return the score of `reading`, or its boolean mapped to an end of the range, for display."""
        low, high = self.bounds or bars.UNIT_RANGE
        if reading.status == "failed":
            unbounded = self.bounds is None and self.bar is not None and self.bar.statistic == "quantile"
            return None if unbounded else high if self.lower_is_better else low
        if reading.status != "scored":
            return None
        if reading.score is not None:
            return reading.score
        flag = self._get_flag(reading)
        return None if flag is None else high if flag else low

    def normalize_reading(self, reading: Reading) -> float | None:
        """Map `reading` to [0, 1] under the bar, with 1 as the best. Return None without a bar or a usable reading."""
        bar = self.bar
        if bar is None or not self.validate_reading(reading).informative:
            return None
        if reading.status == "failed":
            return 0.0
        value = self._get_flag(reading) if bar.statistic == "rate" else self.get_value(reading)
        return None if value is None else bars.normalize_reading(bar, value, self.bounds)

    def is_passing(self, reading: Reading) -> bool | None:
        """Return whether `reading` passes, or None if it is neither a pass nor a fail (a score under a `mean` bar)."""
        if not self.validate_reading(reading).informative:
            return None
        if reading.status == "failed":
            return False
        if self.bar and self.bar.statistic != "mean":
            return self.normalize_reading(reading) == 1
        if reading.ok is None or reading.score is not None:
            return reading.ok
        return reading.ok != self.lower_is_better

    def compute_difference(self, before: Reading, after: Reading) -> float | None:
        """Return the normalized gain from `before` to `after` (its sign if unbounded), or None if one is unscored."""
        if self.bar:
            old, new = self.normalize_reading(before), self.normalize_reading(after)
            return None if old is None or new is None else new - old
        gain = self._compute_gain(before, after)
        return None if gain is None else gain / (self.bounds[1] - self.bounds[0]) if self.bounds else compute_sign(gain)

    def find_winner(self, before: Reading, after: Reading) -> float | None:
        """Return 1 if `after` is better, -1 if worse, 0 if tied and None if unscored. Scores break ties on the bar."""
        difference = self.compute_difference(before, after)
        if difference is None:
            return None
        return compute_sign(difference or (self._compute_gain(before, after) or 0.0))

    def _compute_gain(self, before: Reading, after: Reading) -> float | None:
        old, new = self.get_value(self.validate_reading(before)), self.get_value(self.validate_reading(after))
        if old is None or new is None:
            return None
        if self.bounds is None and "failed" in (before.status, after.status):
            # Without a range, a score can be worse than the value used for a failure, and must still beat a failure.
            failed_before, failed_after = before.status == "failed", after.status == "failed"
            return 0.0 if old == new else float(failed_before - failed_after)
        return old - new if self.lower_is_better else new - old

    def _get_flag(self, reading: Reading) -> bool | None:
        field = self.bar.field if self.bar else "ok"
        return reading.ok if field in ("ok", "passed") else reading.flags.get(field)
