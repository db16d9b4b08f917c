"""Identifiers of facts, firings and effects.

An id is derived from content and position, never from a counter, so it does not depend on the completion order of
concurrent effects and is reproduced by a regeneration.

    fact     3fa9c2d1e07b44aa          hash of class and content; `.2` marks the second fact with that content
    firing   triage@3fa9c2d1e07b44aa   rule name and fact ids
    effect   triage@3fa9c2d1e07b44aa/verdict, with a suffix such as /3 for a part of an `each` or of an agent turn
"""

from collections.abc import Iterable
from hashlib import blake2b

import msgspec

from whip.history.effects import EffectRequest
from whip.schema.types import Json

encode_canonical = msgspec.json.Encoder(order="deterministic").encode


def compute_short_hash(content: bytes) -> str:
    return blake2b(content, digest_size=8).hexdigest()


def compute_input_hash(value: Json) -> str:
    """Return a hash of `value` that is independent of key order."""
    return blake2b(encode_canonical(value), digest_size=16).hexdigest()


def hash_request_content(request: EffectRequest) -> str:
    """Return the hash from which a Python workflow derives the effect id of `request`."""
    return compute_short_hash(encode_canonical((request.kind, request.target, request.args)))


def build_firing_id(rule: str, facts: Iterable[str]) -> str:
    return f"{rule}@{'+'.join(facts)}"


def parse_rule_name(firing_or_effect: str) -> str:
    return firing_or_effect.partition("@")[0]


def parse_fact_ids(firing: str) -> list[str]:
    joined = firing.partition("@")[2]
    return joined.split("+") if joined else []


def parse_firing_id(effect: str) -> str:
    return effect.partition("/")[0]


def parse_slot(effect: str) -> str:
    return effect.split("/", 2)[1]


def build_fact_id(content_hash: str, generation: int) -> str:
    return content_hash if generation == 1 else f"{content_hash}.{generation}"


def derive_child_run_id(parent: str, effect: str) -> str:
    return f"ins_{compute_short_hash(f'{parent} {effect}'.encode())}"
