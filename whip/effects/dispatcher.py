"""Routes an effect request to its tool, command or model."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from whip.config.settings import Settings
from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.tool import call_tool
from whip.effects.tool_budget import call_within_budget
from whip.history.effects import Outcome
from whip.loader.dependencies.keys import DESCRIPTION
from whip.loader.program_loader import LoadedProgram

if TYPE_CHECKING:
    from whip.effects.model.registry import ModelRegistry

remote_executor: ContextVar[Callable[[LoadedProgram, str, Call], Awaitable[Outcome]] | None] = ContextVar(
    "elsewhere", default=None
)
"""If set, executes tools and commands on a cluster in place of this process."""


class Dispatcher:
    """Executes effect requests. The command and model modules are imported on first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def models(self) -> ModelRegistry:
        from whip.effects.model.registry import ModelRegistry

        return ModelRegistry(self._settings)

    def check_ready(self, loaded: LoadedProgram, budget: Budget | None = None) -> None:
        """Raise `WhipError` if a model of `loaded` lacks its SDK, its key, or a price that `budget` needs."""
        for model in loaded.require_models().values():
            self.models.check_ready(model, budget)

    def execute_effect(
        self, loaded: LoadedProgram, workflow: str, call: Call, budget: Budget | None = None
    ) -> Awaitable[Outcome]:
        """Execute `call` for `workflow`."""
        if budget and budget.has_cap and call.request.kind == "tool.call":
            is_remote = remote_executor.get() is not None and (call.local is None or call.local.is_portable)
            execute = partial(self.execute_effect, loaded, workflow, call)
            return call_within_budget(budget, call, execute, is_remote=is_remote)
        request = call.request
        send, local = remote_executor.get(), call.local
        if local and not (send and local.is_portable):
            return local.execute(call)
        if send and request.kind in ("tool.call", "exec.command"):
            return send(loaded, workflow, call)
        if request.kind == "tool.call":
            return call_tool(loaded.tools[workflow, request.target], call)
        if request.kind == "exec.command":
            from whip.effects.command import run_command

            return run_command(call, self._settings.root, loaded.allows_command(request.target), self._settings)
        return self._call_model(loaded, workflow, call, budget)

    async def _call_model(self, loaded: LoadedProgram, workflow: str, call: Call, budget: Budget | None) -> Outcome:
        request = call.request
        names = request.args["tools"] if request.kind == "agent.step" else ()
        tools = [loaded.program.workflows[workflow].tools[name] for name in names]
        bound_tools = [loaded.tools[workflow, name] for name in names]
        docs, model = {tool.name: tool.description for tool in bound_tools}, loaded.get_model(request.provider)
        outcome = await self.models.call_model(model, call, budget=budget, tools=tools, docs=docs)
        reads = {DESCRIPTION + tool.reference: tool.description_hash for tool in bound_tools}
        return replace(outcome, reads=outcome.reads | reads) if reads else outcome

    async def aclose(self) -> None:
        if "models" in vars(self):
            await self.models.aclose()
