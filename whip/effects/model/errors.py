"""Errors that a model provider causes. Their class names are exported as the `error.type` of spans."""

from whip.errors import Outage


class ProviderOutage(Outage):
    """A request failed after all retries, or with a permanent error: a bad key, an unknown model or a bad setting."""

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        http_status: int | None = None,
        error_class: str | None = None,
        lost_answer: bool = False,
    ) -> None:
        """`lost_answer` is whether the model may have generated an answer, so that a later attempt resamples it."""
        super().__init__(message, hint)
        self.http_status = http_status
        self.error_class = error_class
        self.lost_answer = lost_answer


class QuotaSpent(ProviderOutage):
    """The provider account has no credit left. The run can resume after credit is added."""
