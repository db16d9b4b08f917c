"""Installs each framework's hooks once the framework is imported, and notes those that cannot be intercepted."""

import sys
import threading
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from whip.effects.import_hooks import register_import_hook
from whip.errors import BlockedError
from whip.scope import Scope, current_scope


class _Framework(NamedTuple):
    module: str
    """The module whose import triggers the installation."""
    distribution: str
    major_version: int
    installer: str
    """The function that installs the hooks, as "module:function" within this package."""


_FRAMEWORKS = (
    _Framework("pydantic_ai", "pydantic-ai-slim", 2, "pydantic_ai:install_hooks"),
    _Framework("agents.run", "openai-agents", 0, "openai_agents:install_hooks"),
    _Framework("langchain_core.tools.base", "langchain-core", 1, "langchain:install_hooks"),
    _Framework("mcp.client.client", "mcp", 2, "mcp:install_client_hooks"),
    _Framework("mcp.client.session", "mcp", 2, "mcp:install_session_hooks"),
    _Framework("fastmcp.client.client", "fastmcp-slim", 4, "mcp:install_fastmcp_hooks"),
    _Framework("pydantic_ai.mcp", "pydantic-ai-slim", 2, "mcp:install_pydantic_ai_hooks"),
    _Framework("agents.mcp.server", "openai-agents", 0, "mcp:install_openai_agents_hooks"),
)

_errors: list[tuple[str, str]] = []
"""The message and hint for each imported framework that cannot be intercepted."""
_registration_lock = threading.RLock()


@cache
def _register_import_hooks() -> None:

    for framework in _FRAMEWORKS:
        register_import_hook(framework.module, partial(_install_hooks, framework))


def intercept_frameworks(scope: Scope) -> None:
    """Patch the agent frameworks, now or when they are imported, so that whip intercepts their tool calls.

    If a framework cannot be patched and `scope` belongs to an experiment, stop the experiment.
    """
    with _registration_lock:
        _register_import_hooks()
    _report_errors(scope)


def _report_errors(scope: Scope | None) -> None:
    if _errors and scope:
        scope.stop_experiment(BlockedError(*_errors[0]))


def _install_hooks(framework: _Framework, module: ModuleType) -> None:
    from importlib.metadata import distributions

    if framework.module.startswith("agents.") and "agents.run_context" not in sys.modules:
        return  # The application has a package of that name.
    version = next((found.version for found in distributions(name=framework.distribution)), None)
    adapter, _, installer = framework.installer.partition(":")
    try:
        getattr(import_module(f"{__package__}.{adapter}"), installer)(module)
    except (AttributeError, ImportError) as error:
        cause = str(error)
    else:
        if version is None or version.startswith(f"{framework.major_version}."):
            return
        cause = f"only version {framework.major_version} is supported"
    message = f"whip cannot hold the tools of {framework.distribution} {version or '(unknown version)'}: {cause}"
    _errors.append((message, "install the version that whip's `agents` extra names, or upgrade whip"))
    _report_errors(current_scope.get())
