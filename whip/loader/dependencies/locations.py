"""Classifies a path: in the project, beside it, in the operating system, or in the Python installation."""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH100, PTH111, PTH118, PTH120

import os
import sys
from pathlib import Path

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))

EXCLUDED_NAMES = frozenset(
    {".DS_Store", ".git", ".whip", "__pycache__", "dist-packages", "node_modules", "site-packages"}
)
_DEVICE_PREFIXES = ("/dev/", "/proc/", "/sys/")
_SYSTEM_PREFIXES = (
    *("/Library/", "/System/", "/bin/", "/etc/", "/lib/", "/nix/", "/opt/homebrew/", "/private/etc/", "/run/"),
    *("/sbin/", "/usr/", "/var/run/", os.path.expanduser("~/."), os.path.expanduser("~/Library/")),
)


def is_system_path(path: str) -> bool:
    """Return whether the absolute `path` belongs to the operating system or to the user's settings and caches."""
    return f"{path}/".startswith(_SYSTEM_PREFIXES)


def is_virtual_environment(directory: str) -> bool:
    return any(os.access(f"{directory}/{marker}", os.F_OK) for marker in ("pyvenv.cfg", "conda-meta"))


class PathLocator:
    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._prefix = os.path.join(root, "")
        repository = next((parent for parent in root.parents if os.access(parent / ".git", os.F_OK)), root.parent)
        self.workspace = repository if repository != repository.parent else root
        """The directory that moves with the project, such as its repository. Paths in it are stored as relative."""
        directories = {sys.prefix, sys.base_prefix, os.path.dirname(os.__file__), _PACKAGE_DIRECTORY}
        self._installation_prefixes = tuple(
            os.path.join(directory, "") for directory in directories if not root.is_relative_to(directory)
        )

    def get_project_path(self, path: str) -> str | None:
        """Return `path` relative to the root, or None if it is not a project file (outside it, or in a virtualenv)."""
        path = self._resolve_path(path)
        if not path.startswith(self._prefix) or path.startswith(self._installation_prefixes):
            return None
        relative = path[len(self._prefix) :]
        parts = relative.split("/")
        if not EXCLUDED_NAMES.isdisjoint(parts) or (len(parts) > 1 and is_virtual_environment(self._prefix + parts[0])):
            return None
        return relative

    def get_dependency_path(self, path: str) -> str | None:
        """Return the form of `path` that is recorded as a dependency, or None for a device or Python's own files."""
        path = self._resolve_path(path)
        if path.startswith(self._prefix):
            return self.get_project_path(path)
        is_excluded = f"{path}/".startswith((*_DEVICE_PREFIXES, *self._installation_prefixes))
        if is_excluded or not EXCLUDED_NAMES.isdisjoint(path.split("/")):
            return None
        workspace = f"{self.workspace}/"
        is_relative = f"{path}/".startswith(workspace) and (is_system_path(workspace) or not is_system_path(path))
        return os.path.relpath(path, self._root) if is_relative else path

    def _resolve_path(self, path: str) -> str:
        """Return `path` as an absolute path. Resolve symlinks only if they lead into the workspace from outside."""
        path = os.path.abspath(path)
        if path.startswith((self._prefix, *_DEVICE_PREFIXES, *self._installation_prefixes)):
            return path
        real_path = os.path.realpath(path)
        return real_path if real_path.startswith(f"{self.workspace}/") else path
