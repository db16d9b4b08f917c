"""Cached hashes of the files and other dependencies of a project, fast enough to check before every run."""

# Paths are strings here: they are checked before every run, and pathlib is several times slower.
# ruff: noqa: PTH110, PTH112, PTH114, PTH116, PTH118, PTH123

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pathlib import Path

import msgspec

from whip.config.settings import FILE_NAME, Settings, read_settings
from whip.loader.dependencies import environment, keys
from whip.loader.dependencies.locations import EXCLUDED_NAMES, PathLocator, is_virtual_environment
from whip.loader.dependencies.project_tree import ProjectTree
from whip.loader.dependencies.stat_cache import StatCache
from whip.loader.dependencies.written_files import WrittenFiles

ABSENT = ""
"""The hash recorded for a file that was looked up and did not exist."""

REPEATABLE_PREFIX = "whip.toml: [exec] repeatable for "
"""Prefix of a pseudo-path whose hash says whether a command is repeatable, so that changing that invalidates cases."""

_DEFAULT_WHIP_PATHS = frozenset({FILE_NAME, "improvements.yml", "pins", "releases"})
_MAX_HASHED_DATABASE_BYTES = 32 * 1024 * 1024  # A larger database is identified by its size and modification time.


def _hash_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        hasher = hashlib.sha256()
        while block := file.read(1 << 16):
            hasher.update(block)
        return hasher.hexdigest()


def _list_directory(path: str) -> dict[str, bool]:
    with os.scandir(path) as entries:
        return {entry.name: entry.is_dir() for entry in entries}


def compute_hash(data: object) -> str:
    """Return the hex SHA-256 of `data` if it is bytes, else of its JSON encoding with sorted keys."""
    return hashlib.sha256(data if isinstance(data, bytes) else msgspec.json.encode(data, order="sorted")).hexdigest()


@lru_cache(maxsize=1024)
def hash_text(text: str) -> str:
    return compute_hash(text.encode(errors="backslashreplace"))[:16]


@cache
def _hash_package(module: str) -> str | None:
    from whip.loader.dependencies.distributions import get_versions

    return compute_hash(versions)[:16] if (versions := get_versions(module)) else None


