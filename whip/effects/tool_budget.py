"""Counts the model usage that tools report against a command's caps."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from whip.effects.budget import Budget, ToolUsage
from whip.effects.call import Call
from whip.errors import WhipError
from whip.history.effects import Outcome, Usage


async def call_within_budget(
    budget: Budget, call: Call, execute: Callable[[], Awaitable[Outcome]], *, is_remote: bool
) -> Outcome:
    """Run `execute`, which makes the tool call `call`, and charge its usage to `budget`. Raise `Paused` at a cap.

    Usage is known only afterwards, so a tool's first call runs alone, and each later one reserves the highest so far.
    """
    history = budget.tool_usage.setdefault(call.request.target, ToolUsage())
    set_queued = call.on_queue or (lambda is_queued: None)
    async with AsyncExitStack() as stack:
        set_queued(True)
        try:
            if history.first_call is None:
                history.first_call = asyncio.Event()
                stack.callback(history.first_call.set)
            else:
                await history.first_call.wait()
            if history.is_unpriced and budget.max_spend is not None:
                raise WhipError(
                    f"--max-spend cannot be enforced: tool `{call.request.target}` reported usage with no known price",
                    "pass `spend=` or a priced `model=` to ctx.report_usage, or use --max-calls",
                )
            reserved_calls, reservation = history.max_calls, None
            if reserved_calls:
                reservation = await stack.enter_async_context(budget.reserve_call(history.max_cost, is_for_tool=True))
                budget.calls += reserved_calls - 1
        finally:
            set_queued(False)
        outcome = await execute()
        usage = outcome.usage if is_remote else _subtract_nested_calls(outcome)
        if reservation:
            reservation.cost = usage.spend if usage else 0.0
        elif usage:
            budget.spend += usage.spend or 0.0
        budget.calls += (usage.calls if usage else 0) - reserved_calls
        if usage:
            history.add_usage(usage)
        return outcome


def _subtract_nested_calls(outcome: Outcome) -> Usage | None:
    """Return the usage in a tool's `outcome` that is not yet charged to the budget, or None if there is none.

    The model calls that were captured inside the tool are subtracted, since each was charged when it started.
    """
    usage = outcome.usage
    if usage is None or usage.calls <= len(outcome.calls):
        return None
    nested_spend = sum(call.outcome.usage.spend or 0.0 for call in outcome.calls if call.outcome.usage)
    spend = None if usage.spend is None else usage.spend - nested_spend
    return Usage(spend=spend, calls=usage.calls - len(outcome.calls))
