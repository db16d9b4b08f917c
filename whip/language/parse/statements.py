"""Parses the clauses and statements of rules."""

from typing import Literal

from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector, format_names
from whip.language.parse.effects import EFFECTS, EffectParser
from whip.language.parse.lexer import END, NUMBER, STRING, WORD, TokenList
from whip.language.parse.token_stream import ParseError
from whip.language.parse.unsupported import UNSUPPORTED_DECLARATIONS, UNSUPPORTED_STATEMENTS

STATEMENTS = ("record", "done", "complete", "fail", "case", "after", "then", "cancel", *EFFECTS)
DECLARATIONS = (
    "workflow", "input", "output", "failure", "class", "enum", "table", "signal", "coerce", "tool", "agent",
    "include", "pattern", "apply", "action", "assert", "mark", "rule", "gauge", "campaign", "test", "use",
)  # fmt: skip
_OUTCOMES: dict[str, s.AfterEvent] = {
    "succeeds": "succeeds", "fails": "fails", "times": "times_out",
    "cancelled": "cancelled", "completes": "completes", "reaches": "reaches",
}  # fmt: skip
BRACE_DEPTHS = {"{": 1, "}": -1}


class UnclosedBlockError(ParseError):
    """Raised when a declaration starts inside a block. It ends the parsing of every enclosing block."""


