"""Writes a candidate into the program's files. No other step of a campaign modifies user files."""

from codecs import BOM_UTF8
from pathlib import Path

from whip.errors import Refused, WhipError
from whip.files import write_files
from whip.improve.campaign_repository import load_campaign
from whip.improve.results import Adoption, Candidate
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.discovery import read_program_text
from whip.runtime.clock import get_time_micros
from whip.runtime.messaging.resolution import get_user_name
from whip.store.backends.base import Database


def adopt_candidate(db: Database, root: Path, campaign: str, candidate: str, *, unconfirmed: bool) -> Candidate:
    with db.transaction(exclusive=True):
        repository = load_campaign(db, campaign)
        selected = repository.get_candidate(candidate)
        _require_adoptable(f"{repository.campaign.campaign}:{selected.id}", selected, unconfirmed)
        files, sources = repository.files[selected.id], repository.campaign.sources
        # A file that only the candidate includes must be unchanged too, but is not written.
        for path, digest in ({path: compute_hash(text) for path, text in files.items()} | sources).items():
            if not (root / path).is_file() or compute_hash(read_program_text(path, root / path)) != digest:
                hint = "run the campaign again on the program as it is, or apply the candidate's diff by hand"
                raise Refused(f"{path} has changed since the campaign began, so nothing was written", hint)
        selected.adopted = Adoption(get_user_name(), get_time_micros(), [path for path in files if path in sources])
        db.execute(*repository.build_candidate_statement(selected))
        _replace_texts({(root / path).resolve(): files[path] for path in selected.adopted.files})
    return selected


def _require_adoptable(name: str, candidate: Candidate, unconfirmed: bool) -> None:
    if candidate.forgotten:
        raise Refused(f"{name} has been erased, since it may have quoted an input that was forgotten")
    if candidate.verdict == "pending":
        raise Refused(f"{name} has no verdict yet", "finish the campaign with `whip improve --resume`")
    if candidate.fate == "unconfirmed" and not unconfirmed:
        raise Refused(f"{name} was not proposed: {candidate.reason}", "to adopt it anyway, pass --unconfirmed")
    if candidate.fate not in ("held", "unconfirmed"):
        raise Refused(f"{name} was rejected: {candidate.reason}")


def _replace_texts(texts: dict[Path, str]) -> None:
    """Replace the content of each file in `texts`, keeping its BOM."""
    try:
        write_files(
            {path: BOM_UTF8 * path.read_bytes().startswith(BOM_UTF8) + text.encode() for path, text in texts.items()}
        )
    except OSError as error:
        raise WhipError(f"cannot write {', '.join(map(str, texts))}: {error.strerror}") from None
