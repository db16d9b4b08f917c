"""A summary of a run's log, used to detect duplicate signals and messages to finished runs."""

from collections.abc import Iterable

from msgspec import Struct

from whip.errors import WhipError
from whip.history import events as ev
from whip.history.ids import compute_input_hash

_END_DESCRIPTIONS = {ev.RunCompleted: "completed", ev.RunFailed: "failed", ev.RunCancelled: "been cancelled"}


class LogSummary(Struct):
    seq: int = 0
    now: int = 0
    end_description: str | None = None
    signal_hashes: dict[str, str] = {}
    """By key, a hash of each signal that has one."""

    @property
    def size(self) -> int:
        """The approximate size in bytes."""
        return 300 + 200 * len(self.signal_hashes)

    def apply_commits(self, commits: Iterable[ev.Commit]) -> None:
        for commit in commits:
            self.seq, self.now = self.seq + len(commit.events), commit.at
            for event in commit.events:
                if type(event) is ev.SignalReceived and event.key is not None:
                    self.signal_hashes[event.key] = _hash_signal(event)
                elif type(event) in _END_DESCRIPTIONS:
                    self.end_description = _END_DESCRIPTIONS[type(event)]

    def is_new(self, run_id: str, message: ev.SignalReceived | ev.CancelRequested) -> bool:
        """Return False if `message` is a duplicate. Raise if its key has other data or the run has finished."""
        if isinstance(message, ev.SignalReceived) and message.key in self.signal_hashes:
            if self.signal_hashes[message.key] != _hash_signal(message):
                raise WhipError(f"run {run_id} was sent another signal under the key {message.key!r}", "use a new key")
            return False
        if self.end_description:
            raise WhipError(f"run {run_id} has already {self.end_description}")
        return True


def _hash_signal(signal: ev.SignalReceived) -> str:
    return compute_input_hash((signal.name, signal.data))
