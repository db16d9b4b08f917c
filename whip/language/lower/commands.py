"""Splits an `exec` command into arguments before interpolation, so that a value cannot inject an argument."""

import re

from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.limits import MAX_COMMAND_CHARACTERS

type Argument = tuple[str | s.Expr, ...]

_PLACEHOLDER = "\0"  # A valid argument cannot contain NUL.
_SHELLS = r"(?:.*/)?(?:r?(?:a|ba|da|k|mk|z|c|tc|fi|ya)?sh|pwsh|powershell)(?:\.exe)?"
_WRAPPERS = r"(?:.*/)?(?:env|sudo|doas|nice|nohup|timeout|time|xargs|busybox|command|exec|stdbuf|setsid)"
_VALUE_OPTIONS = r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file"
_SCRIPT_OPTIONS = r"(?i)-[a-z]*c[a-z]*|--?command(=.*)?"


def split_command(command: s.Text, report: DiagnosticCollector) -> list[Argument]:
    import shlex

    text = _PLACEHOLDER.join(part for part in command.parts if isinstance(part, str))
    placeholders = [part for part in command.parts if not isinstance(part, str)]
    try:
        if len(text) > MAX_COMMAND_CHARACTERS:
            raise ValueError(f"it has more than {MAX_COMMAND_CHARACTERS:,} characters")
        if text.count(_PLACEHOLDER) != len(placeholders):
            raise ValueError("it contains a null character")
        words = shlex.split(text.replace("\\\n", ""))
        if not words:
            raise ValueError("it is empty")
    except ValueError as error:
        report.add_error("bad-command", f"this command cannot be split into arguments: {str(error).lower()}", command)
        return [tuple(placeholders)]
    remaining, arguments, script_indexes = iter(placeholders), [], _find_script_indexes(words)
    for index, word in enumerate(words):
        first, *suffixes = word.split(_PLACEHOLDER)
        parts: list[str | s.Expr] = [first]
        for suffix in suffixes:
            parts += (placeholder := next(remaining)), suffix
            if index in script_indexes:
                hint = """pass it as an argument, as in `sh -c 'echo "$1"' sh {{ x }}`, or on stdin by `with`"""
                message = "`{{ }}` in a shell's script would run its value as code"
                report.add_error("shell-injection", message, placeholder, hint)
        arguments.append(tuple(part for part in parts if part != ""))
    return arguments


def _find_script_indexes(words: list[str]) -> set[int]:
    """Return the indexes of the `words` that a shell would run as code, including after `env` or `docker exec`."""
    indexes: set[int] = set()
    is_wrapped, end = re.fullmatch(_WRAPPERS, words[0]), 0
    for index, word in enumerate(words):
        if index < end or not re.fullmatch(_SHELLS, word, re.DOTALL):
            continue
        end, is_shell = index + 1, index == 0 or bool(is_wrapped)
        while end < len(words) and words[end].startswith(("-", "+")):
            is_shell = is_shell or bool(re.fullmatch(_SCRIPT_OPTIONS, words[end], re.DOTALL))
            if words[end].startswith("--command="):
                end -= 1
                break
            end += 2 if re.fullmatch(_VALUE_OPTIONS, words[end]) else 1
        if is_shell:
            indexes.update(range(index + 1, max(end, index + 1) + 1))
        end += 1
    return indexes
