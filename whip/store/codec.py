"""Encodes commits as log rows, and decodes them.

A row is a CRC-32, a flag byte that says whether the row starts a stream, and a JSON array of commits as an LZ4 block.
A block of medium size is replaced by the slower and denser DEFLATE, with a lower-case flag.
The rows that one writer appends to a run form a stream: each is compressed with the preceding text as its dictionary,
so a value that is copied from fact to fact costs a few bytes.

A large value is extracted as a blob and stored once for all runs. It is replaced by its hash between two NUL bytes,
which JSON never contains; substituting each blob back restores the JSON.

Before that, the parts of a large event that earlier events of the run contain are replaced by copies, as in a pin.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from hashlib import sha256

import msgspec
from lz4.block import LZ4BlockError, compress, decompress

from whip.config.redaction import contains_secret, redact_secrets
from whip.history.copies import COPIES_KEY, CommitCopies, expand_commit
from whip.history.deduplication import LARGE_EVENT_BYTES, EventDeduplicator
from whip.history.events import Commit, Event
from whip.schema.types import Json

_STREAM_START, _STREAM_CONTINUATION = b"O", b"C"
_WINDOW_BYTES = 4096  # Part of the stored format. Small, because LZ4 indexes the window again for every row.
_DEFLATE_SIZES = range(120, 16_384)  # Smaller rows gain too few bytes, and larger ones take too long.
_RAW_DEFLATE = -13  # No header, and a window of 8 KB.
_BLOB_THRESHOLD = 2048
_MAX_SEARCHED_ITEMS = 64
_SOURCE_NUMBER = re.compile(rb'"at":\d+,"from":\[(\d{1,18}),')

# Part of the stored format: never change it.
_INITIAL_DICTIONARY = (
    b'{"type":"run.failed","kind":"failure":{"kind":"reason":"{"type":"effect.failed","effect":"'
    b'"usage":{"model":"input_tokens":"output_tokens":"spend":"kind":"schema.coerce","prompt":"provider":"default"'
    b'"mode":"regen","origin":{"scenario":"checksum":"cut_seq":"source":"recorded","answer":"outward":true'
    b'{"type":"mark.reached","mark":"{"type":"run.completed","name":"result","result":{"'
    b'[{"at":1,"events":[{"type":"run.started","run":"ins_","workflow":"","edition":"","input":{"'
    b'{"type":"fact.consumed","fact":""},{"type":"fact.recorded","fact":"","name":"","value":{"'
    b'"}}]},{"at":1,"events":[{"type":"rule.committed","rule":"","firing":"","after":"","waits":[" succeeds"]},'
    b'{"type":"effect.requested","effect":"","request":{"kind":"tool.call","target":"","args":{"},"shape":""}}]}]'
    b'[{"at":1,"events":[{"type":"effect.completed","effect":"","value":{"'
)

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[Commit]).decode
_decode_copies = msgspec.json.Decoder(list[CommitCopies]).decode


class EarlierRowsNeededError(Exception):
    """The rows copy from an event that precedes them."""


class RowEncoder:
    """Encodes the rows of one run, in order."""

    __slots__ = ("_deduplicator", "_shared", "_window")

    def __init__(self, shared_text: Sequence[str], deduplicator: EventDeduplicator) -> None:
        """`shared_text` lists substrings that many runs share, such as the program's long prompts."""
        self._deduplicator = deduplicator
        self._window = b""
        self._shared = [_encode(text)[1:-1] for text in shared_text if len(text) >= _BLOB_THRESHOLD]

    def encode_row(self, commits: list[Commit], seq: int, blobs: dict[str, bytes]) -> bytes:
        """Return the row of `commits`, which follow event `seq`, without secrets. Add its large values to `blobs`."""
        text, deduplicator = _encode(commits), self._deduplicator
        if contains_secret(text):
            text = _encode(commits := redact_secrets(commits))
        if len(text) > LARGE_EVENT_BYTES:
            texts, encode_event = [], partial(self._encode_event, blobs=blobs)
            for commit in commits:
                events = deduplicator.encode_events(commit, seq, encode_event)
                texts.append(b'{"at":%d,"events":[%s]}' % (commit.at, b",".join(events)))
                seq += len(events)
            text = b"[%s]" % b",".join(texts)
            deduplicator.stored_bytes += sum(map(len, blobs.values()))
        else:
            deduplicator.add_commits(commits, seq)
        deduplicator.stored_bytes += len(text)
        flag, window = (_STREAM_CONTINUATION, self._window) if self._window else (_STREAM_START, _INITIAL_DICTIONARY)
        self._window = (window + text[-_WINDOW_BYTES:])[-_WINDOW_BYTES:]
        row: bytes = flag + compress(text, dict=window)
        if len(row) in _DEFLATE_SIZES:
            compressor = zlib.compressobj(wbits=_RAW_DEFLATE, memLevel=5, zdict=window)
            row = flag.lower() + compressor.compress(text) + compressor.flush()
        return zlib.crc32(row).to_bytes(4) + row

    def _encode_event(self, event: object, blobs: dict[str, bytes]) -> bytes:
        text = _encode(event)
        if len(text) > _BLOB_THRESHOLD:
            fields = msgspec.to_builtins(event)
            text = _encode({name: self._extract_blobs(value, blobs) for name, value in fields.items()})
        return text

    def _extract_blobs(self, value: Json, blobs: dict[str, bytes]) -> msgspec.Raw:
        """Encode `value`, moving large parts to `blobs`. Innermost parts go first, so that runs can share them."""
        text = _encode(value)
        if len(text) <= _BLOB_THRESHOLD:
            return msgspec.Raw(text)
        if isinstance(value, str):
            text = self._replace_shared(text, blobs)
        elif len(value) <= _MAX_SEARCHED_ITEMS:
            if isinstance(value, dict):
                text = _encode({name: self._extract_blobs(item, blobs) for name, item in value.items()})
            else:
                text = _encode([self._extract_blobs(item, blobs) for item in value])
        if len(text) > _BLOB_THRESHOLD:
            text = text[:1] + _add_blob(text[1:-1], blobs) + text[-1:]
        return msgspec.Raw(text)

    def _replace_shared(self, text: bytes, blobs: dict[str, bytes]) -> bytes:
        for shared in self._shared:
            if (start := text.find(shared)) >= 0:
                text = text[:start] + _add_blob(shared, blobs) + text[start + len(shared) :]
        return text


