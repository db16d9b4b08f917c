import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tests.support.stores import _session_server, address, server  # noqa: F401
from whip.store.store import Store


@pytest.fixture
def open_store():
    """Return a function that opens a store, which is closed after the test."""
    with ExitStack() as stack:
        yield lambda location: stack.enter_context(closing(Store(location)))


@pytest.fixture
def store(open_store, address):  # noqa: F811
    return open_store(address)


@pytest.fixture
def start_process():
    """Return a function that starts a process which opens the store, runs `code` and blocks until killed."""
    children = []

    def start_child(location, code):
        script = f"from whip.store.store import Store\nstore = Store({location!r})\n{code}\nprint(flush=True)\ninput()"
        child = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        children.append(child)
        assert child.stdout.readline() == b"\n"
        return child

    yield start_child
    for child in children:
        child.kill()
        child.communicate()
