"""Read-only git queries. Nothing here changes the repository, its index or its working tree."""

import os
from contextlib import suppress
from pathlib import Path

from whip.effects.subprocess_runner import run_process
from whip.errors import WhipError

CHECKOUT_NAME = "tree"
"""The name of the checkout inside the directory that a commit is exported to."""
_NOT_LINKED = (".whip", "__pycache__")


def resolve_commit(root: Path, name: str = "HEAD") -> str | None:
    """Return the commit hash of revision `name`, or None if the revision or the repository does not exist."""
    return _query_git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}") or None


def find_adding_commit(root: Path, file: str) -> str | None:
    return _query_git(root, "log", "-1", "--all", "--diff-filter=A", "--format=%H", "--", file) or None


def get_configured_user_name(root: Path) -> str:
    return _query_git(root, "config", "user.name")


def has_uncommitted_changes(root: Path) -> bool:
    return bool(_query_git(root, "status", "--porcelain", "--", "."))


def list_ignored_paths(root: Path) -> list[str]:
    """Return the git-ignored paths under `root`, relative to it. A wholly ignored directory ends in `/`."""
    ignored = _query_git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return list(filter(None, ignored.split("\0")))


def get_repository_root(root: Path) -> Path:
    return Path(_query_git(root, "rev-parse", "--show-toplevel") or root).resolve()


def export_commit(root: Path, commit: str, directory: Path) -> Path:
    """Check `commit` out into the empty `directory`, and return the path of the project `root` in that checkout."""
    top, tree = get_repository_root(root), directory / CHECKOUT_NAME
    # Use a temporary index, because `git archive` omits files marked export-ignore.
    index = {"GIT_INDEX_FILE": str(directory / "index")}
    for args in (
        ("read-tree", commit),
        ("checkout-index", "--all", "--ignore-skip-worktree-bits", f"--prefix={tree}/"),
    ):
        if problem := run_process(["git", *args], None, top, env=index).error_message:
            raise WhipError(f"cannot check out {commit[:12]}: git {problem}")
    _link_ignored_files(top, tree)
    return tree / root.relative_to(top)


def _link_ignored_files(top: Path, tree: Path) -> None:
    """Symlink the git-ignored files of `top`, such as a trained model, into the checkout `tree`.

    Without them the baseline could fail, which would make any candidate look better.
    """
    for name in list_ignored_paths(top):
        link = tree / name
        if link.name not in _NOT_LINKED and link.parent.resolve().is_relative_to(tree):
            with suppress(OSError):  # The revision has a file of that name, or lacks the parent directory.
                link.symlink_to(top / name)


def _query_git(root: Path, *args: str) -> str:
    finished = run_process(["git", "--no-optional-locks", *args], None, root)
    if finished.exit_code and b"safe.directory" in finished.stderr:  # Otherwise it would look like no repository.
        message = " ".join(finished.stderr.decode(errors="replace").removeprefix("fatal: ").split())
        raise WhipError(f"git: {message}")
    return "" if finished.error_message else os.fsdecode(finished.stdout).rstrip("\n")
