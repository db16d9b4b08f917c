"""Runs a subprocess without a shell, in its own process group, with bounded output buffers.

`Popen.communicate` does not serve: it buffers without limit, and waits for any grandchild that inherited a pipe.
"""

import errno
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from whip.schema.validation import MAX_PAYLOAD_BYTES

_STDERR_BYTES = 64 * 1024  # Only the tail is kept, since it usually has the error message.
_POLL_SECONDS = 0.05
_RESOURCE_ERRNOS = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_START_TIMEOUT_SECONDS = 600

type _StopReason = Literal["timeout", "output", "cancelled"]


class ProcessResult(Struct, frozen=True):
    """The result of a subprocess. `exit_code` is 127 if the executable is missing and 126 if it cannot be started."""

    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""
    stop_reason: _StopReason | None = None

    @property
    def error_message(self) -> str | None:
        """The failure as a phrase to follow the command's name, or None on success. It is not redacted."""
        if self.stop_reason == "output":
            return f"wrote more than {MAX_PAYLOAD_BYTES:,} bytes"
        if self.stop_reason:
            return "timed out" if self.stop_reason == "timeout" else "was cancelled"
        if self.exit_code == 0:
            return None
        status = f"exited with {self.exit_code}" if self.exit_code > 0 else f"was killed by signal {-self.exit_code}"
        stderr_text = self.stderr.decode(errors="replace").strip()
        return f"{status}: {stderr_text}" if stderr_text else status


def run_process(
    argv: Sequence[str],
    stdin: bytes | str | None,
    cwd: Path,
    timeout: float | None = None,
    *,
    env: Mapping[str, str] | None = None,
) -> ProcessResult:
    """Run `argv` and block until it exits. `timeout` is in seconds, and `env` extends this process's environment."""
    return _Process(argv, stdin, cwd, timeout, env).run_to_exit()


async def arun_process(
    argv: Sequence[str],
    stdin: bytes | str | None,
    cwd: Path,
    timeout: float | None = None,
    *,
    env: Mapping[str, str] | None = None,
) -> ProcessResult:
    """Run `argv` like `run_process`, on a worker thread. Cancellation kills its process group."""
    from whip.effects.thread_pool import run_in_thread

    process = _Process(argv, stdin, cwd, timeout, env)
    try:
        return await run_in_thread(process.run_to_exit)
    finally:
        process.kill_group("cancelled")


class _Process:
    def __init__(
        self,
        argv: Sequence[str],
        stdin: bytes | str | None,
        cwd: Path,
        timeout: float | None,
        env: Mapping[str, str] | None,
    ) -> None:
        self._argv = list(argv)
        self._stdin = memoryview(stdin.encode() if isinstance(stdin, str) else stdin or b"")
        self._cwd = cwd
        self._timeout = timeout
        self._env = {**os.environ, **env} if env else None
        self._child: subprocess.Popen[bytes] | None = None
        self._stop_reason: _StopReason | None = None

    def kill_group(self, reason: _StopReason) -> None:
        self._stop_reason = self._stop_reason or reason
        if self._child is not None and self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def run_to_exit(self) -> ProcessResult:
        try:
            child = self._child = self._start_child()
        except (OSError, ValueError) as error:
            cause = f"cannot run {self._argv[0]}: {getattr(error, 'strerror', None) or error}"
            return ProcessResult(
                127 if isinstance(error, FileNotFoundError) else 126, b"", cause.encode(errors="replace")
            )
        with child:
            try:
                stdout, stderr = self._collect_output(child)
            finally:
                stop_reason = self._stop_reason
                self.kill_group("cancelled")  # The child is still running only after an exception such as Ctrl-C.
        return ProcessResult(child.returncode, bytes(stdout), bytes(stderr), stop_reason)

    def _start_child(self) -> subprocess.Popen[bytes]:
        """Start the child, and retry while the system has no free processes, file descriptors or memory."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while True:
            try:
                return subprocess.Popen(
                    self._argv,
                    stdin=subprocess.PIPE if self._stdin else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    bufsize=0,
                    cwd=self._cwd,
                    env=self._env,
                    start_new_session=True,
                )
            except OSError as error:
                if error.errno not in _RESOURCE_ERRNOS or self._stop_reason or time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_SECONDS)

    def _collect_output(self, child: subprocess.Popen[bytes]) -> tuple[bytearray, bytearray]:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        stdout, stderr = bytearray(), bytearray()
        with selectors.PollSelector() as pipes:
            for pipe, buffer in ((child.stdout, stdout), (child.stderr, stderr), (child.stdin, None)):
                if pipe is not None:
                    os.set_blocking(pipe.fileno(), False)
                    pipes.register(pipe, selectors.EVENT_WRITE if buffer is None else selectors.EVENT_READ, buffer)
            while not self._stop_reason:
                if deadline is not None and time.monotonic() > deadline:
                    self.kill_group("timeout")
                elif len(stdout) > MAX_PAYLOAD_BYTES:
                    self.kill_group("output")
                elif not self._poll_pipes(child, pipes):
                    break
                del stderr[:-_STDERR_BYTES]
        return stdout, stderr

    def _poll_pipes(self, child: subprocess.Popen[bytes], pipes: selectors.BaseSelector) -> bool:
        """Serve the ready `pipes`. Return False once `child` has exited, even if a grandchild keeps them open."""
        if not pipes.get_map():
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            return child.returncode is None
        ready = pipes.select(_POLL_SECONDS)
        if not ready and child.poll() is not None:
            ready = pipes.select(0)
            if not ready:
                return False
        for pipe, _ in ready:
            if not (self._write_stdin(pipe.fd) if pipe.data is None else _read_pipe(pipe.fd, pipe.data)):
                pipes.unregister(pipe.fileobj)
                if pipe.data is None and child.stdin is not None:
                    child.stdin.close()
        return True

    def _write_stdin(self, pipe: int) -> bool:
        try:
            self._stdin = self._stdin[os.write(pipe, self._stdin) :]
        except BrokenPipeError:
            return False
        return bool(self._stdin)


def _read_pipe(pipe: int, buffer: bytearray) -> bool:
    block = os.read(pipe, 1 << 18)
    buffer += block
    return bool(block)
