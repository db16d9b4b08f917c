"""Atomic, durable file writes, and a lock for read-modify-write cycles on the files of a directory."""

import fcntl
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_held_locks: set[tuple[int, Path]] = set()
"""The (thread id, directory) of each lock that `lock_directory` holds."""


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Replace or create each file of `contents`, in order. They are on stable storage when this returns.

    Every temporary file is complete before the first is renamed, so a full disk leaves all the files as they were.
    """
    temporaries: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.exists() and not path.is_file():  # A device or a pipe, such as /dev/stdout, cannot be replaced.
                path.write_bytes(content)
                continue
            target = path.resolve()
            _create_directory(target.parent)
            temporary = temporaries[target] = target.with_name(f".{target.name}.{threading.get_native_id()}")
            with temporary.open("wb") as stream:
                with suppress(FileNotFoundError):
                    shutil.copymode(target, temporary)
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
        for target, temporary in temporaries.items():
            temporary.replace(target)
    except BaseException:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()
        raise
    for directory in {target.parent for target in temporaries}:
        sync_directory(directory)


def create_private_directory(directory: Path) -> None:
    """Create `directory` with owner-only permissions. If it is `.whip`, also make git ignore it."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.name == ".whip":
        directory.chmod(0o700)
        (directory / ".gitignore").write_text("*\n")


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to stable storage, so that renames and deletions survive a power failure."""
    with _open_directory(directory) as descriptor:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There, fsync leaves data in the drive's cache.
            with suppress(OSError):  # Network file systems do not support it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold a reentrant lock on `directory` against other threads and processes. Create `directory` if it is missing."""
    key = threading.get_native_id(), directory
    if key in _held_locks:
        yield
        return
    _create_directory(directory)
    with _open_directory(directory) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _held_locks.add(key)
        try:
            yield
        finally:
            _held_locks.remove(key)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a forked child shares the descriptor.


def _create_directory(directory: Path) -> None:
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
