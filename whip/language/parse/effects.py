"""Parses effects."""

from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.parse.expressions import ExpressionParser
from whip.language.parse.lexer import NUMBER, STRING, WORD, TokenList
from whip.language.parse.token_stream import ParseError
from whip.language.parse.unsupported import UNSUPPORTED_STATEMENTS

EFFECTS = ("call", "coerce", "decide", "prompt", "tell", "each", "wait", "exec", "timer", "invoke", "emit")
_GRANT_HINT = "only `tools [f, g]` gives an agent anything to use"

type PromptKind = Literal["coerce", "prompt", "decide", "tell", "instructions"]


class PromptLiteral(NamedTuple):
    kind: PromptKind
    owner: str
    span: s.Span
    text: str
    judge: bool = False


class _EffectOptions:
    """The clauses of an effect that may appear in any order."""

    binding: s.Word | None = None
    timeout: s.Expr | None = None
    prompt: s.Text | None = None
    provider: str | None = None
    returns: s.Type | None = None
    each = False
    stdin: s.Expr | None = None


class EffectParser(ExpressionParser):
    def __init__(self, tokens: TokenList, report: DiagnosticCollector) -> None:
        super().__init__(tokens, report)
        self.prompts: list[PromptLiteral] = []
        self.owner = s.Word(0, 0, "")  # The name of the declaration being parsed.

    def parse_arguments(self) -> tuple[s.Expr, ...]:
        return self.parse_list("(", ")", self.parse_enclosed_expr)

    def parse_payload(self) -> s.RecordExpr:
        """Parse the fields of a record, `{ … }`, with an optional `from EXPR` before them.

        Empty braces may be omitted.
        """
        start = self.start
        source = self.parse_expr_before_block() if self.accept_token("from") else None
        if self.text != "{":
            return s.RecordExpr(start if source else self.starts[self.index - 1], self.end, (), None, source)
        by_lines, end = self._try_parse_fields(self._parse_line_entry) if source else ((), 0)
        has_lone_names = any(name is value for name, value in by_lines)
        if by_lines and not (has_lone_names and self._try_parse_fields(self.parse_entry)[0]):
            self.seek_token(end)
            return s.RecordExpr(start, self.end, by_lines, None, source)
        fields = self.parse_record().fields
        return s.RecordExpr(start, self.end, fields, None, source, by_lines)

    def _try_parse_fields(self, parse_entry: Callable[[], s.Entry]) -> tuple[tuple[s.Entry, ...], int]:
        """Parse `{ … }` with `parse_entry`, then rewind.

        Return the fields (empty on error) and the end token's index.
        """
        first, depth = self.index, self.depth
        with self.report.capture_diagnostics() as diagnostics, suppress(ParseError):
            fields = self.parse_list("{", "}", parse_entry)
        end, self.depth = self.index, depth
        self.seek_token(first)
        return () if diagnostics else fields, end

    def _parse_line_entry(self) -> s.Entry:
        if self.kind == WORD and self.get_indent(self.index + 1) is not None:
            name = self.parse_word("a field's name")
            return name, name
        return self.parse_entry()

    def parse_binding(self) -> s.Word | None:
        return self.parse_word("a name after `as`") if self.accept_token("as") else None

    def parse_request(self) -> s.RequestStmt:
        start, options = self.start, _EffectOptions()
        then = self.accept_token("then")
        if then:
            options.binding = self.parse_word("a name for the value")
            if not (self.accept_token("<") and self.accept_token("-")):
                self.raise_unexpected("`<-`", hint=f"write `then {options.binding.text} <- …`")
        effect = self._parse_effect(options)
        return s.RequestStmt(start, self.end, effect, options.binding, options.timeout, then)

    def _parse_effect(self, options: _EffectOptions) -> s.Effect:
        start = self.start
        if self.text in UNSUPPORTED_STATEMENTS:
            self.raise_unsupported(UNSUPPORTED_STATEMENTS[self.text], self.get_token())
        if self.text not in EFFECTS:
            self.raise_unexpected("an effect, such as `call`, `coerce` or `tell`", EFFECTS)
        effect: s.Effect
        match verb := self.next_token():
            case "call" | "coerce":
                return self.parse_call("call" if verb == "call" else "coerce", start, options)
            case "decide" | "prompt" | "tell":
                return self.parse_prompt(
                    "tell" if verb == "tell" else "decide" if verb == "decide" else "prompt", start, options
                )
            case "exec":
                return self._parse_exec(start, options)
            case "each":
                return self._parse_each(start, options)
            case "timer":
                until = self.peek_text() != "." and self.accept_token("until")
                value = self.parse_expr()
                effect = s.TimerEffect(start, self.end, value, until)
            case "wait":
                signal = self.parse_name("a signal")
                effect = s.WaitEffect(start, self.end, signal)
            case "invoke":
                workflow = self.parse_word("a workflow")
                self._parse_options(options)
                input = self.parse_payload()
                effect = s.InvokeEffect(start, self.end, workflow, input)
            case _:
                self.expect_keyword("signal", "milestone")
                signal = self.parse_name("a signal")
                self.expect_tokens("to")
                recipient = self.parse_expr_before_block()
                self._parse_options(options)
                data = self.parse_payload()
                effect = s.EmitEffect(start, self.end, signal, recipient, data)
        self._parse_options(options)
        return effect

    def parse_call(
        self, verb: Literal["call", "coerce"], start: int, options: _EffectOptions | None = None
    ) -> s.CallNode:
        options = options or _EffectOptions()
        name = self.parse_name("a tool" if verb == "call" else "a `coerce` function")
        if verb == "call" and "." in name.text and self.text != "(":
            self.raise_unsupported("packages", name)
        args = self.parse_arguments()
        end = self.end
        self._parse_options(options, ("using",) if verb == "coerce" else ())
        return s.CallNode(start, end, verb, name, args, options.provider)

    def parse_prompt(
        self, verb: Literal["decide", "prompt", "tell"], start: int, options: _EffectOptions | None = None
    ) -> s.PromptEffect:
        options = options or _EffectOptions()
        if verb == "tell" and self.kind == STRING and self.peek_kind() != STRING:
            self.raise_unexpected("the agent to tell")
        agent = self.parse_postfix() if verb == "tell" else None
        self._parse_options(options, ('"', "->", "requires" if agent else "using"))
        if options.prompt is None:
            self.raise_unexpected("a prompt in quotes")
        if verb == "decide" and options.returns is None:
            self.raise_unexpected("`->` and the type of the answer")
        self.prompts.append(PromptLiteral(verb, self.owner.text, options.prompt, options.prompt.value))
        return s.PromptEffect(start, self.end, verb, options.prompt, options.returns, options.provider, agent)

    def _parse_exec(self, start: int, options: _EffectOptions) -> s.ExecEffect:
        self._parse_options(options, ('"', "->", "each", "with"))
        if options.prompt is None:
            if self.kind == WORD:
                self.raise_unsupported("named scripts", self.get_token())
            self.raise_unexpected("a command in quotes")
        return s.ExecEffect(start, self.end, options.prompt, options.stdin, options.returns, options.each)

    def _parse_each(self, start: int, options: _EffectOptions) -> s.EachEffect:
        item = self.parse_word("a name for the item")
        self.expect_tokens("in")
        items = self.parse_expr()
        self._parse_options(options)
        limit = self.parse_integer("`limit`") if self.accept_token("limit") else None
        self._parse_options(options)
        self.increase_depth()
        effect = self._parse_effect(options)
        self.depth -= 1
        return s.EachEffect(start, self.end, item, items, limit, effect)

    def _parse_options(self, options: _EffectOptions, allowed: tuple[str, ...] = ()) -> None:
        while True:
            word = '"' if self.kind == STRING else self.text
            if word == "with" and self.peek_text() == "access" and self.peek_text(2) == "to":
                self.raise_unsupported("access grants", s.Span(self.start, self.starts[self.index + 2] + 2))
            elif word == "with" and "requires" in allowed and self.peek_text() == "context":
                self.raise_unsupported("memory pools", self.get_token())
            elif word == "with" and "requires" in allowed and self.peek_text() == "skills":
                self.next_token()
                self.skip_ignored_grant()
            elif word in ("endorsed", "declassified") and self.peek_text() != "(":
                self.raise_unsupported("information-flow labels", self.get_token())
            elif word == "as" and options.binding is None:
                options.binding = self.parse_binding()
            elif word == "timeout" and options.timeout is None:
                self.next_token()
                options.timeout = self.parse_expr_before_block()
            elif word not in allowed:
                return
            elif word == '"' and options.prompt is None:
                options.prompt = self.parse_template("a prompt")
            elif word == "->" and options.returns is None:
                self.next_token()
                options.each = "each" in allowed and self.accept_token("each")
                options.returns = self.parse_type()
            elif word == "using" and options.provider is None:
                self.next_token()
                options.provider = self.parse_model_name()
            elif word == "with" and options.stdin is None:
                self.next_token()
                options.stdin = self.parse_expr()
            elif word == "requires":
                self.skip_ignored_grant()
            else:
                return

    def parse_model_name(self) -> str:
        if self.kind == STRING:
            return self.parse_string("a model's name").text
        name = self.parse_word("a model's name").text
        while self.text == "-" and self.peek_kind() in (WORD, NUMBER):
            name += self.next_token() + self.next_token()
        return name

    def skip_ignored_grant(self) -> None:
        self.report.add_warning("grants-nothing", f"`{self.text}` has no effect", self.get_token(), _GRANT_HINT)
        self.next_token()
        self.parse_postfix()