class FileHashes:
    """Computes the current hashes of one project's dependencies: files, directories, variables and packages.

    The module `keys` defines the key of each dependency. Relative paths use `/`.
    """

    def __init__(self, root: Path) -> None:
        self.root = str(root)
        self.locator = PathLocator(root)
        self.get_project_path = self.locator.get_project_path
        self.written = WrittenFiles(root)
        self.tree = ProjectTree(self, compute_hash)
        self.descriptions: dict[str, str] = {}
        """The hash of each loaded tool's description, by its Python reference."""
        self._prefix = os.path.join(self.root, "")
        self._hashes = StatCache(stat.S_ISREG, _hash_file)
        self._listings = StatCache(stat.S_ISDIR, _list_directory)
        self._settings = StatCache(stat.S_ISREG, lambda _: read_settings(root))
        self._dotenv_hashes = StatCache(stat.S_ISREG, lambda path: compute_hash(environment.read_dotenv_values(path)))
        self._whip_paths = StatCache(stat.S_ISREG, lambda _: _list_whip_paths(read_settings(root)))
        self._globs: dict[str, tuple[float, str]] = {}
        self._listing_hashes: dict[str, tuple[object, object, str]] = {}
        self._hashers: dict[str, Callable[[str], str | None]] = {
            keys.DATABASE: self._hash_database,
            keys.DESCRIPTION: self.descriptions.get,
            keys.DOTENV: lambda path: self._dotenv_hashes.get(os.path.join(self.root, path)),
            keys.EXISTS: self._get_file_type,
            keys.LISTING: self._hash_listing,
            keys.MODEL_OVERRIDE: lambda _: keys.CONSTANT,
            keys.PACKAGE: _hash_package,
            keys.SERVED_MODEL: lambda _: keys.CONSTANT,
            keys.SUBPROCESS: lambda _: self.tree.get_scan().digest,
            keys.SYSTEM_FILE: self._hashes.get,
            keys.VARIABLE: self._hash_variable,
            keys.WRITTEN: lambda _: keys.CONSTANT,
        }

    def hash_path(self, path: str) -> str | None:
        """Return the hash of the dependency `path`, or None if it is missing. For a glob, hash all matching files."""
        if ": " in path:
            prefix, name = keys.split_key(path)
            if prefix:
                return self._hashers[prefix](name)
            if path.startswith(REPEATABLE_PREFIX):
                settings, command = self._settings.get(self._prefix + FILE_NAME), path.removeprefix(REPEATABLE_PREFIX)
                return (
                    "yes"
                    if settings and (settings.exec.is_repeatable(command) or settings.http.is_repeatable(command))
                    else "no"
                )
        file_hash = self._hashes.get(path if path.startswith("/") else self._prefix + path)
        if file_hash is not None or "*" not in path:
            return file_hash
        # Cache a glob's hash for one second: thousands of pins may check the same thousands of files.
        expires_at, digest = self._globs.get(path, (0.0, ""))
        if time.monotonic() >= expires_at:
            digest = compute_hash(self.hash_matching_files(path))
            self._globs[path] = (time.monotonic() + 1, digest)
        return digest

    def find_changed_paths(self, reads: Mapping[str, str]) -> list[str]:
        """Return the paths in `reads` whose current hash differs from the recorded one."""
        return [path for path, digest in reads.items() if (self.hash_path(path) or ABSENT) != digest]

    def clear_glob_cache(self) -> None:
        self._globs.clear()
        self.tree.expire_scan()

    def list_whip_paths(self) -> frozenset[str]:
        """Return the relative paths of whip's own files and directories in this project."""
        return self._whip_paths.get(self._prefix + FILE_NAME) or _DEFAULT_WHIP_PATHS

    def list_directory(self, directory: str) -> dict[str, bool]:
        """Map each entry name in `directory` to whether it is a directory."""
        return self._listings.get(directory) or {}

    def hash_matching_files(self, glob: str) -> dict[str, str]:
        """Return the hash of each file that matches `glob`. `**` recurses, and a directory matches all its files."""
        parts = tuple(part for part in glob.split("/") if part not in ("", "."))
        paths = self._expand_glob("/" if glob.startswith("/") else "", parts)
        hashes = ((path, self._hashes.get(os.path.join(self.root, path))) for path in paths)
        return {path: digest for path, digest in hashes if digest is not None}

    def _hash_variable(self, name: str) -> str | None:
        if name == "*":
            return self.tree.get_scan().variables_digest
        value = environment.get_inherited_value(name)
        return None if value is None else hash_text(value)

    def _hash_database(self, path: str) -> str | None:
        """Hash the SQLite file `path` with its write-ahead log. An empty file counts as missing."""
        parts: list[object] = []
        for file in (os.path.join(self.root, path), os.path.join(self.root, f"{path}-wal")):
            with suppress(OSError):
                if size := (status := os.stat(file)).st_size:
                    is_large = size > _MAX_HASHED_DATABASE_BYTES
                    parts.append((size, status.st_mtime_ns) if is_large else self._hashes.get(file))
        return compute_hash(parts) if parts else None

    def _get_file_type(self, path: str) -> str | None:
        path = os.path.join(self.root, path)
        return keys.DIRECTORY if os.path.isdir(path) else "file" if os.path.exists(path) else None

    def _hash_listing(self, path: str) -> str | None:
        """Hash the entry names of the directory `path`, without whip's files and the files that tools write."""
        listing = self._listings.get(os.path.join(self.root, path))
        if listing is None:
            return None
        prefix, written = "" if path == "." else f"{path}/", self.written.load_entries()
        cached = self._listing_hashes.get(path)
        if cached is None or cached[0] is not listing or cached[1] is not written:
            names = self.tree.exclude_whip_files(prefix, listing)
            digest = hash_text("/".join(sorted(name for name in names if prefix + name not in written)))
            cached = self._listing_hashes[path] = (listing, written, digest)
        return cached[2]

    def _expand_glob(self, directory: str, parts: tuple[str, ...]) -> Iterator[str]:
        part, remaining = (parts[0], parts[1:]) if parts else ("**", ())
        if part == "..":
            yield from self._expand_glob(f"{directory}../", remaining)
            return
        if part == "**":
            yield from self._expand_glob(directory, remaining or ("*",))
            if not remaining:
                return
        listing = self.list_directory(os.path.join(self.root, directory))
        for name in [part] if part in listing else listing:
            if name != part and not self._matches_wildcard(directory, name, part, listing[name]):
                continue
            if listing[name]:
                if part == "**" or remaining or part == "*" or name == part:
                    yield from self._expand_glob(f"{directory}{name}/", parts if part == "**" else remaining)
            elif not remaining:
                yield directory + name

    def _matches_wildcard(self, directory: str, name: str, pattern: str, is_directory: bool) -> bool:
        """Return whether `name` matches `pattern`. Wildcards skip hidden names and directory symlinks (may loop)."""
        if (name.startswith(".") and not pattern.startswith(".")) or name in EXCLUDED_NAMES:
            return False
        path = os.path.join(self.root, directory + name)
        if is_directory and (os.path.islink(path) or is_virtual_environment(path)):
            return False
        return fnmatchcase(name, pattern)


