"""The input that a tool, command or model receives for one attempt at an effect."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from whip.effects.budget import Budget
from whip.history.effects import EffectRequest, Outcome
from whip.loader.model_resolution import ModelResolver
from whip.schema.types import Type


class Call(Struct, frozen=True):
    run_id: str
    key: str
    """The idempotency key: unique to the effect and equal across its attempts, also after a crash."""
    request: EffectRequest
    returns: Type | None
    on_retry: Callable[[int, str], None] | None = None
    """Called with the attempt number and the error message before each retry, to log it."""
    on_queue: Callable[[bool], None] | None = None
    """Called with True and False when the call starts and stops waiting for a cluster worker, to pause its clock."""
    local: LocalEffect | None = None
    holds_outward: bool = False
    """Whether the call is part of an experiment, in which no outward function may execute."""
    may_block: bool = False
    """Whether nothing else is waiting for the event loop, so that it can block briefly for the result."""
    models: ModelResolver | None = None
    """The overrides for the model calls that users' code makes."""
    budget: Budget | None = None
    """The caps on those calls."""


class LocalEffect(Struct, frozen=True):
    """Callbacks that execute an effect in the process of the Python code that requested it.

    They use that code's live objects, such as a client, which the logged request does not contain.
    """

    execute: Callable[[Call], Awaitable[Outcome]]
    stand_in: Callable[[Call], Awaitable[Outcome]] | None = None
    is_idempotent: bool = False
    is_portable: bool = False
    """Whether the request alone suffices to execute it, so that a cluster may."""
