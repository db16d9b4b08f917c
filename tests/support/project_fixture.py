"""A temporary project whose tools log their calls to a file, independently of whip's event log."""

import json
import shutil
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import whip
from whip.store import schema
from whip.store.store import connect_database

_PREAMBLE = '''\
import asyncio, json, os, time
import whip

def called(*call):
    """Append `call` to the call log, and return the number of earlier identical calls."""
    line = (json.dumps(call) + "\\n").encode()
    log = os.open({call_log!r}, os.O_RDWR | os.O_APPEND | os.O_CREAT)
    try:
        earlier = os.pread(log, 1 << 16, 0).count(line)
        os.write(log, line)
        return earlier
    finally:
        os.close(log)

def gate(name):
    """Block for up to 60 seconds, until the test calls `open_gate(name)`."""
    deadline = time.monotonic() + 60
    while not os.path.exists({call_log!r} + "." + name) and time.monotonic() < deadline:
        time.sleep(0.005)

'''


class TempWorkspace:
    is_python = False

    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True)
        self._call_log = self.root.with_name(f"{self.root.name}.calls")
        self._project = None
        self.write("whip.toml", "")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def project(self):
        self._project = self._project or whip.Project(self.root)
        return self._project

    @property
    def cli(self):
        from tests.support.cli import Cli

        return Cli(self.root)

    def close(self):
        if self._project:
            self._project.close()
        self._project = None

    def connect_database(self):
        """Return a context manager for a separate connection to the project's store."""
        return closing(connect_database(self.project.settings.store))

    def delete_store(self):
        """Delete the store's contents and `.whip/`, to simulate a fresh clone."""
        self.close()
        with self.connect_database() as db:
            if not db.is_local:
                db.execute(
                    f"TRUNCATE {', '.join(table.name for table in schema.get_table_layouts() if table.name != 'meta')}"
                )
        shutil.rmtree(self.root / ".whip", ignore_errors=not db.is_local)

    def write(self, name, text):
        if name == "whip.toml":
            self.close()
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
        return name

    def write_program(self, text, name="main.whip"):
        return self.write(name, text)

    def write_tools(self, code):
        self.write("tools.py", _PREAMBLE.format(call_log=str(self._call_log)) + dedent(code))

    def write_variant(self, old, new, *, of="main.whip", name="new.whip"):
        text = (self.root / of).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))
        return name

    def edit_file(self, name, old, new):
        self.write_variant(old, new, of=name, name=name)

    @property
    def calls(self):
        lines = self._call_log.read_text().splitlines() if self._call_log.exists() else []
        return [tuple(json.loads(line)) for line in lines]

    def pop_call_counts(self):
        """Return the number of calls per tool, and clear the call log."""
        counts = Counter(call[0] for call in self.calls)
        self._call_log.unlink(missing_ok=True)
        return dict(counts)

    def open_gate(self, name):
        self._call_log.with_name(f"{self._call_log.name}.{name}").touch()


def wait_until(condition, seconds=60):
    """Poll `condition` for up to `seconds` seconds, and return its first truthy result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {seconds} seconds"
        time.sleep(0.01)
    return result
