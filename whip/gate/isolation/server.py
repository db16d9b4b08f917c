"""The subprocess that runs a baseline. It serves RPC calls from the gate, and exits when the connection closes."""

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from msgspec import structs

from whip.config.settings import read_settings
from whip.effects.budget import Budget
from whip.errors import Refused
from whip.experiments.case_result import Case, CaseOptions
from whip.experiments.cost_estimate import CaseCost
from whip.gate.isolation.client import BudgetUsage, LoadRequest, SharedResources
from whip.gate.isolation.rpc import RpcConnection
from whip.gate.variant import (
    DeclaredEffect,
    EvaluationSettings,
    LocalVariant,
    ReadingsByPin,
    StandInCall,
    VariantProfile,
    load_with_root,
)
from whip.history.effects import Outcome
from whip.history.run_tree import RunTree
from whip.loader.dependencies.file_hashes import get_file_hashes
from whip.loader.program_loader import LoadedProgram, ProgramLoader
from whip.pins.repository import PinRepository
from whip.replay.probe import Probe
from whip.runtime.context import RuntimeContext
from whip.runtime.run_manager import RunManager
from whip.store.store import Store

_GRACE_SECONDS = 5.0


class BaselineServer:
    def __init__(self, sock: socket.socket) -> None:
        self._connection = RpcConnection(
            sock,
            self.load_program,
            self.filter_outward,
            self.evaluate_pins,
            self.probe_pins,
            self.estimate_pins,
            self.score_runs,
            self.call_stand_in,
        )
        self._run_manager: RunManager | None = None

    async def serve_requests(self) -> None:
        async with self._connection as connection:
            await connection.reader_task
        if run_manager := self._run_manager:
            await run_manager.shut_down(_GRACE_SECONDS)
            await run_manager.context.dispatcher.aclose()
            run_manager.store.close()

    async def load_program(self, load_request: LoadRequest, shared: SharedResources) -> VariantProfile:
        _enter_checkout(load_request)
        loader = ProgramLoader(structs.replace(read_settings(Path(load_request.root)), store=shared.store))
        loaded = load_with_root(loader, load_request.program, load_request.workflow, load_request.models)
        self._run_manager = RunManager(
            RuntimeContext(Store(shared.store), loader, _reject_live_run, _skip_live_scoring), own_loop=True
        )
        self._budget = Budget(shared.max_calls, shared.max_spend)
        self._variant = LocalVariant(
            self._run_manager, loaded, PinRepository(Path(shared.pins)), self._budget, load_request.tree
        )
        self._variant.other_stand_in = partial(self._connection.call_method, Outcome, "call_other_stand_in")
        return self._variant.profile

    async def filter_outward(self, effects: list[DeclaredEffect]) -> list[DeclaredEffect]:
        return await self._variant.filter_outward(effects)

    async def evaluate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings, usage: BudgetUsage
    ) -> tuple[dict[str, Case], BudgetUsage]:
        def report_progress(done: int, total: int) -> None:
            if not done % (1 + total // 200):
                self._connection.send_notification("report_progress", done, total)

        usage.apply_to_budget(self._budget)
        return await self._variant.evaluate_pins(options_by_pin, settings, report_progress), BudgetUsage.from_budget(
            self._budget
        )

    async def probe_pins(self, names: list[str], settings: EvaluationSettings) -> dict[str, Probe]:
        return await self._variant.probe_pins(names, settings)

    async def estimate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings
    ) -> dict[str, CaseCost]:
        return await self._variant.estimate_pins(options_by_pin, settings)

    async def score_runs(
        self, runs: dict[str, str | None], gauges: list[str], concurrency: int, usage: BudgetUsage
    ) -> tuple[ReadingsByPin, BudgetUsage]:
        usage.apply_to_budget(self._budget)
        return await self._variant.score_runs(runs, gauges, concurrency), BudgetUsage.from_budget(self._budget)

    async def call_stand_in(self, call: StandInCall) -> Outcome:
        return await self._variant.call_stand_in(call)


def _reject_live_run(loaded: LoadedProgram) -> None:
    raise Refused("a baseline only regenerates")


async def _skip_live_scoring(loaded: LoadedProgram, run_tree: RunTree) -> None:
    """Do nothing: a baseline has no live runs to score."""


def _enter_checkout(load_request: LoadRequest) -> None:
    """Redirect the working directory, `PATH`, `PYTHONPATH` and imports from the working tree to the checkout."""
    if load_request.redirect is None:
        return os.chdir(load_request.root)
    checkout = _CheckoutFinder(*load_request.redirect)
    directory = checkout.redirect_path(str(Path.cwd()))
    for variable in ("PATH", "PYTHONPATH"):
        if variable in os.environ:
            os.environ[variable] = os.pathsep.join(map(checkout.redirect_path, os.environ[variable].split(os.pathsep)))
    search_paths = list(map(checkout.redirect_path, sys.path))
    # A Python subprocess reads the `.pth` files of editable installs again, and they name the working tree.
    if redirected := [path for path in search_paths if path not in sys.path]:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), *redirected)))
    sys.path[:] = search_paths
    get_file_hashes(Path(load_request.root)).locator.workspace = Path(load_request.redirect[1])
    sys.meta_path.insert(0, checkout)
    return os.chdir(
        directory
        if Path(directory).is_relative_to(load_request.redirect[1]) and Path(directory).is_dir()
        else load_request.root
    )


class _CheckoutFinder:
    """An import finder that resolves editable installs in the checkout instead of the working tree."""

    def __init__(self, working_tree: str, checkout: str) -> None:
        self._working_tree, self._checkout = Path(working_tree), Path(checkout)
        self._python_prefixes = [
            path for path in map(Path, (sys.prefix, sys.base_prefix)) if path.is_relative_to(working_tree)
        ]

    def redirect_path(self, path: str) -> str:
        real = Path(path).resolve()
        if not real.is_relative_to(self._working_tree) or any(map(real.is_relative_to, self._python_prefixes)):
            return path
        return str(self._checkout / real.relative_to(self._working_tree))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        hooks = sys.meta_path[sys.meta_path.index(self) + 1 :] if path is None else []
        spec = next(filter(None, (hook.find_spec(name, None) for hook in hooks)), None)
        if spec is None:
            return None
        location = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
        if location is None:
            return None
        package_root = Path(location).parent
        if (redirected := self.redirect_path(str(package_root))) == str(package_root):
            return None
        if checkout_spec := PathFinder.find_spec(name, [redirected]):
            return checkout_spec
        raise ModuleNotFoundError(f"No module named {name!r} in that revision", name=name)


if __name__ == "__main__":
    os.dup2(2, 1)  # Keep what tools print out of the gate's stdout.
    asyncio.run(BaselineServer(socket.socket(fileno=int(sys.argv[1]))).serve_requests())