class StatementParser(EffectParser):
    def __init__(self, tokens: TokenList, report: DiagnosticCollector) -> None:
        super().__init__(tokens, report)
        self.declaration_index = 0  # The index of the current declaration's first token.
        self.has_errors = False  # Whether error recovery skipped a part of the current declaration.

    # Error recovery. Indentation is not significant in a valid program, but it shows where to resume after an error.

    def is_declaration_start(self, index: int) -> bool:
        text = self.texts[index]
        if text in ("mark", "test", "include", "description"):
            return self.kinds[index + 1] == STRING
        is_keyword = text in DECLARATIONS or text in UNSUPPORTED_DECLARATIONS or text == "@"
        return is_keyword and (self.kinds[index + 1] == WORD or text == "assert")

    def has_declaration_indent(self, index: int) -> bool:
        indent = self.get_indent(index)
        return indent is not None and indent <= (self.get_indent(self.declaration_index) or 0)

    def _skip_statement(self, first: int) -> None:
        error_index, depth = self.index, 0
        for index in range(first, len(self.texts)):
            text = self.texts[index]
            if self.kinds[index] == END or (
                text != "coerce" and self.is_declaration_start(index) and self.has_declaration_indent(index)
            ):
                self.seek_token(index)
                raise UnclosedBlockError
            if depth == 0 and (
                text == "}" or (index > first and index >= error_index and self._is_statement_start(index, first))
            ):
                self.seek_token(index)
                return
            depth += BRACE_DEPTHS.get(text, 0)

    def _is_statement_start(self, index: int, first: int) -> bool:
        """Return whether the token at `index` probably starts the statement after the one at index `first`."""
        indent, text = self.get_indent(index), self.texts[index]
        if indent is None or self.kinds[index] != WORD:
            return False
        return text in STATEMENTS or (indent == self.get_indent(first) and text not in ("as", "timeout", "with", "on"))

    # Clauses

    def parse_clauses(self) -> tuple[s.Clause, ...]:
        clauses: list[s.Clause] = []
        while self.accept_token("when"):
            clauses += self.parse_list("{", "}", self._parse_clause) if self.text == "{" else [self._parse_clause()]
        if not clauses:
            self.raise_unexpected("`when` and a clause, such as `when started`", ["when"])
        return tuple(clauses)

    def _parse_clause(self) -> s.Clause:
        start = self.start
        kind: Literal["started", "fact", "available", "turn"] = "fact"
        subject: s.Expr
        if self.text == "fact" and self.peek_kind() == WORD and self.peek_text() not in ("as", "is", "where", "when"):
            self.next_token()
            subject = self.parse_name("a fact's name")
        else:
            if self.kind != WORD:
                self.raise_unexpected("a class, a signal, an agent or `started`")
            self.block_follows = True
            subject, self.block_follows = self.parse_postfix(), False
            if self.accept_token("is"):
                self.expect_tokens("available")
                kind = "available"
            elif self.accept_token("completed"):
                self.expect_tokens("turn")
                kind = "turn"
            elif self.text in ("has", "from"):
                feature = "trackers" if self.text == "has" else "channels"
                self.raise_unsupported(feature, s.Span(start, self.get_token().end))
            elif isinstance(subject, s.Word) and subject.text == "started":
                kind = "started"
        binding = self.parse_binding() if kind in ("fact", "turn") else None
        where = self.parse_expr() if self.accept_token("where") else None
        return s.Clause(start, self.end, kind, subject, binding, where)

    # Statements

    def parse_block(self) -> s.Block:
        opening_token = self.get_token()
        self.expect_tokens("{")
        self.increase_depth()
        depth = self.depth
        statements: list[s.Statement] = []
        while not self.accept_token("}"):
            first = self.index
            is_declaration = self.text in DECLARATIONS and self.text != "coerce" and self.peek_text() != "("
            if self.kind == END or (is_declaration and self.has_declaration_indent(first)):
                self.report.add_error("syntax", "this `{` is never closed", opening_token, "add `}`")
                raise UnclosedBlockError
            try:
                statements += self._parse_statement()
                self.accept_token(",")
            except UnclosedBlockError:
                raise
            except ParseError:
                self.has_errors, self.depth, self.block_follows = True, depth, False
                self._skip_statement(first)
        self.depth -= 1
        return tuple(statements)

    def _parse_statement(self) -> list[s.Statement]:
        start, keyword = self.start, self.text
        if self.kind == WORD and self.peek_text() == "(" and keyword not in ("case", "tell", "timer"):
            name = self.parse_word("an action")
            args = self.parse_arguments()
            if keyword in ("during", "until") and self.text == "{":
                self.raise_unsupported(UNSUPPORTED_STATEMENTS[keyword], name)
            return [s.CallNode(start, self.end, "action", name, args)]
        match keyword:
            case "record":
                return [self._parse_record()]
            case "done":
                self.next_token()
                binding = self.parse_word("the name of a matched fact")
                done = s.DoneStmt(start, self.end, binding)
                return [done, self._parse_record()] if self.accept_token("->") else [done]
            case "complete" | "fail":
                return [self._parse_finish()]
            case "case":
                self.next_token()
                subject = self.parse_expr_before_block()
                arms = self.parse_list("{", "}", self._parse_arm)
                return [s.CaseStmt(start, self.end, subject, arms)]
            case "after":
                return [self._parse_after()]
            case "cancel":
                self.next_token()
                effect = self.parse_word("the name of an effect")
                return [s.CancelStmt(start, self.end, effect)]
            case "emit" if self.peek_text() == "milestone":
                self.expect_tokens("emit", "milestone")
                milestone = self.parse_string("the milestone's name").text
                type = self.parse_type() if self.accept_token("of") else None
                value = self.parse_payload()
                return [s.MilestoneStmt(start, self.end, milestone, type, value)]
        if keyword not in STATEMENTS and keyword not in UNSUPPORTED_STATEMENTS:
            if self.kind == WORD and self.peek_text() in ("<", "="):
                self.raise_unexpected("a statement", hint=f"write `then {keyword} <- …`")
            self.raise_unexpected("a statement", STATEMENTS)
        return [self.parse_request()]

    def _parse_record(self) -> s.RecordStmt:
        start = self.start
        self.expect_tokens("record")
        name = self.parse_name("a class")
        if self.text not in ("{", "from"):
            self.raise_unexpected("`{` or `from`", ["from"])
        value = self.parse_payload()
        return s.RecordStmt(start, self.end, name, value)

    def _parse_finish(self) -> s.FinishStmt:
        start = self.start
        how: Literal["complete", "fail"] = "complete" if self.next_token() == "complete" else "fail"
        description, default_name = (
            ("the name of an output", "result") if how == "complete" else ("the name of a failure", "error")
        )
        if self.kind != WORD:
            self.raise_unexpected(description, hint=f"name it before its value, as in `{how} {default_name} {{ … }}`")
        name = self.parse_word(description)
        value = self.parse_payload() if self.text == "from" and self.peek_kind() == WORD else self.parse_expr()
        return s.FinishStmt(start, self.end, how, name, value)

    def _parse_arm(self) -> s.CaseArm:
        start = self.start
        pattern: s.Word | s.Value | s.Text
        if self.kind == STRING:
            string = self.parse_string("a pattern")
            pattern = s.Text(start, self.end, string.text, (string.text,))
        elif self.kind == NUMBER or self.text == "-":
            number = (-1 if self.accept_token("-") else 1) * self.parse_integer("a pattern", 0)
            pattern = s.Value(start, self.end, number)
        else:
            pattern = self.parse_name("a pattern")
            if pattern.text in ("true", "false"):
                pattern = s.Value(start, self.end, pattern.text == "true")
        lacks_as = self.kind == WORD and self.text not in ("as", "where") and self.peek_text() in ("=>", "where")
        binding = self.parse_word("a name") if lacks_as and isinstance(pattern, s.Word) else self.parse_binding()
        where = self.parse_expr() if self.accept_token("where") else None
        self.expect_tokens("=>")
        body = self.parse_block()
        return s.CaseArm(start, self.end, pattern, binding, where, body)

    def _parse_after(self) -> s.AfterStmt:
        start = self.start
        self.next_token()
        effect = self.parse_word("the name of an effect")
        if self.text not in _OUTCOMES:
            keywords = [event.replace("_", " ") for event in _OUTCOMES.values()]
            self.raise_unexpected(format_names(keywords, "or"), keywords)
        on = _OUTCOMES[self.next_token()]
        if on == "times_out":
            self.expect_tokens("out")
        milestone = self.parse_string("the milestone's name") if on == "reaches" else None
        binding = self.parse_binding()
        self.accept_token("=>")
        body = self.parse_block()
        return s.AfterStmt(start, self.end, effect, on, milestone, binding, body)
