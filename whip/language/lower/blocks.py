"""Builds a block of IR statements, with placeholders for `after` blocks that are lowered later."""

from msgspec.structs import replace

from whip.language import ir
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.syntax import Span

_HINT = "the effect would never run: end the run in its `after` block, or write `then x <- …` before the end"

type _Part = ir.Statement | BlockBuilder | tuple[ir.After, BlockBuilder] | list[tuple[ir.Expr, BlockBuilder]]


class BlockBuilder:
    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self.request: Span | None = None
        self.ending: Span | None = None

    def add_statement(self, statement: ir.Statement) -> None:
        self._parts.append(statement)

    def add_placeholder(self) -> BlockBuilder:
        """Append and return an empty block, to reserve this position for statements that are added later."""
        self._parts.append(placeholder := BlockBuilder())
        return placeholder

    def add_after(self, header: ir.After) -> BlockBuilder:
        body = BlockBuilder()
        self._parts.append((header, body))
        return body

    def add_branch(self, arms: list[tuple[ir.Expr, BlockBuilder]]) -> None:
        self._parts.append(arms)

    def build_statements(self, report: DiagnosticCollector) -> tuple[ir.Statement, ...]:
        """Return the block's statements, and report any commit that both requests an effect and ends the run."""
        statements: list[ir.Statement] = []
        branches: list[tuple[Span | None, Span | None]] = []
        for part in self._parts:
            if isinstance(part, BlockBuilder):
                statements += part.build_statements(report)
            elif isinstance(part, tuple):
                statements.append(replace(part[0], body=part[1].build_statements(report)))
            elif isinstance(part, list):
                arms = [ir.Arm(when, body.build_statements(report)) for when, body in part]
                statements.append(ir.Branch(tuple(arms)))
                request = next((body.request for _, body in part if body.request), None)
                branches.append((request, next((body.ending for _, body in part if body.ending), None)))
            else:
                statements.append(part)
        self._check_requests(branches, report)
        return tuple(statements)

    def _check_requests(self, branches: list[tuple[Span | None, Span | None]], report: DiagnosticCollector) -> None:
        requests = [(index, request) for index, (request, _) in enumerate(branches) if request]
        endings = [(index, ending) for index, (_, ending) in enumerate(branches) if ending]
        request = self.request or (requests[0][1] if requests else None)
        ending = self.ending or (endings[0][1] if endings else None)
        if request and ending and (self.request or self.ending):
            line = report.get_location(ending).line
            message = f"this effect is requested in the commit that ends the run, on line {line}"
            report.add_error("effect-in-ending", message, request, _HINT)
        elif ending:
            # Only a warning, because two separate `case` statements may be mutually exclusive.
            for index, branch_request in requests:
                if index != endings[0][0] or len(endings) > 1:
                    message = "another `case` may end the run in this same commit"
                    report.add_warning("effect-in-ending", message, branch_request, _HINT)
        self.request, self.ending = request, ending
