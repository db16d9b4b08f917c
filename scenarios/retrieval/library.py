"""A keyword search over documents.json, standing where a vector store would."""

import json
import re
from itertools import chain, zip_longest
from pathlib import Path

import whip

COMMON_WORDS = {"can", "does", "for", "how", "many", "much", "the", "what", "when", "which", "who", "with"}


@whip.tool(repeatable=True)
def search(collection: str, query: str) -> list[dict]:
    # Opened in the call, so that whip sees the read and knows that an edit to the file makes old evidence stale.
    passages = json.loads(Path(__file__).with_name("documents.json").read_text(encoding="utf-8"))[collection]
    shared = {id: len(words(query) & words(text)) for id, text in passages.items()}
    ranked = sorted(filter(shared.get, shared), key=shared.get, reverse=True)
    return [{"id": id, "text": passages[id]} for id in ranked]


@whip.tool(repeatable=True)
def best(lists: list[list[dict]]) -> list[dict]:
    """Three passages, taken from the lists in turn."""
    return list(filter(None, chain.from_iterable(zip_longest(*lists))))[:3]


@whip.tool(repeatable=True)
def keep(passages: list[dict], weights: list[dict]) -> dict:
    kept = [passage for passage, weight in zip(passages, weights, strict=True) if weight["relevant"]]
    return {"text": "\n".join(passage["text"] for passage in kept), "sources": [passage["id"] for passage in kept]}


def words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{3,}", text.lower()) if word not in COMMON_WORDS}
