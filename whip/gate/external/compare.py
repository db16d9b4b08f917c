"""Runs `whip compare`: applies the gate's comparison and statistics to output files saved by another tool."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

import msgspec
from msgspec import structs

from whip.errors import WhipError
from whip.gate.decision import decide_gate, format_brief
from whip.gate.external import promptfoo
from whip.gate.external.outputs import OutputRow, open_table, parse_output_rows
from whip.gate.requirements import parse_requirement
from whip.gate.result import CaseSide, GateCase, GateResult, GaugeDefinition, VariantIdentity
from whip.runtime.clock import get_time_micros
from whip.schema.types import Json
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.readings import FAIL, PASS, Reading, Scale
from whip.stats.bars import UNIT_RANGE
from whip.stats.betting import ALPHA, check_alpha

_SPREADSHEET_EPOCH = date(1899, 12, 30)
_NO_LABEL = Reading("skipped", reason="it has no `ok`, and no `expected` to match its output against")
_NO_OUTPUT = Reading("missing", reason="it has no `output`")
_NO_SCORE = Reading("skipped", reason="it has no `score`")


def compare_outputs(
    old: Path | str,
    new: Path | str,
    *,
    cases: Path | str | None = None,
    require: Sequence[str] = (),
    alpha: float = ALPHA,
    score_range: tuple[float, float] | None = None,
    lower_is_better: bool = False,
    old_column: str | None = None,
    new_column: str | None = None,
    accept_regressions: bool = False,
) -> GateResult:
    requirements = [
        parse_requirement(text if ":" in text.removeprefix("non-inferior:") else f":{text}") for text in require
    ]
    if any(requirement.kind == "audited" for requirement in requirements):
        raise WhipError(
            "saved outputs cannot be audited", "`whip gate --require GAUGE:audited` audits a program on pins"
        )
    if score_range and not -1e150 < score_range[0] < score_range[1] < 1e150:
        raise WhipError("--range takes the lowest score and then the highest")
    before, after = _read_output_files(old, new, old_column, new_column)
    case_rows = parse_output_rows(open_table(cases), require_outputs=False) if cases else None
    rows = list(_build_cases(_PairedRows(str(old), before, str(new), after, str(cases), case_rows)))
    definitions = _infer_gauges(rows, score_range, lower_is_better)
    own_gauges = [definition.name for definition in definitions if definition.owner != "whip"]
    # The files do not name their metric, so when there is only one, any gauge name in a requirement refers to it.
    requirements = [
        structs.replace(requirement, gauge=own_gauges[0])
        if not requirement.gauge or (len(own_gauges) == 1 and requirement.gauge not in BUILTIN_GAUGES)
        else requirement
        for requirement in requirements
    ]
    result = GateResult(
        candidate=VariantIdentity("outputs", str(new)),
        baseline=VariantIdentity("outputs", str(old)),
        made_at=get_time_micros(),
        alpha=check_alpha(alpha),
        accepted_regressions=accept_regressions,
        cases=rows,
    )
    decide_gate(result, definitions, requirements)
    if reformatted := [case.case for case in result.cases if case.candidate.mark == "fail" and _is_same_date(case)]:
        note = "output and `expected` are the same date in different formats, which is not an exact match"
        result.notes.append(
            f"{', '.join(reformatted[:10])}: {note}; if a spreadsheet rewrote it, save the column as text"
        )
    return result


def _is_same_date(case: GateCase) -> bool:
    texts = (case.candidate.result, case.expected)
    for iso_text, other in (texts, texts[::-1]):
        if isinstance(iso_text, str) and isinstance(other, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", iso_text):
            with suppress(ValueError):
                day, numbers = date.fromisoformat(iso_text), sorted(map(int, re.findall(r"\d+", other)))
                parts = [day.day, day.year] + [day.month] * (f"{day:%b}".lower() not in other.lower())
                return numbers in (sorted(parts), [(day - _SPREADSHEET_EPOCH).days])
    return False


def _read_output_files(
    old: Path | str, new: Path | str, old_column: str | None, new_column: str | None
) -> tuple[list[OutputRow], list[OutputRow]]:
    tables = open_table(old), open_table(new)
    before, after = map(promptfoo.parse_columns, tables)
    if before and after:
        return promptfoo.align_columns(
            promptfoo.select_columns(before, old_column, str(old)),
            promptfoo.select_columns(after, new_column, str(new)),
        )
    if before or after:
        promptfoo_file, other = (old, new) if before else (new, old)
        raise WhipError(f"{promptfoo_file} is a promptfoo file and {other} is not, so their cases cannot be paired")
    if old_column or new_column:
        raise WhipError("--old-column and --new-column choose among promptfoo's providers and prompts")
    return parse_output_rows(tables[0]), parse_output_rows(tables[1])


class _PairedRows:
    """The old, new and `--cases` rows, indexed by case. Construction raises one error that lists every mismatch."""

    def __init__(
        self,
        old: str,
        before: list[OutputRow],
        new: str,
        after: list[OutputRow],
        cases: str,
        case_rows: list[OutputRow] | None,
    ) -> None:
        self.new = new
        self.errors: list[str] = []
        self.before, self.after = self._index_by_case(old, before), self._index_by_case(new, after)
        self.case_rows = self._index_by_case(cases, case_rows or [])
        for file, rows, other, others in ((new, self.after, old, self.before), (old, self.before, new, self.after)):
            self._report_missing(file, other, (_describe_row(row) for case, row in others.items() if case not in rows))
        if case_rows is not None:
            names = {_get_display_name(row) for row in (*before, *after)}
            self._report_missing(
                f"each of {old} and {new}", cases, (case for case in self.case_rows if case not in names)
            )
            unlabelled = (
                row for row in after if (self.get_label_row(row).expected, row.ok, row.score) == (None, None, None)
            )
            self._report_missing(
                cases,
                new,
                (_get_display_name(row) for row in unlabelled if _get_display_name(row) not in self.case_rows),
            )
        for case, row in self.after.items():
            labelled = [side for side in (self.before.get(case), row) if side and side.expected is not None]
            if (
                len(labelled) == 2
                and self.get_label_row(row) is row
                and not _is_exact_match(labelled[0].expected, row.expected, *labelled)
            ):
                conflict = f"{format_brief(labelled[0].expected)} in {old} and {format_brief(row.expected)} in {new}"
                self.errors.append(f"`{_get_display_name(row)}` expects {conflict}")
        if self.errors:
            raise WhipError("\n".join(self.errors))

    def get_label_row(self, row: OutputRow) -> OutputRow:
        """Return the row with the `expected` value for the case of `row`: in the cases file, else in an output file."""
        rows = (self.case_rows.get(_get_display_name(row)), row, self.before.get(row.case))
        return next((source for source in rows if source and source.expected is not None), row)

    def _index_by_case(self, file: str, rows: list[OutputRow]) -> dict[str, OutputRow]:
        lines = defaultdict(list)
        for row in rows:
            lines[row.case].append(str(row.line))
        by_case = {row.case: row for row in rows}
        for case, case_lines in lines.items():
            if len(case_lines) > 1:
                location = f" (lines {', '.join(case_lines[:10])})" if len(set(case_lines)) > 1 else ""
                name = _get_display_name(by_case[case])
                self.errors.append(f"{file} has a duplicate case: `{name}`, {len(case_lines)} times{location}")
        return by_case

    def _report_missing(self, file: str, other: str, names: Iterable[str]) -> None:
        if missing := ", ".join(f"`{name}`" for name in names):
            self.errors.append(f"{file} is missing cases that {other} has: {missing}")


def _get_display_name(row: OutputRow) -> str:
    return row.title or row.case


def _describe_row(row: OutputRow) -> str:
    return _get_display_name(row) + f" (repeat {row.repeat})" * (row.repeat > 1)


def _build_cases(files: _PairedRows) -> Iterator[GateCase]:
    uses: Counter[str] = Counter()
    for case, new in files.after.items():
        old, label, case_row = files.before[case], files.get_label_row(new), files.case_rows.get(_get_display_name(new))
        # Use the files' own `ok` values only if both have them, so that neither file can grade itself.
        by_verdict = label.expected is None or all(row.ok is not None or row.error for row in (old, new))
        by_verdict |= old.output is None and new.output is None
        name = f"{_get_display_name(new)} [{new.column}]" if new.column else _get_display_name(new)
        uses[name] += 1
        yield GateCase(
            name if uses[name] == 1 else f"{name} ({uses[name]})",
            files.new,
            new.input or case,
            _build_side(old, label, by_verdict),
            _build_side(new, label, by_verdict),
            new.line,
            old.critical or new.critical or bool(case_row and case_row.critical),
            label.expected,
        )


def _build_side(row: OutputRow, label: OutputRow, by_verdict: bool) -> CaseSide:
    if row.error and (row.input or row.ok is not False):  # With `ok` false, `error` is only the failure's reason.
        return CaseSide("error", row.output, reason=row.error)
    if by_verdict or (row.output is None and row.ok is not None):
        ok = _NO_LABEL if row.ok is None else Reading("scored", row.ok, reason=row.reason or row.error)
    elif row.output is None:
        ok = _NO_OUTPUT
    else:
        ok = PASS if _is_exact_match(row.output, label.expected, row, label) else FAIL
    readings = dict(row.measures)
    readings |= {"ok": ok, "score": _NO_SCORE if row.score is None else Reading("scored", score=row.score)}
    return CaseSide("completed", row.output, readings=readings)


def _is_exact_match(left: Json, right: Json, left_row: OutputRow, right_row: OutputRow) -> bool:
    """Return whether `left` and `right` are exactly equal. A CSV cell is parsed as JSON if the other is not text."""
    if isinstance(left, str) != isinstance(right, str):
        text, value, is_cell = (
            (left, right, left_row.from_text) if isinstance(left, str) else (right, left, right_row.from_text)
        )
        with suppress(msgspec.DecodeError, RecursionError):
            normalized = text.lower() if re.fullmatch(r"(?i)true|false", text) else text
            return is_cell and _is_json_equal(msgspec.json.decode(normalized), value)
    return _is_json_equal(left, right)


def _is_json_equal(left: Json, right: Json) -> bool:
    """Compare JSON values recursively. Unlike `==`, this distinguishes `True` from 1."""
    if left != right:
        return False
    if isinstance(left, dict):
        return all(_is_json_equal(value, right[key]) for key, value in left.items())
    if isinstance(left, list):
        return all(map(_is_json_equal, left, right, strict=True))
    return isinstance(left, bool) == isinstance(right, bool)


def _infer_gauges(
    cases: list[GateCase], score_range: tuple[float, float] | None, lower_is_better: bool
) -> list[GaugeDefinition]:
    sides = [side for case in cases for side in (case.baseline, case.candidate) if side.readings]
    scored = [side.readings for side in sides if side.readings["score"].score is not None]
    scores = [readings["score"].score or 0.0 for readings in scored]
    low, high = score_range or UNIT_RANGE
    in_range = all(low <= score <= high for score in scores)
    if score_range and not in_range:
        raise WhipError(f"the scores run from {min(scores):g} to {max(scores):g}, beyond --range {low:g} {high:g}")
    has_scores = any(readings["score"].score != readings["ok"].ok for readings in scored)
    definitions = (
        [GaugeDefinition("score", "score", Scale(None, (low, high) if in_range else None, lower_is_better))]
        if has_scores
        else []
    )
    if not has_scores or any(side.readings["ok"].status != "skipped" for side in sides):
        definitions.insert(0, GaugeDefinition("ok", "ok", Scale()))
    measured = {gauge for side in sides for gauge in side.readings}
    definitions += [
        GaugeDefinition(gauge, gauge, scale, "whip") for gauge, scale in BUILTIN_GAUGES.items() if gauge in measured
    ]
    for side in sides:
        side.readings = {
            definition.name: side.readings[definition.name]
            for definition in definitions
            if definition.name in side.readings
        }
    return definitions
