"""Parses gauges, campaigns and tests."""

import re
from typing import Literal

from whip.judges import JUDGE_NAMES
from whip.language import syntax as s
from whip.language.parse.lexer import NUMBER, STRING, WORD
from whip.language.parse.statements import StatementParser
from whip.schema.validation import parse_duration

_STEPS = ("workflow", "given", "stub", "run", "advance", "send", "expect")
_STUB_OUTCOMES = ("returns", "succeeds", "fails", "times")


class MeasureParser(StatementParser):
    def parse_python_reference(self) -> s.Word:
        reference = self.parse_string('"module:function"')
        module, _, function = reference.text.partition(":")
        if not all(part.isidentifier() for part in (*module.split("."), *function.split("."))):
            hint = 'write "module:function", as in "support:lookup" for `lookup` in support.py'
            self.report.add_error("bad-reference", "this does not name a Python function", reference, hint)
        return reference

    # Gauges and campaigns

    def parse_gauge(self, start: int, name: s.Word) -> s.GaugeDecl:
        on = self.parse_name("a rule") if self.accept_token("on") else None
        judge, range, bar = None, None, None
        inputs: list[s.Word] = []
        seen: set[str] = set()
        prompt_count = len(self.prompts)
        self.expect_tokens("{")
        while not self.accept_token("}"):
            keyword = self.get_token()
            match self.expect_keyword("judge", "inputs", "range", "expect"):
                case "judge":
                    judge = self._parse_judge()
                case "inputs":
                    inputs += self._parse_gauge_names()
                case "range":
                    range = self._parse_range()
                case _:
                    bar = self._parse_bar()
            if keyword.text in seen and keyword.text != "inputs":
                self.report.add_error("duplicate", f"gauge `{name.text}` has more than one `{keyword.text}`", keyword)
            seen.add(keyword.text)
            self.accept_token(",")
        self.prompts[prompt_count:] = [prompt._replace(judge=True) for prompt in self.prompts[prompt_count:]]
        if judge is None:
            self.raise_error("syntax", f"gauge `{name.text}` has no judge", name, "add `judge via expr …`")
        return s.GaugeDecl(start, self.end, name, on, judge, tuple(inputs), range, bar)

    def _parse_judge(self) -> s.JudgeClause:
        self.expect_tokens("via")
        start = self.start
        definition: s.Expr | s.CallNode | s.PromptEffect | s.LibraryCall
        match kind := self.expect_keyword("expr", "python", "exec", "labels", "coerce", "prompt", *JUDGE_NAMES):
            case "expr":
                definition = self.parse_expr()
            case "python":
                definition = self.parse_python_reference()
            case "exec":
                definition = self.parse_template("a command")
            case "labels":
                definition = self.parse_string("a file's name")
            case "coerce" if self.peek_text() not in ("(", "."):
                name = self.parse_word("a `coerce` function")
                definition = s.CallNode(start, self.end, "coerce", name, (s.Word(name.start, name.end, "record"),))
            case "coerce":
                definition = self.parse_call("coerce", start)
            case "prompt":
                definition = self.parse_prompt("prompt", start)
            case _:
                args = self.parse_list("(", ")", self._parse_judge_argument)
                definition = s.LibraryCall(start, self.end, args)
        return s.JudgeClause(start, self.end, kind, definition)

    def _parse_judge_argument(self) -> tuple[s.Word | None, s.Expr]:
        is_value = self.text in ("expected", "true", "false", "null") or self.peek_text() in (".", ",", ")")
        is_named = self.kind == WORD and not is_value
        return self.parse_entry() if is_named else (None, self.parse_enclosed_expr())

    def _parse_gauge_names(self) -> list[s.Word]:
        names = [self.parse_name("a gauge")]
        while self.text == "," and self.peek_kind() == WORD and not self._is_clause_after_comma():
            self.next_token()
            names.append(self.parse_name("a gauge"))
        return names

    def _is_clause_after_comma(self) -> bool:
        keywords = ("judge", "range", "expect", "inputs", "ascend", "reach", "guard", "sacrifice", "proposer")
        return self.peek_text() in keywords and self.peek_text(2) not in (",", "}", *keywords)

    def _parse_range(self) -> tuple[float, float]:
        start = self.start
        low = self._parse_amount()
        self.expect_tokens("to")
        high = self._parse_amount()
        if low >= high:
            self.raise_error("bad-range", "a range goes from a lower score to a higher one", s.Span(start, self.end))
        return low, high

    def _parse_bar(self) -> s.BarClause:
        start, field, quantile = self.start, "ok", 0.0
        statistic: Literal["rate", "mean", "quantile"]
        if self.accept_token("P"):
            self.expect_tokens("(")
            statistic, field = "rate", self.parse_word("a field of the judge's answer").text
            self.expect_tokens(")")
        elif self.accept_token("mean"):
            statistic = "mean"
        elif re.fullmatch("p[0-9]{1,3}", self.text):
            digits = self.next_token()[1:]
            if self.accept_token("."):
                fraction = self.text
                self.parse_integer("the quantile", 0)
                digits += f".{fraction}"
            statistic, quantile = "quantile", float(digits)
        else:
            self.raise_unexpected("`P(ok)`, `mean` or a quantile such as `p90`", ["P", "mean"])
        direction, threshold = self._parse_direction(), self._parse_amount()
        field = "ok" if field == "passed" else field
        return s.BarClause(start, self.end, statistic, direction, threshold, field, quantile)

    def _parse_direction(self) -> Literal["at least", "at most"]:
        if not self.accept_token("at"):
            self.raise_unexpected("`at least` or `at most`")
        return "at least" if self.expect_keyword("least", "most") == "least" else "at most"

    def _parse_amount(self) -> float:
        """Parse a number, or a duration as milliseconds."""
        sign = -1.0 if self.accept_token("-") else 1.0
        if self.kind != NUMBER:
            self.raise_unexpected("a number")
        amount = self.parse_number()
        return sign * (parse_duration(amount.text) if isinstance(amount, s.Duration) else amount.value or 0)

    def parse_campaign(self, start: int, name: s.Word) -> s.CampaignDecl:
        ascend: list[s.Word] = []
        sacrifice: list[s.Word] = []
        reach, guard, redacted = [], [], False
        self.expect_tokens("{")
        while not self.accept_token("}"):
            match self.expect_keyword("ascend", "reach", "guard", "sacrifice", "proposer"):
                case "ascend":
                    ascend += self._parse_gauge_names()
                case "reach":
                    reach.append((self.parse_name("a gauge"), self._parse_direction(), self._parse_amount()))
                case "guard":
                    gauge = self.parse_name("a gauge")
                    self.expect_tokens("within")
                    if self.text == "-":
                        self.raise_unexpected("a band of 0 percent or more")
                    guard.append((gauge, self._parse_amount()))
                    self.expect_tokens("percent")
                case "sacrifice":
                    sacrifice += self._parse_gauge_names()
                case _:
                    self.expect_tokens("redacted")
                    redacted = True
            self.accept_token(",")
        return s.CampaignDecl(
            start, self.end, name, tuple(ascend), tuple(reach), tuple(guard), tuple(sacrifice), redacted
        )

    # Tests

    def parse_test(self, start: int, name: s.Word) -> s.TestDecl:
        self.parses_templates = False
        steps = self.parse_list("{", "}", self._parse_step)
        workflow = next((step.name for step in steps if step.form == "workflow"), None)
        return s.TestDecl(start, self.end, name, workflow, tuple(step for step in steps if step.form != "workflow"))

    def _parse_step(self) -> s.StepNode:
        word = self.get_token()
        match self.expect_keyword(*_STEPS):
            case "workflow":
                return self._build_step(word, "workflow", self.parse_word("a workflow"))
            case "given":
                return self._parse_given(word)
            case "stub":
                return self._parse_stub(word)
            case "run":
                return self._parse_run(word)
            case "advance":
                return self._build_step(word, "advance", word, self.parse_expr())
            case "send":
                return self._build_step(word, "send", self.parse_name("a signal"), self._parse_data())
        return self._parse_expectation(word)

    def _build_step(
        self,
        keyword: s.Word,
        form: str,
        name: s.Word,
        value: s.Expr | None = None,
        outcome: str = "",
        count: int | None = None,
    ) -> s.StepNode:
        return s.StepNode(keyword.start, self.end, form, name, value, outcome, count)

    def _parse_data(self) -> s.RecordExpr:
        return self.parse_record() if self.text == "{" else s.RecordExpr(self.starts[self.index - 1], self.end, ())

    def _parse_given(self, keyword: s.Word) -> s.StepNode:
        if self.text in ("tracker", "file"):
            self.raise_unsupported("trackers" if self.text == "tracker" else "file stores", self.get_token())
        name = self.get_token()
        match self.expect_keyword("input", "fact", "signal", "clock"):
            case "input":
                return self._build_step(keyword, "given input", name, self.parse_record())
            case "fact":
                return self._build_step(keyword, "given fact", self.parse_name("a class"), self._parse_data())
            case "signal":
                return self._build_step(keyword, "send", self.parse_name("a signal"), self._parse_data())
        self.expect_tokens("at")
        return self._build_step(keyword, "given clock", name, self.parse_template("a time"))

    def _parse_stub(self, keyword: s.Word) -> s.StepNode:
        name = self.get_token()
        kind = self.expect_keyword("coerce", "tool", "agent", "exec", "prompt", "decide")
        if kind == "exec":
            name = self.parse_string("a command") if self.kind == STRING else s.Word(name.start, name.end, "*")
        elif kind not in ("prompt", "decide"):
            name = self.parse_name(f"the name of the {kind}")
        outcome = self.expect_keyword(*_STUB_OUTCOMES)
        if outcome == "times":
            self.expect_tokens("out")
        has_value = outcome == "returns" or (outcome != "times" and (self.kind == STRING or self.text == "{"))
        return self._build_step(keyword, f"stub {kind}", name, self.parse_expr() if has_value else None, outcome)

    def _parse_run(self, keyword: s.Word) -> s.StepNode:
        if self.accept_token("for"):
            count = self.parse_integer("the steps", 0)
            self.expect_keyword("steps", "step")
            return self._build_step(keyword, "run", keyword, None, "idle", count)
        outcome = "idle"
        if self.accept_token("until") and self.expect_keyword("idle", "workflow") == "workflow":
            outcome = self.expect_keyword("completed", "failed")
        return self._build_step(keyword, "run", keyword, None, outcome)

    def _parse_expectation(self, keyword: s.Word) -> s.StepNode:
        name = self.parse_name("what to expect")
        match name.text:
            case "workflow":
                outcome = self.expect_keyword("completed", "failed", "waiting")
                return self._build_step(keyword, "expect workflow", name, None, outcome)
            case "rule":
                return self._parse_rule_expectation(keyword)
            case "effect":
                kind = self.parse_name("a kind of effect")
                outcome = self.expect_keyword("completed", "failed", "requested", "timed_out", "cancelled")
                return self._build_step(keyword, "expect effect", kind, None, outcome)
            case "diagnostic":
                return self._build_step(keyword, "expect diagnostic", self.parse_name("a diagnostic's code"))
            case "no":
                if self.peek_text(2) == ".":
                    self.accept_token("effect")
                name = self.parse_name("a kind of effect, or a class")
                where = self.parse_expr() if self.accept_token("where") else None
                return self._build_step(keyword, "expect no", name, where)
        if self.text not in ("exists", "where", "count"):
            self.raise_unexpected("`exists`, `where` or `count`", ["exists", "where", "count"])
        has_count = self.accept_token("count")
        self.accept_token("exists")
        where, count = self.parse_expr() if self.accept_token("where") else None, None
        if has_count:
            self.expect_tokens("is")
            count = self.parse_integer("the count", 0)
        return self._build_step(keyword, "expect fact", name, where, "", count)

    def _parse_rule_expectation(self, keyword: s.Word) -> s.StepNode:
        rule, count = self.parse_name("a rule"), None
        if self.expect_keyword("fired", "did") == "did":
            self.expect_tokens("not", "fire")
            count = 0
        elif self.kind == NUMBER:
            count = self.parse_integer("the count", 0)
            self.expect_keyword("times", "time")
        return self._build_step(keyword, "expect rule", rule, None, "", count)
