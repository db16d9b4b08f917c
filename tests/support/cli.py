"""Runs the `whip` command in a directory, either in-process (faster) or in a subprocess."""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from whip.cli.main import main

COMMAND = [sys.executable, "-m", "whip"]


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        """Stdout parsed as one JSON object."""
        return json.loads(self.out)

    @property
    def rows(self):
        """Stdout parsed as JSON Lines."""
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_exit_code(self, code):
        assert self.code == code, f"exit {self.code}, not {code}\n--- stdout\n{self.out}\n--- stderr\n{self.err}"
        assert "Traceback (most recent call last)" not in self.err, self.err
        return self

    def assert_ok(self):
        return self.assert_exit_code(0)


class Cli:
    """A command runner: `Cli(directory)("run", "a.whip", "--input", {"n": 1}).assert_ok()`.

    Dict and list arguments are passed as JSON.
    """

    def __init__(self, directory, env=None):
        self.directory = Path(directory)
        self.env = env or {}

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def __call__(self, *args, env=None, stdin=""):
        out, err = _create_stream(), _create_stream()
        with (
            chdir(self.directory),
            mock.patch.dict(os.environ, self.env | (env or {})),
            mock.patch.object(sys, "stdin", _create_stream(stdin)),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            code = main(_format_arguments(args))
        return CliResult(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())

    def start(self, *args, env=None, **options):
        """Start `whip` with `args` in a subprocess with piped output. The caller must terminate it."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        env = os.environ | self.env | (env or {})
        command = [*COMMAND, *_format_arguments(args)]
        return subprocess.Popen(command, cwd=self.directory, env=env, encoding="utf-8", **options)

    def run_subprocess(self, *args, env=None, stdin="", timeout=120):
        """Run `whip` with `args` in a subprocess, and wait up to `timeout` seconds for it to exit."""
        with self.start(*args, env=env, stdin=subprocess.PIPE) as child:
            try:
                out, err = child.communicate(stdin, timeout)
            finally:
                child.kill()
        return CliResult(child.returncode, out, err)


def _create_stream(text=""):
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", write_through=True)


def _format_arguments(args):
    return [json.dumps(arg) if isinstance(arg, dict | list) else str(arg) for arg in args]
