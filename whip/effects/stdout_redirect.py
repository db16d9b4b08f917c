"""Separates what user code prints from a command's own output."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TextIO


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[TextIO]:
    """Redirect standard output to standard error, for child processes too, and yield the original standard output."""
    original = sys.stdout
    owns_descriptor = original is sys.__stdout__
    original.flush()
    with ExitStack() as stack:
        if owns_descriptor:
            saved_descriptor = os.dup(1)
            output: TextIO = stack.enter_context(
                os.fdopen(saved_descriptor, "w", encoding=original.encoding, errors=original.errors)
            )
            stack.callback(os.dup2, saved_descriptor, 1)
            stack.callback(original.flush)
            os.dup2(2, 1)
        else:
            output = original
        stack.enter_context(redirect_stdout(sys.stderr))
        yield output
