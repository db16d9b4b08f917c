"""Parses a file's declarations."""

from typing import Any, NamedTuple

from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector, SourceFile
from whip.language.parse.effects import PromptLiteral
from whip.language.parse.lexer import END, STRING, WORD, TokenList, tokenize
from whip.language.parse.measures import MeasureParser
from whip.language.parse.statements import BRACE_DEPTHS, DECLARATIONS
from whip.language.parse.token_stream import ParseError
from whip.language.parse.unsupported import UNSUPPORTED_DECLARATIONS


class ParsedFile(NamedTuple):
    source: SourceFile
    declarations: tuple[s.Declaration, ...]
    prompts: list[PromptLiteral]


def parse_file(source: SourceFile, report: DiagnosticCollector) -> ParsedFile:
    tokens = tokenize(source.text, source.base)
    parser = _FileParser(tokens, report)
    declarations = parser.parse_declarations(in_braces=False)
    return ParsedFile(source, declarations, parser.prompts)


class _FileParser(MeasureParser):
    def __init__(self, tokens: TokenList, report: DiagnosticCollector) -> None:
        super().__init__(tokens, report)
        self.header: s.Word | None = None

    def parse_declarations(self, in_braces: bool) -> tuple[s.Declaration, ...]:
        """Parse declarations up to the end of the file or, if `in_braces`, between `{` and `}`."""
        opening_token, outer_depth = self.get_token(), self.depth
        if in_braces:
            self.expect_tokens("{")
            self.increase_depth()
        depth = self.depth
        declarations: list[s.Declaration] = []
        while self.kind != END and not (in_braces and self.text == "}"):
            first, start = self.index, self.start
            self.declaration_index, self.owner, self.has_errors = first, s.Word(start, start, ""), False
            self.depth, self.parses_templates, self.block_follows = depth, True, False
            try:
                declaration = self._parse_declaration(nested=in_braces)
            except ParseError:
                self._skip_declaration(in_braces)
                declaration, self.has_errors = None, True
            if self.has_errors:
                declarations.append(s.InvalidDecl(start, self.end, self.owner))
            elif declaration:
                declarations.append(declaration)
        is_unclosed = in_braces and not self.accept_token("}")
        if is_unclosed and not any(isinstance(node, s.InvalidDecl) for node in declarations):
            self.report.add_error("syntax", "this `{` is never closed", opening_token, "add `}`")
        self.depth, self.has_errors = outer_depth, False
        return tuple(declarations)

    def _skip_declaration(self, in_braces: bool) -> None:
        error_index, depth, index = self.index, 0, self.declaration_index
        while self.kinds[index] != END:
            if index > self.declaration_index:
                # A block with no `}` consumes the first tokens of the next declaration before the error occurs.
                is_candidate = index >= error_index - 3 and self.is_declaration_start(index)
                if is_candidate and (
                    self.has_declaration_indent(index) or (depth == 0 and self.texts[index - 1] == "}")
                ):
                    break
                if in_braces and depth == 0 and self.texts[index] == "}":
                    break
            depth += BRACE_DEPTHS.get(self.texts[index], 0)
            index += 1
        self.seek_token(index)

    def _parse_declaration(self, nested: bool) -> s.Declaration | None:
        tags = self._parse_tags()
        keyword = self.get_token()
        start, self.declaration_index = keyword.start, self.index
        if keyword.text in UNSUPPORTED_DECLARATIONS:
            self.owner = s.Word(start, start, self.peek_text(2 if keyword.text in ("file", "memory") else 1))
            self.raise_unsupported(UNSUPPORTED_DECLARATIONS[keyword.text], keyword)
        if keyword.text not in DECLARATIONS:
            if self.peek_kind() == WORD:
                self.owner = s.Word(start, start, self.peek_text())
            self.raise_unexpected("a declaration", DECLARATIONS)
        self.next_token()
        match keyword.text:
            case "assert":
                condition = self.parse_expr()
                return s.AssertDecl(start, self.end, keyword, condition)
            case "use":
                package = self.parse_name("a package, such as `std.agent`")
                if package.text.partition(".")[0] != "std":
                    self.raise_unsupported("packages", package)
                return None
            case "apply":
                return self._parse_apply(start)
            case "include" | "mark" | "test":
                name = self.parse_string("a path" if keyword.text == "include" else f"the {keyword.text}'s name")
            case "signal" | "gauge":
                name = self.parse_name(f"the {keyword.text}'s name")
            case _:
                name = self.parse_word(f"the {keyword.text}'s name")
        self.owner = name
        if keyword.text == "workflow":
            return self._parse_workflow(start, name, tags, nested)
        return self._parse_named_declaration(keyword.text, start, name, tags)

    def _parse_tags(self) -> frozenset[str]:
        tags = set()
        while self.text in ("@", "description"):
            if self.next_token() == "description":
                self.parse_string("the description")
                continue
            tag = self.parse_word("a tag").text
            while self.text in ("-", ".", ":"):
                tag += self.next_token() + self.next_token()
            tags.add(tag)
        return frozenset(tags)

    def _parse_named_declaration(self, keyword: str, start: int, name: s.Word, tags: frozenset[str]) -> s.Declaration:
        match keyword:
            case "rule":
                clauses = self.parse_clauses()
                if not self.accept_token("=>"):
                    hint = "a clause reads `when Class as x where condition`" if self.kind == WORD else None
                    self.raise_unexpected("`when` or `=>`", ["when", "where", "as"], hint)
                body = self.parse_block()
                is_partial, self.has_errors = self.has_errors, False
                return s.RuleDecl(start, self.end, name, tags, clauses, body, is_partial)
            case "class" | "signal":
                fields = self.parse_fields() if keyword == "class" or self.text == "{" else ()
                return (s.ClassDecl if keyword == "class" else s.SignalDecl)(start, self.end, name, fields)
            case "enum":
                variants = self.parse_list("{", "}", self._parse_variant)
                return s.EnumDecl(start, self.end, name, variants)
            case "input" | "output" | "failure":
                self.accept_token(":")
                type = self.parse_type()
                return s.ContractDecl(start, self.end, name, keyword, type)
            case "table":
                self.expect_tokens("as")
                self.parses_templates = False
                class_name, rows = self.parse_name("a class"), self.parse_list("[", "]", self.parse_record)
                return s.TableDecl(start, self.end, name, class_name, rows)
            case "coerce":
                return self._parse_coerce(start, name)
            case "tool":
                params = self.parse_fields("(", ")")
                returns = self.parse_type() if self.accept_token("->") else None
                self.expect_tokens("via", "python")
                python = self.parse_python_reference().text
                return s.ToolDecl(start, self.end, name, params, returns, python)
            case "agent":
                settings = self._parse_settings(name, "provider", "capacity", "tools", "max_turns", "instructions")
                return s.AgentDecl(start, self.end, name, **settings)
            case "include":
                return s.IncludeDecl(start, self.end, name)
            case "pattern":
                names = self.parse_list("<", ">", lambda: self.parse_word("a parameter")) if self.text == "<" else ()
                declarations = self.parse_declarations(in_braces=True)
                return s.PatternDecl(start, self.end, name, names, declarations)
            case "action":
                params, body = self.parse_fields("(", ")"), self.parse_block()
                return s.ActionDecl(start, self.end, name, params, body)
            case "mark":
                self.expect_tokens("after")
                rule = self.parse_name("a rule")
                return s.MarkDecl(start, self.end, name, rule)
            case "gauge":
                return self.parse_gauge(start, name)
            case "campaign":
                return self.parse_campaign(start, name)
        return self.parse_test(start, name)

    def _parse_variant(self) -> tuple[s.Word, tuple[s.FieldNode, ...] | None]:
        return self.parse_word("a variant's name"), self.parse_fields() if self.text == "{" else None

    def _parse_workflow(self, start: int, name: s.Word, tags: frozenset[str], nested: bool) -> s.WorkflowDecl:
        contracts: list[s.Declaration] = []
        if self.text == "(":
            contracts += [s.ContractDecl(p.start, p.end, p.name, "input", p.type) for p in self.parse_fields("(", ")")]
        for symbol, kind, default_name in (("->", "output", "result"), ("!", "failure", "error")):
            if self.accept_token(symbol):
                type = self.parse_type()
                contract_name = s.Word(type.start, type.end, default_name)
                contracts.append(s.ContractDecl(type.start, type.end, contract_name, kind, type))
        if nested:
            hint = "move it to the top level, or close the block before it"
            self.report.add_error("misplaced", "a workflow cannot be nested in a workflow or a pattern", name, hint)
        if self.text == "{":
            body = self.parse_declarations(in_braces=True)
            return s.WorkflowDecl(start, self.end, name, tags, (*contracts, *body), header=False)
        if self.header:
            message = f"the rest of this file is already the body of workflow `{self.header.text}`"
            hint = "for several workflows in a file, write each as `workflow Name { … }`"
            self.raise_error("misplaced", message, name, hint)
        self.header = name
        return s.WorkflowDecl(start, self.end, name, tags, tuple(contracts), header=True)

    def _parse_coerce(self, start: int, name: s.Word) -> s.CoerceDecl:
        params = self.parse_fields("(", ")")
        self.expect_tokens("->")
        returns = self.parse_type()
        if self.kind != STRING and self.text != "{":
            self.raise_unexpected("a prompt in quotes, or `{`")
        settings = (
            {"prompt": self.parse_template("a prompt")}
            if self.kind == STRING
            else self._parse_settings(name, "prompt", "provider")
        )
        if "prompt" not in settings:
            self.raise_error("syntax", f"`{name.text}` has no prompt", name, 'add `prompt "…"`')
        prompt = settings["prompt"]
        self.prompts.append(PromptLiteral("coerce", name.text, prompt, prompt.value))
        return s.CoerceDecl(start, self.end, name, params, returns, prompt, str(settings.get("provider", "default")))

    def _parse_settings(self, owner: s.Word, *keys: str) -> dict[str, Any]:
        settings: dict[str, Any] = {}

        def parse_entry() -> None:
            key = self.get_token()
            if "tools" in keys and key.text in ("profile", "skills", "capabilities"):
                return self.skip_ignored_grant()
            if key.text == "with" and self.peek_text() == "access":
                self.raise_unsupported("access grants", key)
            if self.kind == WORD and key.text not in keys:
                message, hint = f"`{owner.text}` has no setting `{key.text}`", f"the settings are {', '.join(keys)}"
                self.report.add_unknown("unknown-key", message, key, key.text, keys, hint)
                raise ParseError
            if self.expect_keyword(*keys) in settings:
                self.report.add_error("duplicate", f"`{key.text}` is set twice", key)
            self.accept_token(":")
            settings[key.text] = self._parse_setting_value(key.text, owner)
            return None

        if self.text == "{":
            self.parse_list("{", "}", parse_entry)
        return settings

    def _parse_setting_value(self, key: str, owner: s.Word) -> object:
        match key:
            case "provider":
                return self.parse_model_name()
            case "prompt":
                return self.parse_template("a prompt")
            case "tools":
                return self.parse_list(
                    "[", "]", lambda: self.parse_string("a tool") if self.kind == STRING else self.parse_word("a tool")
                )
            case "instructions":
                text = self.parse_string("the instructions")
                self.prompts.append(PromptLiteral("instructions", owner.text, text, text.text))
                return text.text
        return self.parse_integer(f"`{key}`")

    def _parse_apply(self, start: int) -> s.ApplyDecl:
        pattern = self.parse_word("a pattern")
        args = self.parse_list("<", ">", self.parse_type) if self.text == "<" else ()
        self.expect_tokens("as")
        self.owner = self.parse_word("a name for this use of the pattern")
        names: tuple[tuple[s.Word, s.Word], ...] = ()
        if self.text == "{":
            names = self.parse_list("{", "}", lambda: (self.parse_word("a name"), self.parse_name("a name")))
        return s.ApplyDecl(start, self.end, self.owner, pattern, args, names)
