"""The `--max-calls` and `--max-spend` caps of one command."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec import Struct

from whip.errors import Paused, WhipError
from whip.history.effects import Usage

_RESUME_HINT = "run the same command again to resume"
_ROUNDING_TOLERANCE = 1e-12  # Dollars. Three calls of $0.1 must fit in $0.3.


class Reservation:
    """Dollars reserved for one model call. If `cost` is never set, all of `amount` counts against the cap."""

    __slots__ = ("amount", "cost", "is_for_tool")

    def __init__(self, amount: float) -> None:
        self.amount = amount
        self.cost: float | None = None
        self.is_for_tool = False
        """Whether it is held for a whole tool call, which may itself be waiting for a reservation."""


class ToolUsage(Struct):
    """The highest model usage that one call of a tool has reported."""

    first_call: asyncio.Event | None = None  # Set when the tool's first call has finished.
    max_calls: int = 0
    max_cost: float = 0.0
    is_unpriced: bool = False

    def add_usage(self, usage: Usage) -> None:
        self.max_calls = max(self.max_calls, usage.calls)
        self.max_cost = max(self.max_cost, usage.spend or 0.0)
        self.is_unpriced |= usage.spend is None


class Budget:
    """Enforces caps on model requests, retries included, by reserving each request before it starts.

    `calls` counts the requests started, `spend` is their known cost in dollars, and `unpriced` counts those whose cost
    is unknown.
    """

    def __init__(self, max_calls: int | None = None, max_spend: float | None = None) -> None:
        if max_calls is not None and max_calls < 0:
            raise WhipError(f"--max-calls must be 0 or more, not {max_calls}")
        if max_spend is not None and not 0 <= max_spend < math.inf:
            raise WhipError(f"--max-spend must be 0 or more dollars, not {max_spend}")
        self.max_calls = max_calls
        self.max_spend = max_spend
        self.calls = 0
        self.spend = 0.0
        self.unpriced = 0
        self.tool_usage: dict[str, ToolUsage] = {}
        self._assumed_spend = 0.0  # The sum reserved for finished calls of unknown cost.
        self._highest_cost = 0.0
        self._in_flight: set[Reservation] = set()
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def has_cap(self) -> bool:
        return self.max_calls is not None or self.max_spend is not None

    @asynccontextmanager
    async def reserve_call(
        self, max_cost: float = 0.0, min_cost: float | None = None, *, is_for_tool: bool = False
    ) -> AsyncIterator[Reservation]:
        """Reserve one call and up to `max_cost` dollars for the `async with` block.

        Raise `Paused` if a cap forbids it. If less is left, wait for the calls in flight to release money, then accept
        as little as `min_cost`.
        """
        await self._wait_for_money(max_cost, lambda _: True)
        reservation = self.reserve_now(max_cost, max_cost if min_cost is None else min_cost)
        reservation.is_for_tool = is_for_tool
        try:
            yield reservation
        finally:
            self.release_reservation(reservation)

    async def wait_for_reservation(self, max_cost: float, min_cost: float, *, may_wait: bool) -> Reservation:
        """Reserve one call like `reserve_call`, but the caller must call `release_reservation`.

        It waits only if `may_wait`, and never for a tool's reservation, because the call may be inside that tool.
        """
        await self._wait_for_money(max_cost, lambda reservation: may_wait and not reservation.is_for_tool)
        return self.reserve_now(max_cost, min_cost)

    def reserve_now(self, max_cost: float, min_cost: float) -> Reservation:
        """Reserve one call and `max_cost` dollars, or all that is left, without waiting.

        Raise `Paused` if the call cap is reached or less than `min_cost` is left.
        """
        self.check_calls()
        amount = max_cost
        if self.max_spend is not None and max_cost:
            # A server may bill for more than it was sent, such as its own system prompt, so expect the highest cost.
            amount, required = max(max_cost, self._highest_cost), max(min_cost, self._highest_cost)
            if not self._can_afford(required):
                raise self.build_spend_error(f"the next call needs ${required:.4g} reserved")
            amount = amount if self._can_afford(amount) else self._get_remaining()
        reservation = Reservation(amount)
        self.calls += 1
        self._in_flight.add(reservation)
        return reservation

    def build_truncation_error(self) -> Paused:
        return self.build_spend_error("the remainder was too little for a whole answer", is_truncated=True)

    def build_spend_error(self, detail: str, *, is_truncated: bool = False) -> Paused:
        used = self.spend + self._assumed_spend
        message = f"paused by --max-spend {self.max_spend:g}: ${used:.4g} is used, and {detail}"
        if self.calls <= is_truncated:  # No call completed, so running again with the same cap cannot progress.
            return Paused(f"{message}, so this cap is too low for even one call", "run it again with a higher cap")
        return Paused(message, _RESUME_HINT)

    def check_calls(self) -> None:
        if self.max_calls is not None and self.calls >= self.max_calls:
            raise Paused(f"paused by --max-calls {self.max_calls}: more model calls are needed", _RESUME_HINT)

    def _get_remaining(self) -> float:
        if self.max_spend is None:
            return math.inf
        return self.max_spend - self.spend - self._assumed_spend - sum(call.amount for call in self._in_flight)

    def _can_afford(self, amount: float) -> bool:
        return amount <= self._get_remaining() + _ROUNDING_TOLERANCE

    async def _wait_for_money(self, max_cost: float, is_awaitable: Callable[[Reservation], bool]) -> None:
        """Wait until the budget can afford `max_cost`, or until no reservation in flight satisfies `is_awaitable`."""
        while max_cost and not self._can_afford(max(max_cost, self._highest_cost)):
            self.check_calls()
            if not any(map(is_awaitable, self._in_flight)):
                return
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            await waiter

    def release_reservation(self, reservation: Reservation) -> None:
        self._in_flight.remove(reservation)
        if reservation.cost is None:
            self.unpriced += 1
            self._assumed_spend += reservation.amount
        else:
            self.spend += reservation.cost
            self._highest_cost = max(self._highest_cost, reservation.cost)
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
