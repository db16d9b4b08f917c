"""A proxy for a variant that runs in a subprocess, so that the two variants never share a Python module."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from whip.effects.budget import Budget
from whip.errors import Outage, WhipError
from whip.experiments.case_result import Case, CaseOptions
from whip.experiments.cost_estimate import CaseCost
from whip.gate.isolation.rpc import ConnectionClosedError, RpcConnection
from whip.gate.variant import (
    DeclaredEffect,
    EvaluationSettings,
    Progress,
    ReadingsByPin,
    StandInCall,
    StandInCaller,
    Variant,
    VariantProfile,
)
from whip.history.effects import Outcome
from whip.replay.probe import Probe

_EXIT_TIMEOUT_SECONDS = 10


class LoadRequest(Struct, frozen=True):
    """The program that the subprocess must load."""

    root: str
    program: str
    workflow: str | None
    """The root workflow, if the program declares one of this name."""
    models: tuple[str, ...]
    tree: str
    """The commit or directory that the files come from."""
    redirect: tuple[str, str] | None = None
    """The paths of the working tree and of the checkout that replaces it."""


class SharedResources(Struct, frozen=True):
    """The store, pin directory and caps that both processes use."""

    store: str
    pins: str
    max_calls: int | None
    max_spend: float | None


class BudgetUsage(Struct, frozen=True):
    """The model calls and dollars used so far.

    The gate and its baseline subprocess run in turn, and send this with each RPC call and response to share a budget.
    """

    calls: int
    spend: float

    @staticmethod
    def from_budget(budget: Budget) -> BudgetUsage:
        return BudgetUsage(budget.calls, budget.spend)

    def apply_to_budget(self, budget: Budget) -> None:
        budget.calls, budget.spend = self.calls, self.spend


class RemoteVariant:
    profile: VariantProfile

    def __init__(self, sock: socket.socket, budget: Budget) -> None:
        self.other_stand_in: StandInCaller | None = None
        self.connection = RpcConnection(sock, self.call_other_stand_in, self.report_progress)
        self._budget = budget
        self._progress: Progress | None = None

    async def filter_outward(self, effects: list[DeclaredEffect]) -> list[DeclaredEffect]:
        return await self._call_remote(list[DeclaredEffect], "filter_outward", effects)

    async def evaluate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings, progress: Progress
    ) -> dict[str, Case]:
        self._progress = progress
        return await self._call_with_budget(
            tuple[dict[str, Case], BudgetUsage], "evaluate_pins", options_by_pin, settings
        )

    async def probe_pins(self, names: list[str], settings: EvaluationSettings) -> dict[str, Probe]:
        return await self._call_remote(dict[str, Probe], "probe_pins", names, settings)

    async def estimate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings
    ) -> dict[str, CaseCost]:
        return await self._call_remote(dict[str, CaseCost], "estimate_pins", options_by_pin, settings)

    async def score_runs(self, runs: dict[str, str | None], gauges: list[str], concurrency: int) -> ReadingsByPin:
        return await self._call_with_budget(tuple[ReadingsByPin, BudgetUsage], "score_runs", runs, gauges, concurrency)

    async def call_stand_in(self, call: StandInCall) -> Outcome:
        return await self._call_remote(Outcome, "call_stand_in", call)

    async def call_other_stand_in(self, call: StandInCall) -> Outcome | None:
        return await self.other_stand_in(call) if self.other_stand_in else None

    async def report_progress(self, done: int, total: int) -> None:
        if self._progress:
            self._progress(done, total)

    async def _call_with_budget[T](self, returns: type[tuple[T, BudgetUsage]], method: str, *arguments: Any) -> T:
        value, usage = await self._call_remote(returns, method, *arguments, BudgetUsage.from_budget(self._budget))
        usage.apply_to_budget(self._budget)
        return value

    async def _call_remote[T](self, returns: type[T], method: str, *arguments: Any) -> T:
        try:
            return await self.connection.call_method(returns, method, *arguments)
        except ConnectionClosedError:
            raise Outage("the baseline's process died", "its results so far are stored: run the gate again") from None
        except WhipError as error:
            raise type(error)(f"in the baseline: {error.message}", error.hint) from None


@asynccontextmanager
async def start_remote_variant(
    load_request: LoadRequest, store: str, pins: Path, budget: Budget
) -> AsyncIterator[Variant]:
    """Start a subprocess, load `load_request` in it, and yield its proxy. Raise `WhipError` if loading fails."""
    parent_socket, child_socket = socket.socketpair()
    with parent_socket:
        with child_socket:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "whip.gate.isolation.server", str(child_socket.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                start_new_session=True,  # Only the parent receives Ctrl-C, and then closes the connection.
            )
        try:
            variant = RemoteVariant(parent_socket, budget)
            async with variant.connection as connection:
                shared = SharedResources(store, os.fspath(pins), budget.max_calls, budget.max_spend)
                try:
                    variant.profile = await connection.call_method(VariantProfile, "load_program", load_request, shared)
                except ConnectionClosedError:
                    raise WhipError("its process ended while it was importing the tools") from None
                yield variant
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT_SECONDS)
            if process.returncode is None:
                process.kill()
                await process.wait()
