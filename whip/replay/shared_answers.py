"""Gives every version that makes the same repeatable request on a pin the same outcome.

Each version's outcomes keep their distribution, while two versions differ only where their requests do.
"""

from collections import Counter
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from whip.history.effects import Outcome
from whip.history.http_calls import is_partial_stream
from whip.history.ids import compute_short_hash, encode_canonical
from whip.history.run_state import Effect
from whip.history.run_tree import RunTree
from whip.replay.request_keys import hash_request
from whip.runtime.executable_program import ExecutableProgram
from whip.store.tables.answers import StoredAnswer

_decode_outcome = msgspec.json.Decoder[Outcome | None](Outcome | None).decode


class SharedAnswer(Struct, frozen=True):
    outcome: Outcome | None
    """None if the run that made the request stopped waiting for it, as at a timeout."""
    duration: int


class SharedAnswers:
    """The effect outcomes stored by earlier regenerations of a pin, which one regeneration may reuse."""

    def __init__(self, program: ExecutableProgram, stored: Iterable[StoredAnswer] = ()) -> None:
        self._program = program
        self._stored: dict[str, list[StoredAnswer]] = {}
        for row in stored:
            self._stored.setdefault(row.request, []).append(row)
        self._occurrences: Counter[str] = Counter()
        self._keys: dict[tuple[str, str], str] = {}

    @property
    def is_empty(self) -> bool:
        return not self._stored

    def assign_key(self, run: str, workflow: str, effect: Effect) -> str:
        """Return the lookup key of `effect`: its request hash and its occurrence number among equal requests.

        Equal requests are thus separate samples, numbered in the order of these calls.
        """
        if (run, effect.id) not in self._keys:
            request_hash = hash_request(self._program, workflow, effect.request)
            self._occurrences[request_hash] += 1
            self._keys[run, effect.id] = f"{request_hash}.{self._occurrences[request_hash]}"
        return self._keys[run, effect.id]

    def find_answer(self, run: str, workflow: str, effect: Effect) -> SharedAnswer | None:
        """Return the stored answer to `effect`, or None. An outcome is ignored if the files that it read have changed.

        An answer without an outcome (the call was abandoned) is returned only if there is no other.
        """
        abandoned = None
        for row in self._stored.get(self.assign_key(run, workflow, effect), ()):
            outcome = _decode_outcome(row.outcome)
            if outcome is None:
                abandoned = SharedAnswer(None, row.duration)
            elif not self._program.loaded.find_changed_reads(outcome.reads):
                return SharedAnswer(outcome, row.duration)
        return abandoned

    def list_new_answers(
        self, pin: str, sample_id: str, root: str, effects: Iterable[tuple[RunTree, Effect]]
    ) -> list[StoredAnswer]:
        """Return a row to store for each of `effects` that the regeneration run `root` executed or abandoned."""
        rows = []
        for run, effect in sorted(effects, key=lambda pair: pair[1].requested_at):
            key = (run.run, effect.id)
            # Without a key, an effect that has no outcome may have repeated a timeout of the recording.
            if effect.outward or effect.source == "recorded" or not (effect.outcome or key in self._keys):
                continue
            request = self.assign_key(run.run, run.state.start.workflow, effect)
            if effect.settled_at and not effect.source and not is_partial_stream(effect.request, effect.outcome):
                files = compute_short_hash(encode_canonical(effect.outcome and effect.outcome.reads))
                duration, outcome = effect.settled_at - effect.requested_at, msgspec.json.encode(effect.outcome)
                rows.append(StoredAnswer(pin, sample_id, request, files, root, duration, outcome.decode()))
        return rows
