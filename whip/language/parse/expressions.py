"""Parses types and expressions."""

import re
from math import isfinite
from typing import Literal

from whip.language import syntax as s
from whip.language.parse.lexer import END, NUMBER, STRING, WORD, TokenList, tokenize
from whip.language.parse.token_stream import TokenStream
from whip.schema.validation import MAX_INT, InvalidValueError, parse_duration

_COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">=", "in"})
_BINDING_POWER = dict.fromkeys(_COMPARISONS | {"not"}, 3) | {
    "or": 1, "||": 1, "and": 2, "&&": 2, "+": 4, "-": 4, "*": 5, "/": 5,
}  # fmt: skip
_CONSTANTS = {"true": True, "false": False, "null": None}
_FUNCTIONS: dict[str, Literal["count", "empty", "exists", "collect"]] = {
    "count": "count", "empty": "empty", "exists": "exists", "collect": "collect",
}  # fmt: skip
# Matches a `{{ }}` placeholder, whose string literals may contain `}}`. If it is unclosed, group 1 is None.
PLACEHOLDER_PATTERN = r'(?s)\{\{(?:((?:"(?:[^"\\\n]|\\.)*+"|\\["\\]|[^}]|\}(?!\}))*+)\}\}|.*)'


class ExpressionParser(TokenStream):
    parses_templates = True  # False in tables and tests, where `{{ }}` is literal text.
    block_follows = False  # Whether the next `{` belongs to the statement, as in `case x {`.

    # Types

    def parse_type(self) -> s.Type:
        start = self.start
        self.increase_depth()
        depth = self.depth
        members = [self._parse_simple_type()]
        while self.accept_token("|"):
            members.append(self._parse_simple_type())
        type = members[0] if len(members) == 1 else self._build_union(members)
        while self.text == "?" or (self.text == "[" and self.peek_text() == "]"):
            self.increase_depth()
            is_list = self.next_token() == "[" and self.accept_token("]")
            type = s.Wrapped(start, self.end, "list" if is_list else "optional", type)
        self.depth = depth - 1
        return type

    def _build_union(self, members: list[s.Type]) -> s.Type:
        start = members[0].start
        non_null = [member for member in members if not (isinstance(member, s.Word) and member.text == "null")]
        if len(non_null) == 1:
            union = non_null[0]
        elif non_null and all(isinstance(member, s.LiteralUnion) for member in non_null):
            values = (value for member in non_null if isinstance(member, s.LiteralUnion) for value in member.values)
            union = s.LiteralUnion(start, self.end, tuple(dict.fromkeys(values)))
        else:
            hint = "for alternatives that carry data, use an enum: `enum E { A { x int }  B }`"
            self.raise_error("syntax", "only literals can be joined with `|`", s.Span(start, self.end), hint)
        return union if len(non_null) == len(members) else s.Wrapped(start, self.end, "optional", union)

    def _parse_simple_type(self) -> s.Type:
        start = self.start
        if self.kind == STRING:
            text = self.parse_string("a literal").text
            return s.LiteralUnion(start, self.end, (text,))
        if self.kind == NUMBER or self.text == "-":
            sign = -1 if self.accept_token("-") else 1
            number = sign * self.parse_integer("a literal type", 0)
            return s.LiteralUnion(start, self.end, (number,))
        if self.text in ("true", "false"):
            boolean = self.next_token() == "true"
            return s.LiteralUnion(start, self.end, (boolean,))
        if self.text == "{":
            fields = self.parse_fields()
            return s.Inline(start, self.end, fields)
        if self.accept_token("("):
            inner = self.parse_type()
            self.expect_tokens(")")
            return inner
        name = self.parse_name("a type")
        if name.text == "map" and self.accept_token("<"):
            inner = self.parse_type()
            self.expect_tokens(">")
            return s.Wrapped(start, self.end, "map", inner)
        if name.text == "AgentRef" and self.accept_token("<"):
            agents = [self.parse_name("an agent's name")]
            while self.accept_token("|"):
                agents.append(self.parse_name("an agent's name"))
            self.expect_tokens(">")
            return s.AgentRef(start, self.end, tuple(agents))
        return name

    def parse_fields(self, opening: str = "{", closing: str = "}") -> tuple[s.FieldNode, ...]:
        return self.parse_list(opening, closing, self._parse_field)

    def _parse_field(self) -> s.FieldNode:
        name = self.parse_word("a field's name")
        self.accept_token(":")
        type, when = self.parse_type(), None
        if self.text == "when" and self.peek_text(2) == "is":
            self.next_token()
            discriminant = self.parse_word("a field's name")
            self.next_token()
            when = (discriminant, self.parse_string("a value") if self.kind == STRING else self.parse_word("a value"))
        return s.FieldNode(name.start, self.end, name, type, when)

    # Expressions

    def parse_expr(self, min_power: int = 0) -> s.Expr:
        depth = self.depth
        self.increase_depth()
        left = self._parse_unary()
        while (power := _BINDING_POWER.get(self.text, 0)) > min_power:
            if power < 3:
                left = self._parse_logical(left, power)
                continue
            if self.text == "not" and self.peek_text() != "in":
                break
            op = self.next_token()
            if op == "not":
                op = f"not {self.next_token()}"
            right = self.parse_expr(power)
            left = s.BinaryExpr(left.start, self.end, op, left, right)
            self.increase_depth()  # Each operator in a chain adds one level to the tree.
        self.depth = depth
        return left

    def parse_expr_before_block(self) -> s.Expr:
        outer, self.block_follows = self.block_follows, True
        try:
            return self.parse_expr()
        finally:
            self.block_follows = outer

    def parse_enclosed_expr(self) -> s.Expr:
        outer, self.block_follows = self.block_follows, False
        try:
            return self.parse_expr()
        finally:
            self.block_follows = outer

    def _parse_logical(self, first: s.Expr, power: int) -> s.Logical:
        operands = [first]
        while _BINDING_POWER.get(self.text) == power:
            self.next_token()
            operands.append(self.parse_expr(power))
        return s.Logical(first.start, self.end, "or" if power == 1 else "and", tuple(operands))

    def _parse_unary(self) -> s.Expr:
        op = self.text
        if not (op in ("-", "!") or (op in ("not", "exists") and self._is_operand_next())):
            return self.parse_postfix()
        start = self.start
        self.next_token()
        if op == "exists" and self.text == "(":
            return self._parse_builtin(start, "exists")
        self.increase_depth()
        result: s.Expr
        if op == "exists":
            result = self._parse_query(start, "exists", bracketed=False)
        else:
            operand = self._parse_unary()
            result = s.Unary(start, self.end, "-" if op == "-" else "not", operand)
        self.depth -= 1
        return result

    def _is_operand_next(self) -> bool:
        """Return whether an operand follows, which distinguishes the operators `exists` and `not` from field names."""
        if self.peek_kind() == WORD:
            return self.peek_text() not in ("and", "or", "in")
        return self.peek_kind() in (STRING, NUMBER) or self.peek_text() in ("(", "[", "!")

    def parse_postfix(self) -> s.Expr:
        depth = self.depth
        expr = self._parse_primary()
        while self.text in (".", "[") and not isinstance(expr, s.Value | s.Duration | s.Text):
            self.increase_depth()
            if self.next_token() == ".":
                name = self.parse_word("a field's name")
                expr = s.MemberAccess(expr.start, name.end, expr, name)
            else:
                key = self.parse_enclosed_expr()
                self.expect_tokens("]")
                expr = s.Subscript(expr.start, self.end, expr, key)
        self.depth = depth
        if self.text == "{" and not self.block_follows and (class_name := s.get_dotted_name(expr)):
            fields = self.parse_record().fields
            return s.RecordExpr(expr.start, self.end, fields, class_name)
        return expr

    def _parse_primary(self) -> s.Expr:
        kind, start = self.kinds[self.index], self.starts[self.index]
        if kind == WORD:
            return self._parse_identifier()
        if kind == STRING:
            return self.parse_template("a string")
        if kind == NUMBER:
            return self.parse_number()
        if self.text == "{":
            return self.parse_record()
        if self.text == "[":
            items = self.parse_list("[", "]", self.parse_enclosed_expr)
            return s.ListExpr(start, self.end, items)
        if not self.accept_token("("):
            self.raise_unexpected("a value")
        inner = self.parse_enclosed_expr()
        self.expect_tokens(")")
        return inner

    def _parse_identifier(self) -> s.Expr:
        word = self.parse_word("a value")
        if word.text in _CONSTANTS:
            return s.Value(word.start, word.end, _CONSTANTS[word.text])
        if self.text == "(":
            if word.text not in _FUNCTIONS:
                hint = "the functions are `count`, `empty`, `exists` and `collect`; a tool is run with `call`"
                message = f"there is no function `{word.text}`"
                self.report.add_unknown("unknown-name", message, word, word.text, _FUNCTIONS, hint)
                self.parse_list("(", ")", self.parse_enclosed_expr)
                return s.Word(word.start, self.end, UNREADABLE)
            return self._parse_builtin(word.start, _FUNCTIONS[word.text])
        return word

    def _parse_builtin(self, start: int, name: Literal["count", "empty", "exists", "collect"]) -> s.BuiltinCall:
        self.expect_tokens("(")
        outer, self.block_follows = self.block_follows, False
        query = self._parse_query(start, name, bracketed=True)
        self.block_follows = outer
        self.expect_tokens(")")
        return s.BuiltinCall(start, self.end, name, query.subject, query.where, query.effects)

    def _parse_query(
        self, start: int, name: Literal["count", "empty", "exists", "collect"], bracketed: bool
    ) -> s.BuiltinCall:
        effects = self.text == "effect" and self.peek_text() == "kind"
        subject: s.Expr
        if effects:
            self.expect_tokens("effect", "kind")
            subject = self.parse_name("a kind of effect")
        elif bracketed and self.text == "fact" and self.peek_kind() == WORD and self.peek_text() != "where":
            self.next_token()
            subject = self.parse_name("a fact's name")
        else:
            subject = self.parse_expr() if bracketed else self._parse_unary()
        where = self.parse_expr() if self.accept_token("where") else None
        return s.BuiltinCall(start, self.end, name, subject, where, effects)

    def parse_record(self) -> s.RecordExpr:
        start = self.start
        fields = self.parse_list("{", "}", self.parse_entry)
        return s.RecordExpr(start, self.end, fields)

    def parse_entry(self) -> s.Entry:
        quoted = self.kinds[self.index] == STRING
        name = self.parse_string("a key") if quoted else self.parse_word("a field's name")
        if self.text in (",", "}") and not quoted:
            return name, name
        self.accept_token(":")
        return name, self.parse_enclosed_expr()

    def parse_number(self) -> s.Value | s.Duration:
        token = self.get_token()
        self.next_token()
        text = token.text
        if text.isascii() and text.isdigit():
            if len(text) < 20 and int(text) <= MAX_INT:
                return s.Value(token.start, token.end, int(text))
            self.raise_error("bad-number", "this number does not fit in 64 bits", token)
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?", text):
            if isfinite(float(text)):
                return s.Value(token.start, token.end, float(text))
            self.raise_error("bad-number", "this number is too large", token)
        try:
            parse_duration(text)
        except InvalidValueError:
            hint = "durations are written 800ms, 30s, 10m, 24h or 7d"
            self.raise_error("bad-number", f"`{text[:40]}` is neither a number nor a duration", token, hint)
        return s.Duration(token.start, token.end, text)

    def parse_template(self, description: str) -> s.Text:
        raw = self.text
        string = self.parse_string(description)
        if not self.parses_templates or "{{" not in string.text:
            return s.Text(string.start, string.end, string.text, (string.text,))
        parts: list[str | s.Expr] = []
        raw_matches, offset = re.finditer(PLACEHOLDER_PATTERN, raw), 0
        for placeholder in re.finditer(PLACEHOLDER_PATTERN, string.text):
            # Escapes and indentation shift offsets, so locate each placeholder again in the raw token.
            raw_match = next(raw_matches, None)
            start = string.start + (raw_match.start() if raw_match else 0)
            if placeholder[1] is None:
                quote = '"' if raw.startswith('"""') else '\\"'
                hint = 'end it with `}}`; a string inside it needs quotes, as in `{{ "{{" }}`'.replace('"', quote)
                self.raise_error("syntax", "this `{{` is never closed", s.Span(start, start + 2), hint)
            parts.append(string.text[offset : placeholder.start()])
            parts.append(self._parse_placeholder(placeholder[1], start + 2, string.end))
            offset = placeholder.end()
        return s.Text(string.start, string.end, string.text, (*parts, string.text[offset:]))

    def _parse_placeholder(self, text: str, start: int, limit: int) -> s.Expr:
        kinds, texts, starts = tokenize(text, start)
        tokens = TokenList(kinds, texts, [min(position, limit - 1) for position in starts])
        inner = ExpressionParser(tokens, self.report)
        inner.depth, inner.end_description, inner.parses_templates = self.depth, "`}}`", False
        expr = inner.parse_expr()
        if inner.kind != END:
            inner.raise_unexpected("`}}`")
        return expr


UNREADABLE = "?"  # The name substituted for an expression whose error has already been reported.
