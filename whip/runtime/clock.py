"""Real and virtual clocks. Times are microseconds since the epoch."""

import time


def get_time_micros() -> int:
    return time.time_ns() // 1000


class Clock:
    """The system clock."""

    is_virtual = False

    def now(self) -> int:
        return time.time_ns() // 1000

    def get_timestamp(self, due: int) -> int:
        """Return the timestamp to record for an event that was due at `due`."""
        return time.time_ns() // 1000

    def set_executing(self, is_executing: bool) -> None:
        """Record whether any effect is executing."""

    def set_paused(self, is_paused: bool) -> None:
        """Pause (True) or resume (False) a virtual clock. Calls nest."""

    def jump_to(self, target: int) -> bool:
        return False


class VirtualClock(Clock):
    """A clock that advances in real time while an effect executes, and otherwise jumps to the next due event."""

    is_virtual = True

    def __init__(self, start: int, horizon: int | None = None) -> None:
        self.horizon = horizon
        """The latest time that the clock may jump to."""
        self._time = start
        self._pause_count, self._is_executing = 0, False
        self._advancing_since: int | None = None

    def now(self) -> int:
        since = self._advancing_since
        return self._time if since is None else self._time + (time.monotonic_ns() - since) // 1000

    def get_timestamp(self, due: int) -> int:
        return due

    def set_executing(self, is_executing: bool) -> None:
        self._is_executing = is_executing
        if (is_advancing := is_executing and not self._pause_count) != (self._advancing_since is not None):
            self._time = self.now()
            self._advancing_since = time.monotonic_ns() if is_advancing else None

    def set_paused(self, is_paused: bool) -> None:
        self._pause_count += 1 if is_paused else -1
        self.set_executing(self._is_executing)

    def jump_to(self, target: int) -> bool:
        if self.horizon is not None and target > self.horizon:
            return False
        self._time = max(self._time, target)
        return True
