"""Converts the text of a CSV cell to a value of a declared type."""

import re
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from whip.datasets.table_reader import DataTable, normalize_name
from whip.schema.types import ANY, BOOL, FLOAT, INT, STRING, Choice, Json, OptionalType, Scalar, SumType, Type
from whip.schema.validation import InvalidValueError, format_type, render_value

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "x", "✓", "on"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "off"), False),
}
_NULLS = frozenset({"", "null", "none", "nan", "n/a", "na", "#n/a", "\\n", "-"})
_GROUPING = r"[ '\u00a0\u202f\u2019_]"
_AMBIGUOUS_NUMBER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # In 1.234, the point may be a thousands or a decimal separator.
_PLAIN_NUMBER = re.compile(r"-?\d{1,18}(\.(\d\d?|\d{4,}))?", re.ASCII)


class CellParser:
    """Parses the cells of `table`, inferring the decimal separator (point or comma) from `numeric_columns`."""

    def __init__(self, table: DataTable, numeric_columns: Iterable[str] = ()) -> None:
        cells = {row.values.get(column, "") for column in numeric_columns for row in table.rows}
        separators = {_detect_decimal_separator(cell) for cell in cells if not cell.isdigit()} - {None}
        self._decimal_separator = separators.pop() if len(separators) == 1 else None
        self._assumes_point = not separators and table.separator != ";"

    def parse_cell(self, text: str, type: Type) -> Json:
        """Convert `text` to `type`. Raise InvalidValue, or return unrecognized text for the validator to reject."""
        if type == STRING:
            return text
        stripped = text.strip()
        if isinstance(type, OptionalType):
            is_text = type.inner == STRING or (
                isinstance(type.inner, Choice) and _match_choice(stripped, type.inner) is not None
            )
            is_null = not stripped or (not is_text and stripped.lower() in _NULLS)
            return None if is_null else self.parse_cell(text, type.inner)
        if not stripped:
            raise InvalidValueError(f"the cell is empty; expected {format_type(type)}")
        match type:
            case Scalar("int" | "float"):
                return self._parse_number(stripped, type)
            case Scalar("bool"):
                return _BOOLEANS.get(stripped.lower(), stripped)
            case Scalar("time"):
                return re.sub(r" ?(UTC|GMT)$", "Z", re.sub(r"^(\d{4}-\d\d-\d\d) (?=\d)", r"\1T", stripped))
            case Scalar("duration"):
                return stripped.replace(" ", "")
            case Choice():
                choice = _match_choice(stripped, type)
                return stripped if choice is None else choice
            case SumType() if stripped in type.variants:
                return {"variant": stripped}
        try:
            return msgspec.json.decode(stripped)
        except msgspec.DecodeError, RecursionError:
            if type == ANY:
                return stripped
            raise InvalidValueError(f"expected {format_type(type)}, written as JSON in the cell") from None

    def _parse_number(self, text: str, type: Type) -> Json:
        if self._decimal_separator != "," and _PLAIN_NUMBER.fullmatch(text):
            return float(text) if "." in text else int(text)
        digits = re.sub(rf"(?<=\d){_GROUPING}(?=\d{{3}}(?!\d))", "", text.replace("−", "-"))
        separator = _detect_decimal_separator(digits) or self._decimal_separator
        if separator is None and re.fullmatch(_AMBIGUOUS_NUMBER, digits):
            if not self._assumes_point or ("," in digits and type != INT):
                as_integer, as_decimal = re.sub(r"[.,]", "", digits), digits.replace(",", ".") + "0"
                raise InvalidValueError(f'"{text}" could be {as_integer} or {as_decimal}; write one of those')
            separator = "."
        point, group = (",", ".") if separator == "," else (".", ",")
        pattern = (
            rf"[+-]?(\d{{1,3}}([{group}]\d{{2,3}})*[{group}]\d{{3}}|\d{{0,30}})([{point}]\d*)?([eE][+-]?\d{{1,3}})?"
        )
        if re.fullmatch(pattern, digits, re.ASCII):
            normalized = digits.replace(group, "").replace(point, ".")
            with suppress(ValueError):
                return int(normalized) if normalized.lstrip("+-").isdigit() else float(normalized)
        return text


def _detect_decimal_separator(text: str) -> str | None:
    """Return the decimal separator that the number in `text` implies, or None if it is ambiguous or has none."""
    stripped = text.strip()
    separators = re.findall(r"[.,]", stripped)
    if not separators or re.fullmatch(_AMBIGUOUS_NUMBER, stripped) or re.search(r"[^\d.,eE+\-−\s'’]", stripped):
        return None
    last: str = separators[-1]
    return last if separators.count(last) == 1 else "." if last == "," else ","


def _match_choice(text: str, choice: Choice) -> str | int | bool | None:
    if text in choice.values:
        return text
    matches = [
        value
        for value in choice.values
        if normalize_name(render_value(value)) in (normalize_name(text), normalize_name(text).removesuffix("."))
    ]
    exact = [value for value in matches if render_value(value) == text]
    return exact[0] if exact else matches[0] if len(matches) == 1 and isinstance(matches[0], str | bool) else None


def is_numeric(type: Type) -> bool:
    return (type.inner if isinstance(type, OptionalType) else type) in (INT, FLOAT)


def infer_column_type(table: DataTable, column: str) -> Type:
    """Infer the type that all non-empty cells of the undeclared `column` match. `007` is a string."""
    cells = {cell for row in table.rows if (cell := row.values.get(column, "").strip())}
    for type, pattern in (
        (BOOL, r"(?i)true|false"),
        (INT, r"-?(0|[1-9]\d{0,17})"),
        (FLOAT, rf"-?(0|[1-9]\d{{0,14}})([.{',' if table.separator == ';' else ''}]\d+)?"),
        (ANY, r"(?s)\{.*\}|\[.*\]"),
    ):
        if all(re.fullmatch(pattern, cell, re.ASCII) for cell in cells):
            return type
    return STRING