def _list_whip_paths(settings: Settings) -> frozenset[str]:
    paths = (settings.pins, settings.store, settings.release.approvers)
    return _DEFAULT_WHIP_PATHS | {os.path.relpath(path, settings.root) for path in paths if path}


@cache
def get_file_hashes(root: Path) -> FileHashes:
    return FileHashes(root)


class FileSnapshot:
    """Records the first result of each file lookup, and detects when a lookup would return a different result."""

    def __init__(self, files: FileHashes) -> None:
        self.files = files
        self._digests: dict[str, str | None] = {}
        self._globs: dict[str, dict[str, str]] = {}
        self._directories: dict[str, tuple[dict[str, bool], set[str]]] = {}
        self._has_conflict = False

    def record_hash(self, path: str, digest: str | None) -> None:
        if self._digests.setdefault(path, digest) != digest:
            self._has_conflict = True

    def untrack_path(self, path: str) -> None:
        self._digests.pop(path, None)

    def hash_path(self, path: str) -> str | None:
        self.record_hash(path, self.files.hash_path(path))
        return self._digests[path]

    def read_file(self, path: str) -> bytes:
        with open(path, "rb") as file:
            content = file.read()
        self.record_hash(path, compute_hash(content))
        return content

    def hash_matching_files(self, glob: str) -> dict[str, str]:
        if glob not in self._globs:
            self._globs[glob] = self.files.hash_matching_files(glob)
        return self._globs[glob]

    def is_directory(self, directory: str, name: str) -> bool | None:
        """Return whether `name` in `directory` is a directory, or None if it is missing, and record the lookup."""
        recorded, queried = self._directories.setdefault(directory, (self.files.list_directory(directory), set()))
        current = self.files.list_directory(directory)
        if name not in queried and current.get(name) != recorded.get(name):
            unqueried = {entry: current[entry] for entry in current.keys() - queried}
            recorded = unqueried | {entry: recorded[entry] for entry in queried & recorded.keys()}
            self._directories[directory] = (recorded, queried)
        queried.add(name)
        return recorded.get(name)

    def has_changed(self) -> bool:
        # Iterate over copies, because tools on other threads add to these dicts.
        files = self.files
        if self._has_conflict or any(files.hash_path(path) != digest for path, digest in self._digests.copy().items()):
            return True
        for directory, (recorded, queried) in self._directories.copy().items():
            current = files.list_directory(directory)
            if current is not recorded and any(
                current.get(name) != recorded.get(name) for name in queried & (current.keys() ^ recorded.keys())
            ):
                return True
        return any(files.hash_matching_files(glob) != hashes for glob, hashes in self._globs.copy().items())
