"""Creates a new project from the files in `whip/starter`."""

from pathlib import Path

from msgspec import Struct, field

from whip.errors import WhipError

_STARTER_DIRECTORY = Path(__file__).parent.parent / "starter"
_FILES_BY_LANGUAGE = {
    "python": ("python/app.py", "python/new.py", "tickets.csv", "python/whip.toml"),
    "whip": ("whip/triage.whip", "whip/new.whip", "whip/support.py", "tickets.csv", "whip/whip.toml"),
}
"""Paths in the starter directory. The first is the project's program, and the second is its corrected copy."""


class Step(Struct, frozen=True):
    command: str
    why: str


class NewProject(Struct, frozen=True):
    directory: str = field(name="folder")
    created: list[str]
    steps: tuple[Step, ...]


def _list_steps(program: str, new_program: str) -> tuple[Step, ...]:
    return (
        Step(f"""whip run {program} --input '{{"id": "T-1", "text": "I want a refund."}}'""", "Run one ticket."),
        Step(
            """whip pin last at assessed --as refund-case --expect '{"team": "billing"}'""",
            "It went to the wrong team. Keep it as a test case, with the right answer.",
        ),
        Step(f"whip suppose refund-case --program {new_program}", "See whether a changed program does better on it."),
        Step(
            "whip pin at assessed --from tickets.csv --expect-column team --as ticket",
            "One case proves little, so pin a file of labelled tickets.",
        ),
        Step(f"whip settle team_correct --program {new_program}", "Get a verdict on the changed program."),
        Step("whip report", "See it all on one page."),
    )


def create_project(path: str | Path = ".", language: str = "python") -> NewProject:
    """Write the starter project for `language` to `path`. Write nothing if a file there has different content."""
    directory = Path(path)
    starter = {Path(file).name: (_STARTER_DIRECTORY / file).read_bytes() for file in _FILES_BY_LANGUAGE[language]}
    program, new_program, *_ = starter
    try:
        missing = [name for name in starter if not (directory / name).exists(follow_symlinks=False)]
        existing = [name for name in starter if name not in missing]
        if conflicts := [name for name in existing if not _has_content(directory / name, starter[name])]:
            message = f"{directory.resolve()} already has {', '.join(conflicts)}; nothing was written"
            raise WhipError(message, "name a new directory, as in `whip init example`")
        directory.mkdir(parents=True, exist_ok=True)
        for name in missing:
            with (directory / name).open("xb") as file:
                file.write(starter[name])
    except OSError as error:
        raise WhipError(f"cannot make a project in {directory}: {error.strerror}") from None
    return NewProject(str(directory.resolve()), missing, _list_steps(program, new_program))


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
