"""Decodes stored regeneration records and checks whether they are still valid."""

from functools import lru_cache

import msgspec

from whip.loader.dependencies.file_hashes import ABSENT, REPEATABLE_PREFIX, FileHashes
from whip.loader.dependencies.read_tracking import CHANGED
from whip.loader.program_loader import LoadedProgram
from whip.replay.planner import ReplayPlan
from whip.replay.regenerator import Regeneration
from whip.scoring.builtin_gauges import RunMetrics
from whip.store.tables.evidence import RegenerationRecord

decode_plan = lru_cache(maxsize=256)(msgspec.json.Decoder(ReplayPlan).decode)
decode_reads = lru_cache(maxsize=256)(msgspec.json.Decoder(dict[str, str]).decode)
decode_metrics = msgspec.json.Decoder(RunMetrics).decode


@lru_cache(maxsize=256)
def get_plan_key(plan: ReplayPlan) -> str:
    """Return a key that is equal for plans that execute identically, ignoring `plan.reason`."""
    pairing = (plan.follow, plan.sample_id) if plan.follow or plan.sample_id else ()
    return repr((plan.mode, plan.unexercised, sorted(plan.reexecute), *pairing))


def is_countable(record: RegenerationRecord) -> bool:
    """Return whether the regeneration `record` counts as evidence for a bar.

    It must exercise all of the version's code, replay no recorded outcome after the cut, and be the version's own
    sample.
    """
    plan = decode_plan(record.plan)
    return not (plan.unexercised or plan.follow or plan.sample_id)


def is_fresh(record: RegenerationRecord, files: FileHashes) -> bool:
    return not files.find_changed_paths(decode_reads(record.reads))


def select_representative(records: list[RegenerationRecord], files: FileHashes) -> RegenerationRecord | None:
    """Return the first of `records` that is fresh and countable, else the first fresh one, else None."""
    fresh = [record for record in records if is_fresh(record, files)]
    return next(filter(is_countable, fresh), next(iter(fresh), None))


def collect_reads(regeneration: Regeneration, loaded: LoadedProgram) -> dict[str, str]:
    """Return the hash of each file that `regeneration` depends on. Replayed effects get the file's current hash."""
    paths = regeneration.trace.reads if regeneration.trace else {}
    if not paths and not loaded.script_hashes_by_command and not loaded.source.is_python:
        return paths
    executed_reads: dict[str, str] = {}
    for _, effect in regeneration.own_effects:
        if effect.request.kind in ("exec.command", "http.request") and effect.outward and effect.source:
            paths[REPEATABLE_PREFIX + effect.request.target] = ABSENT
        for path, digest in effect.outcome.reads.items() if effect.outcome and effect.source != "recorded" else ():
            executed_reads[path] = digest if executed_reads.get(path, digest) == digest else CHANGED
    return {
        path: executed_reads[path] if path in executed_reads else loaded.files.hash_path(path) or ABSENT
        for path in paths
    }
