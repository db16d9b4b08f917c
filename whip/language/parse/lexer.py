"""Splits source text into tokens, and decodes string literals."""

import re
from typing import NamedTuple

WORD, STRING, NUMBER, SYMBOL, END, INVALID = range(1, 7)

# Accents and vowel signs, which are valid in a word although `\w` does not match them.
_COMBINING_MARKS = r"\u0300-\u036f\u0900-\u0eff\u3099\u309a"
# In `"{{ m["key"] }}"` the inner quotes are unambiguous, so they need no escapes.
_LOOKUP = r'\{\{(?:[^"\\\r\n{}\[]++|\[(?:"[^"\\\r\n{}]*+"\])?)*+\}\}'
# One group for each kind, in the order above. Every position matches something, so the lexer itself never fails.
_TOKEN = re.compile(
    r"(?:[\s\ufeff]+|(?:#|//)[^\r\n]*)*+(?:"
    rf"([^\W\d][\w{_COMBINING_MARKS}]*)"
    rf'|(""".*?"""(?!")|"(?!"")(?:[^"\\\r\n{{]+|\\[^\r\n]|{_LOOKUP}|\{{)*+")'
    r"|([0-9]+(?:\.[0-9]+)?(?:[eE][+-][0-9])?(?:\w+|\.[0-9])*+)"
    r"|(->|=>|[=!<>]=|&&|\|\||[-+*/<>!?|@.,:(){}\[\]])"
    r"|(\Z)"
    r'|(""".*|"[^\r\n]*|.))',
    re.DOTALL,
)
_ESCAPE = r"\\(?:u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})|u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|(.))"
_ESCAPED = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


class TokenList(NamedTuple):
    """Tokens as parallel lists, which are several times faster than one object per token. The last kind is `END`."""

    kinds: list[int]
    texts: list[str]
    starts: list[int]


class InvalidEscapeError(Exception):
    def __init__(self, offset: int) -> None:
        self.offset = offset


def tokenize(text: str, base: int) -> TokenList:
    kinds: list[int] = []
    texts: list[str] = []
    starts: list[int] = []
    for match in _TOKEN.finditer(text):
        kind = match.lastindex or END
        kinds.append(kind)
        texts.append(match[kind])
        starts.append(base + match.start(kind))
        if kind == END:
            break
    return TokenList(kinds, texts, starts)


def decode_string(token: str) -> str:
    if token.startswith('"""'):
        return _parse_multiline_string(token[3:-3])
    return re.sub(_ESCAPE, _decode_escape, token[1:-1]) if "\\" in token else token[1:-1]


def _decode_escape(escape: re.Match[str]) -> str:
    high, low, code, letter = escape.groups()
    if high:
        return bytes.fromhex(high + low).decode("utf-16-be")
    if code:
        return chr(int(code, 16))
    if letter not in _ESCAPED:
        raise InvalidEscapeError(escape.start() + 1)
    return _ESCAPED[letter]


def _parse_multiline_string(body: str) -> str:
    """Return `body` without its content tag, blank first and last lines, and common indentation."""
    first, *lines = body.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if not lines:
        return first
    if not lines[-1].strip(" \t"):
        lines.pop()
    indent = min((len(line) - len(line.lstrip(" \t")) for line in lines if line.strip(" \t")), default=0)
    lines = [line[indent:] if line.strip(" \t") else "" for line in lines]
    is_tag = re.fullmatch(r"(?:\w++(?:[/+.-]\w++)*+)?", first.strip(" \t"))
    return "\n".join(lines if is_tag else [first, *lines])
