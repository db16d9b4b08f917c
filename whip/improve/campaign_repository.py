"""Loads and saves campaigns and their candidates."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct, structs

from whip.errors import WhipError, suggest_name
from whip.improve.results import Campaign, Candidate
from whip.scoring.readings import encode_text
from whip.store.backends.base import Database, Statement
from whip.store.tables import campaigns as tables


class _CandidateContent(Struct):
    """The fields of a candidate that may quote a pin. They are stored separately, so that `forget` can erase them."""

    files: dict[str, str]
    diff: str
    fault: str


class CampaignRepository(Struct):
    """One campaign with the source files of its candidates, and the statements that save them."""

    campaign: Campaign
    files: dict[str, dict[str, str]] = {}
    """The source texts that differ from the baseline's, by candidate id and path."""

    def add_candidate(self, source: str, files: dict[str, str]) -> Candidate:
        candidate = Candidate(id=f"c{len(self.campaign.candidates) + 1}", source=source)
        self.campaign.candidates.append(candidate)
        self.files[candidate.id] = files
        return candidate

    def get_candidate(self, id: str) -> Candidate:
        """Return the candidate whose id, source path or file name is `id`."""
        candidates = self.campaign.candidates
        by_file = [entry for entry in candidates if id in (entry.source, entry.source.rpartition("/")[2])]
        if len(matches := [entry for entry in candidates if entry.id == id] or by_file) != 1:
            hint = f"`whip campaigns {self.campaign.campaign}` lists them"
            raise WhipError(f"the campaign {self.campaign.campaign} has no candidate `{id}`", hint)
        return matches[0]

    def build_campaign_statement(self) -> Statement:
        # `stopped` is not stored: it is a message from a server or a judge, and may quote a sealed input.
        record = structs.replace(self.campaign, candidates=[], stopped=None)
        return tables.save_campaign(record.campaign, record.name or "", encode_text(record))

    def build_candidate_statement(self, candidate: Candidate, shown: Iterable[str] = ()) -> Statement:
        """Build the SQL statement that saves `candidate`.

        The first save also records `shown`, the checksums of the pins that the proposing model saw.
        """
        content = encode_text(_CandidateContent(self.files[candidate.id], candidate.diff, candidate.fault))
        record = msgspec.json.encode(structs.replace(candidate, diff="", fault="")).decode()
        number = int(candidate.id[1:])
        return tables.save_candidate(
            self.campaign.campaign, number, candidate.version, encode_text(sorted(shown)), content, record
        )


def load_campaign(db: Database, id: str) -> CampaignRepository:
    record, rows = tables.read_campaign(db, id)
    repository = CampaignRepository(msgspec.json.decode(record, type=Campaign))
    for text, content in rows:
        candidate = msgspec.json.decode(text, type=Candidate)
        stored = (
            _CandidateContent({}, "", "") if content is None else msgspec.json.decode(content, type=_CandidateContent)
        )
        candidate.diff, candidate.fault, candidate.forgotten = stored.diff, stored.fault, content is None
        repository.campaign.candidates.append(candidate)
        repository.files[candidate.id] = stored.files
    return repository


def match_campaign_ids(db: Database, query: str | None) -> list[str]:
    """Return the campaign ids that match `query` (an id, id prefix or name; `last` or None for all), newest first."""
    campaigns = tables.list_campaigns(db)[::-1]
    if query in (None, "last"):
        return [id for id, _ in campaigns]
    if named := [id for id, name in campaigns if query and query in (id, name)]:
        return named
    prefixed = [id for id, _ in campaigns if query and id.startswith(query)]
    if len(prefixed) > 1:
        raise WhipError(f"`{query}` could be {' or '.join(prefixed[:5])}", "give more of the id")
    return prefixed


def find_campaign(db: Database, query: str) -> CampaignRepository:
    if not (ids := match_campaign_ids(db, query)):
        raise build_not_found_error(query, [word for row in tables.list_campaigns(db) for word in row])
    return load_campaign(db, ids[0])


def build_not_found_error(query: str, known: list[str]) -> WhipError:
    return WhipError(f"there is no campaign `{query}`", suggest_name(query, known) or "`whip campaigns` lists them")
