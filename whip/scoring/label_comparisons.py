"""Detects a label that an expression compares with a value of another type, which it could never equal."""

import re

from whip.errors import WhipError
from whip.language import ir
from whip.language.walk import walk_nodes
from whip.rule_engine.expressions import EvaluationError, EvaluationScope, compile_expr
from whip.schema.types import Json
from whip.scoring.expression_dependencies import get_label_path
from whip.scoring.readings import encode_text

_NUMBER = re.compile(r"\s*[+-]?\d+(\.\d+)?\s*")


class LabelComparisons:
    """The `==` and `!=` comparisons in `expr` that have a label on one side."""

    def __init__(self, expr: ir.Expr) -> None:
        self._comparisons = [
            (".".join(("expected", *path)), compile_expr(label), compile_expr(other))
            for node in walk_nodes(expr)
            if isinstance(node, ir.Binary) and node.op in ("==", "!=")
            for label, other in ((node.left, node.right), (node.right, node.left))
            if (path := get_label_path(label)) is not None and not any(isinstance(n, ir.Row) for n in walk_nodes(other))
        ]

    def check_types(self, scope: EvaluationScope) -> None:
        """Raise if a comparison has text on one side, and a boolean or the number that the text spells on the other."""
        for name, evaluate_label, evaluate_other in self._comparisons:
            try:
                label, other = evaluate_label(scope), evaluate_other(scope)
            except EvaluationError:  # The judge may never evaluate this comparison.
                continue
            if _is_unconverted(label, other) or _is_unconverted(other, label):
                raise WhipError(
                    f"`{name}` is {encode_text(label)[:60]} and is compared with {encode_text(other)[:60]}, "
                    "but text never equals a boolean or a number",
                    "correct the label's type, in the pin or with `whip label`",
                )


def _is_unconverted(text: Json, value: Json) -> bool:
    if not isinstance(text, str):
        return False
    return isinstance(value, bool) or (isinstance(value, int | float) and bool(_NUMBER.fullmatch(text)))
