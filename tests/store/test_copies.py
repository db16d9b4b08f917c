"""Events that repeat earlier values are stored as copies, in the store and in pins, and are read back exactly."""

import base64
import json
import random
from contextlib import closing
from hashlib import sha256

import msgspec
import pytest

from tests.support.logs import build_start_write
from whip import WhipError
from whip.history import events as ev
from whip.history.effects import EffectRequest
from whip.history.ids import encode_canonical
from whip.pins.model import PinHeader, RecordedLog, Recording, compute_checksum
from whip.pins.repository import PinRepository
from whip.store.log import Stream, Write
from whip.store.store import Store

START = ev.Commit(1, [ev.RunStarted("r", "W", "e", {"in": None})])
COPY_LOOKALIKE = {"copies": [{"to": ["value"], "at": 0, "from": [1, "input"], "range": [0, 1], "size": 99}]}
EQUAL_IN_PYTHON = [1, 1.0, True, 0, 0.0, -0.0, False, {"a": 1, "b": 2}, {"b": 2, "a": 1}]


def generate_text(rng, length):
    alphabet = rng.choice(["x", "ab", 'abc "\\\n\0é😀', "0123456789abcdef"])
    return "".join(rng.choices(alphabet, k=length))


def generate_value(rng, earlier, depth=0):
    """Return a new value, or a variation of one of `earlier`, to which it is added."""
    kind = rng.randrange(9 if depth < 3 else 4)
    if kind == 0:
        return rng.choice([None, "", [], {}, COPY_LOOKALIKE, json.dumps(COPY_LOOKALIKE), *EQUAL_IN_PYTHON])
    if kind == 1 or not earlier:
        value = generate_text(rng, rng.choice([5, 250, 700, 3000]))
    elif kind == 2:
        value = {"text": "t" * 300, "flag": rng.choice(EQUAL_IN_PYTHON)}
    elif kind == 3:
        value = rng.choice(earlier)
    elif kind == 4:
        value = [generate_value(rng, earlier, depth + 1) for _ in range(rng.randrange(6))]
    elif kind == 5:
        keys = rng.sample(["copies", "from", "0", "", *"abcdefghijklmnopq"], rng.choice([1, 3, 18]))
        value = {key: generate_value(rng, earlier, 3 if len(keys) > 3 else depth + 1) for key in keys}
    else:
        value = rng.choice(earlier[-8:])
        items = list(value.items()) if isinstance(value, dict) else value
        start = rng.choice([0, len(items), rng.randint(0, len(items))])
        end = rng.choice([start, min(start + 1, len(items))])
        if isinstance(value, str):
            value = value[:start] + generate_text(rng, 40) + value[end:]
        elif isinstance(value, list):
            value = [*items[:start], generate_value(rng, earlier, depth + 1), *items[end:]]
        else:
            value = dict([*items[:start], (str(rng.random()), generate_value(rng, earlier, 3)), *items[end:]])
    if len(msgspec.json.encode(value)) < 20_000:
        earlier.append(value)
    return value


def generate_commits(rng, earlier, count):
    def generate_event():
        value = generate_value(rng, earlier)
        request = EffectRequest("tool.call", rng.choice("fg"), {"a": value, "b": generate_value(rng, earlier)})
        return rng.choice(
            [
                ev.FactRecorded("f", "Note", value),
                ev.EffectCompleted("e", value),
                ev.EffectRequested("e", request),
                ev.EffectRequested("e", EffectRequest("each", prompt=json.dumps(value), items=(request, request))),
            ]
        )

    return [ev.Commit(index, [generate_event() for _ in range(rng.randint(1, 3))]) for index in range(count)]


def save_pin(directory, log):
    recording = Recording("r", "W", "main.whip", "v", "h", "hand", None, 0, {}, log)
    repository = PinRepository(directory)
    repository.save_pin(PinHeader("p", compute_checksum(recording), recording), recording)
    return repository


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_store_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    commits = generate_commits(rng, [], 60)
    with closing(Store(str(tmp_path / "store.db"))) as store:
        writes, stream, boundaries = [build_start_write("r")], Stream("r", 1), []
        for start in range(0, len(commits), 3):
            boundaries.append((start, stream.seq))
            stream.append_commits(commits[start : start + 3], write := Write())
            writes.append(write)
        store.log.write_batch(writes)
        for start, seq in boundaries[::7]:
            assert msgspec.json.encode(store.log.read_commits("r", seq)) == msgspec.json.encode(commits[start:])


