"""The base of the parsers: a position in a token list, and syntax error reporting."""

from collections.abc import Callable, Iterable
from typing import NoReturn

from whip.language.diagnostic_collector import DiagnosticCollector, format_names
from whip.language.limits import MAX_NESTING
from whip.language.parse.lexer import END, INVALID, NUMBER, STRING, WORD, InvalidEscapeError, TokenList, decode_string
from whip.language.syntax import Span, Word


class ParseError(Exception):
    """Raised after a syntax error has been reported. The handler skips to a token where parsing can resume."""


class TokenStream:
    end_description = "the end of the file"

    def __init__(self, tokens: TokenList, report: DiagnosticCollector) -> None:
        self.kinds, self.texts, self.starts = tokens
        self.report = report
        self.index = 0
        self.text = self.texts[0]
        self.depth = 0

    @property
    def kind(self) -> int:
        return self.kinds[self.index]

    @property
    def start(self) -> int:
        return self.starts[self.index]

    @property
    def end(self) -> int:
        """The end position of the last consumed token."""
        return self.starts[self.index - 1] + len(self.texts[self.index - 1])

    def get_token(self) -> Word:
        start = self.starts[self.index]
        return Word(start, start + len(self.text), self.text)

    def peek_text(self, offset: int = 1) -> str:
        return self.texts[min(self.index + offset, len(self.texts) - 1)]

    def peek_kind(self, offset: int = 1) -> int:
        return self.kinds[min(self.index + offset, len(self.kinds) - 1)]

    def get_indent(self, index: int) -> int | None:
        """Return the indentation of the token at `index`, or None if it is not the first on its line."""
        if index == 0:
            return 0
        separator = self.report.get_text(Span(self.starts[index - 1] + len(self.texts[index - 1]), self.starts[index]))
        line_break = max(separator.rfind("\n"), separator.rfind("\r"))
        return None if line_break < 0 else len(separator) - line_break - 1

    def seek_token(self, index: int) -> None:
        self.index = index
        self.text = self.texts[index]

    def next_token(self) -> str:
        text = self.text
        if text:
            self.index += 1
            self.text = self.texts[self.index]
        return text

    def accept_token(self, text: str) -> bool:
        if self.text != text:
            return False
        self.index += 1
        self.text = self.texts[self.index]
        return True

    def expect_tokens(self, *texts: str) -> None:
        for text in texts:
            if not self.accept_token(text):
                self.raise_unexpected(f"`{text}`", [text])

    def expect_keyword(self, *texts: str) -> str:
        if self.text not in texts:
            self.raise_unexpected(format_names(texts, "or"), texts)
        return self.next_token()

    def parse_word(self, description: str) -> Word:
        if self.kinds[self.index] != WORD:
            self.raise_unexpected(description)
        word = self.get_token()
        self.next_token()
        return word

    def parse_name(self, description: str) -> Word:
        word = self.parse_word(description)
        if self.text != ".":
            return word
        parts = [word.text]
        while self.accept_token("."):
            parts.append(self.parse_word("a name after `.`").text)
        return Word(word.start, self.end, ".".join(parts))

    def parse_string(self, description: str) -> Word:
        """Parse a string literal without interpreting `{{ }}`. `description` names it in a syntax error."""
        if self.kind != STRING:
            self.raise_unexpected(f"{description} in quotes")
        token = self.get_token()
        self.next_token()
        try:
            return Word(token.start, token.end, decode_string(token.text))
        except InvalidEscapeError as error:
            span = Span(token.start + error.offset, token.start + error.offset + 2)
            hint = 'write `\\\\` for a backslash, or use a `"""` string'
            self.raise_error("bad-escape", "this is not a JSON escape", span, hint)

    def parse_integer(self, description: str, minimum: int = 1) -> int:
        if self.kind != NUMBER or not (self.text.isascii() and self.text.isdigit()) or len(self.text) > 9:
            self.raise_unexpected(f"a whole number for {description}")
        if int(self.text) < minimum:
            self.report.add_error("bad-number", f"{description} must be at least {minimum}", self.get_token())
        return int(self.next_token())

    def parse_list[T](self, opening: str, closing: str, parse_item: Callable[[], T]) -> tuple[T, ...]:
        """Parse items with `parse_item` between the brackets `opening` and `closing`. Commas are optional."""
        opening_token = self.get_token()
        self.expect_tokens(opening)
        self.increase_depth()
        items = []
        while not self.accept_token(closing):
            if self.kinds[self.index] == END:
                self.raise_error("syntax", f"this `{opening}` is never closed", opening_token, f"add `{closing}`")
            items.append(parse_item())
            self.accept_token(",")
        self.depth -= 1
        return tuple(items)

    def increase_depth(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            message = f"this nests more than {MAX_NESTING} levels deep"
            self.report.abort_check("too-deep", message, self.get_token(), "split it into smaller parts")

    def raise_error(self, code: str, message: str, span: Span, hint: str | None = None) -> NoReturn:
        self.report.add_error(code, message, span, hint)
        raise ParseError

    def raise_unexpected(self, expected: str, valid_texts: Iterable[str] = (), hint: str | None = None) -> NoReturn:
        token = self.get_token()
        if self.kind == INVALID and token.text.startswith('"'):
            is_multiline = token.text.startswith('"""')
            hint = 'end it with `"""`' if is_multiline else 'end it with `"`, or use `"""` for text of several lines'
            self.raise_error("syntax", "this string is never closed", token, hint)
        if self.kind == END:
            actual, token = self.end_description, Word(self.end, self.end, "") if self.index else token
        else:
            actual = "a string" if self.kind == STRING else f"`{token.text[:40]}`"
        mistake_hint = None if hint else _MISTAKE_HINTS.get(token.text)
        candidates = () if mistake_hint else valid_texts
        message = f"expected {expected}, found {actual}"
        self.report.add_unknown("syntax", message, token, token.text, candidates, hint or mistake_hint)
        raise ParseError

    def raise_unsupported(self, feature: str, span: Span) -> NoReturn:
        self.raise_error("unsupported", f"{feature} are not part of this language", span, TOOL_HINT)


TOOL_HINT = 'do this in a Python tool: declare `tool f(…) via python "module:function"`, then `call f(…)`'
_MISTAKE_HINTS = {
    "=": "compare with `==`; a field's value follows its name with no `=`",
    "'": 'strings use double quotes: "…"',
    "“": 'strings use straight double quotes: "…"',
    ";": "leave it out: nothing is needed between statements or fields",
    "&": "did you mean `&&`?",
    **dict.fromkeys(("if", "else"), "choose with `case condition { true => { … }  false => { … } }`"),
    **dict.fromkeys(("for", "while"), "`each x in list …` repeats an effect, and a rule fires for every fact"),
    **dict.fromkeys(("let", "var"), "there are no variables: name an effect's value with `then x <- …`"),
    "return": "end the run with `complete result …`",
}