def _add_blob(content: bytes, blobs: dict[str, bytes]) -> bytes:
    name = sha256(content).hexdigest()[:32]
    blobs[name] = content
    return b"\0%s\0" % name.encode()


def opens_stream(row: bytes) -> bool:
    """Return whether `row` can be decoded without the preceding rows."""
    return row[4:5].upper() == _STREAM_START


def decode_rows(
    rows: Iterable[bytes], read_blob: Callable[[str], bytes], seq: int
) -> Iterator[tuple[list[Commit], int]]:
    """Yield the commits and the stored size of each of `rows`, which follow event `seq`.

    `read_blob` fetches blobs. An event is kept only until the last copy from it. Raise `ValueError` on corruption.
    """
    texts, error = list[bytes](), None
    try:
        texts.extend(_decompress_rows(rows))
    except ValueError as damage:  # Raised after the intact rows, so that the caller can tell where it is.
        error = damage
    last_uses = {
        int(number): index
        for index, text in enumerate(texts)
        if COPIES_KEY in text
        for number in _SOURCE_NUMBER.findall(text)
    }
    if seq and last_uses and min(last_uses) <= seq:
        raise EarlierRowsNeededError
    sources: dict[int, Event] = {}
    expiring: dict[int, list[int]] = {}
    for index, row_text in enumerate(texts):
        commits = _decode(text := _expand_blobs(row_text, read_blob))
        if last_uses:
            first = seq + 1
            for commit_index, copies in enumerate(_decode_copies(text)):
                commits[commit_index] = expand_commit(commits[commit_index], copies, seq, sources)
                seq += len(copies.events)
            for number in range(first, seq + 1):
                expiring.setdefault(max(last_uses.get(number, 0), index), []).append(number)
            for number in expiring.pop(index, ()):
                del sources[number]
        yield commits, len(text)
    if error:
        raise error


def _decompress_rows(rows: Iterable[bytes]) -> Iterator[bytes]:
    window = None
    for row in rows:
        if zlib.crc32(row[4:]) != int.from_bytes(row[:4]) or len(row) < 5:
            raise ValueError("a row does not match its checksum")
        if opens_stream(row):
            window = _INITIAL_DICTIONARY
        elif window is None:
            raise ValueError("a row continues a stream whose first row is missing")
        try:
            if row[4:5].islower():
                text = zlib.decompressobj(_RAW_DEFLATE, zdict=window).decompress(row[5:])
            else:
                text = decompress(row[5:], dict=window)
        except LZ4BlockError, zlib.error:
            raise ValueError("a row cannot be decompressed against the preceding row") from None
        window = (window + text[-_WINDOW_BYTES:])[-_WINDOW_BYTES:]
        yield text


def _expand_blobs(text: bytes, read_blob: Callable[[str], bytes]) -> bytes:
    if b"\0" not in text:
        return text
    pieces = text.split(b"\0")
    pieces[1::2] = [_expand_blobs(read_blob(name.decode("ascii", "replace")), read_blob) for name in pieces[1::2]]
    return b"".join(pieces)