@pytest.mark.parametrize("seed", range(12))
def test_pin_round_trip(tmp_path, seed):
    rng, earlier = random.Random(seed), []
    children = {key: RecordedLog([START, *generate_commits(rng, earlier, 10)]) for key in ("z", "a")}
    log = RecordedLog([START, *generate_commits(rng, earlier, 40)], children)
    repository = save_pin(tmp_path, log)
    pin, path = repository.load_pin("p"), repository.get_path("p")
    assert msgspec.json.encode(pin.recording.log) == msgspec.json.encode(log)
    assert path.stat().st_size < 0.7 * len(msgspec.json.encode(log))
    assert pin.header.checksum == sha256(encode_canonical(pin.recording)).hexdigest()[:32]
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1))
    assert repository.load_pin("p").recording == pin.recording


def test_image_is_stored_once_in_any_wrapping(tmp_path):
    image = base64.b64encode(random.Random(0).randbytes(20_000)).decode()
    values = [
        f"data:image/png;base64,{image}",
        {"source": {"data": image}},
        f"![chart](data:image/jpeg;base64,{image})",
    ]
    commits = [START, *(ev.Commit(2, [ev.FactRecorded("f", "Note", value)]) for value in values)]
    log = RecordedLog(commits, {"child": RecordedLog([ev.Commit(3, [ev.RunStarted("c", "W", "e", {"in": image})])])})
    repository = save_pin(tmp_path, log)
    assert repository.get_path("p").read_text().count(image[5000:5050]) == 1
    assert repository.load_pin("p").recording.log == log


def write_pin_with_copies(directory, copies_by_event, value=()):
    """Write a pin whose event 2 has the list `[1, 2, 3]`, and whose later events have `value` and the given copies."""
    repository = save_pin(directory, RecordedLog([START, ev.Commit(2, [ev.FactRecorded("f", "Note", [1, 2, 3])])]))
    data = json.loads(repository.get_path("p").read_text())
    defaults = {"to": ["value"], "at": 0, "from": [2, "value"], "range": [0, 3], "size": 24}
    event = {"type": "fact.recorded", "fact": "f", "name": "Note", "value": value}
    events = [event | {"copies": [defaults | copy for copy in copies]} for copies in copies_by_event]
    data["recorded"]["log"]["commits"].append({"at": 3, "events": events})
    repository.get_path("p").write_text(json.dumps(data))
    return repository


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        ({"from": [4, "value"]}, r'event 3 has an invalid copy from \[4,"value"\]: there is no earlier event'),
        ({"from": []}, "there is no earlier event"),
        ({"from": [3, "value"]}, "no range from 0 to 3"),
        ({"from": [2, "__class__"]}, "there is no field, key or index '__class__'"),
        ({"from": [2, "value", 7]}, "there is no field, key or index 7"),
        ({"from": [2]}, "no range from 0 to 3"),
        ({"range": [-1, 2]}, "no range from -1 to 2"),
        ({"to": ["name"]}, "its target is not a list with the index 0"),
        ({"to": []}, "its target is not a list"),
        ({"at": 1}, "its target is not a list with the index 1"),
        ({"size": 5}, "its size is 24, not 5"),
        ({"range": "all"}, "Expected `array`"),
        ({}, "does not match its checksum"),
    ],
)
def test_damaged_copy_is_refused(tmp_path, copy, message):
    with pytest.raises(WhipError, match=f"p.json is damaged: .*{message}"):
        write_pin_with_copies(tmp_path, [[copy], []]).load_pin("p")


@pytest.mark.parametrize(
    ("get_size", "message"),
    [(lambda level: 24 << level, "its copies expand to .* and the limit is"), (lambda level: 1000, "not 1,000")],
)
def test_expansion_bomb_is_refused_before_it_expands(tmp_path, get_size, message):
    copies = [
        [{"from": [level + 2, "value"], "range": [0, 3 << level], "size": get_size(level)}] * 2 for level in range(50)
    ]
    with pytest.raises(WhipError, match=message):
        write_pin_with_copies(tmp_path, copies).load_pin("p")


def test_copy_of_own_ancestor_creates_no_cycle(tmp_path):
    copy = {"to": ["value", 0], "from": [3, "value"], "range": [0, 1]}
    with pytest.raises(WhipError, match="does not match its checksum"):
        write_pin_with_copies(tmp_path, [[copy]], value=[[]]).load_pin("p")
