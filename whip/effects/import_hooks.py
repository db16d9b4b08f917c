"""Calls a function once a module is imported. `wrapt` does the work, and is loaded only if such a module is."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any


def register_import_hook(module_name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback` with the module `module_name`, at once if it is imported, and otherwise when it is."""
    if module_name in sys.modules:
        callback(__import__(module_name, fromlist=["__name__"]))  # This waits if another thread is importing it.
        return
    _finder.callbacks.setdefault(module_name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _HookFinder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (callbacks := self.callbacks.pop(name, None)):
            return None
        from wrapt import register_post_import_hook

        for callback in callbacks:
            register_post_import_hook(callback, name)
        return find_spec(name)


_finder = _HookFinder()
