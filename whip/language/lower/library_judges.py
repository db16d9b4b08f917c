"""Lowers a ready-made judge, such as `called("refund", times 1)`, whose arguments are literals and labels."""

from whip import judges
from whip.errors import WhipError
from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.lower.scope import NULL
from whip.program import spec


class _ArgumentError(Exception):
    def __init__(self, span: s.Span) -> None:
        self.span = span


def lower_library_judge(name: str, call: s.LibraryCall, report: DiagnosticCollector) -> spec.JudgeSpec:
    function = getattr(judges, name)
    try:
        positional = [_evaluate_argument(value, report) for key, value in call.args if key is None]
        named = {key.text: _evaluate_argument(value, report) for key, value in call.args if key}
        judge: spec.JudgeSpec = function(*positional, **named).build_spec()
        return judge
    except _ArgumentError as error:
        message = f"an argument of `{name}` must be a literal, `expected` or a field of `expected`"
        report.add_error("wrong-arguments", message, error.span, 'to select an output, write `of "result.body"`')
    except TypeError as error:
        parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        report.add_error("wrong-arguments", str(error), call, f"it is `{name}({', '.join(parameters)})`")
    except WhipError as error:
        report.add_error("wrong-arguments", error.message, call, error.hint)
    return ir.ExprJudge(NULL)


def _evaluate_argument(node: s.Expr, report: DiagnosticCollector) -> object:
    match node:
        case s.Value() | s.Text(parts=[_] | []):
            return node.value
        case s.Unary(op="-", operand=s.Value(value=int() | float() as number)):
            return -number
        case s.ListExpr():
            return [_evaluate_argument(item, report) for item in node.items]
        case s.RecordExpr(name=None, source=None):
            return {key.text: _evaluate_argument(value, report) for key, value in node.fields}
        case s.Word() | s.MemberAccess():
            root, *path = (name.strip() for name in report.get_text(node).split("."))
            if root == "expected" and all(map(str.isidentifier, path)):
                return judges.expected(".".join(path))
    raise _ArgumentError(node)
