"""Static analysis of the variables and label fields that a judge's expression reads.

Detecting them during evaluation would bias the sample: `result.done or result.id == expected.id` would apply to an
unlabelled pin only when it passes.
"""

from whip.language import ir
from whip.language.walk import walk_nodes
from whip.loader.program_loader import LoadedProgram
from whip.schema.types import Json
from whip.scoring.judge_input import JudgeInput
from whip.scoring.judge_record import CONVERSATION_FIELDS, build_conversation_fields
from whip.scoring.label_access import find_missing_label

type _Path = tuple[str, ...]
_NULL = ir.Const(None)


class ExpressionDependencies:
    def __init__(self, code: object, loaded: LoadedProgram) -> None:
        nodes = list(walk_nodes(code))
        self._loaded = loaded
        self._reads_conversation = any(_get_record_field(node) in CONVERSATION_FIELDS for node in nodes)
        self._variables = {node.name for node in nodes if isinstance(node, ir.Local)}
        self.reads_nothing = not self._variables
        self.reads_result = "result" in self._variables
        self.reads_label = not self._variables.isdisjoint(("expected", "record"))
        self.reads_name = not self._variables.isdisjoint(("scenario", "record"))
        optional = [path for node in nodes if (path := _get_presence_test_path(node)) is not None]
        paths = {path for node in nodes if (path := get_label_path(node)) is not None}
        self._required_paths = sorted(
            path for path in paths if all(path[: len(prefix)] != prefix for prefix in optional)
        )

    def find_missing_label(self, expected: Json) -> str | None:
        """Return a message that names the first required field that `expected` lacks, or None."""
        return find_missing_label(self._required_paths, expected)

    def build_variables(self, judge_input: JudgeInput, inputs: dict[str, Json]) -> dict[str, Json]:
        variables = judge_input.build_variables(inputs)
        if "record" in self._variables:
            variables["record"] = judge_input.build_record(inputs)
        if self._reads_conversation:
            variables["record"] |= build_conversation_fields(judge_input, self._loaded)
        if "facts" in self._variables:
            variables["facts"] = {fact.name: fact.value for fact in judge_input.run_tree.state.facts.values()}
        return variables


def _get_record_field(node: ir.Node) -> Json:
    match node:
        case ir.Field(ir.Local("record"), name) | ir.Index(ir.Local("record"), ir.Const(name)):
            return name
    return None


def get_label_path(node: ir.Node) -> _Path | None:
    match node:
        case ir.Local("expected"):
            return ()
        case ir.Field(base, name) | ir.Index(base, ir.Const(str() as name)):
            return None if (path := get_label_path(base)) is None else (*path, name)
    return None


def _get_presence_test_path(node: ir.Node) -> _Path | None:
    match node:
        case ir.Builtin("exists", (tested,)):
            return get_label_path(tested)
        case ir.Binary("==" | "!=", left, right) if _NULL in (left, right):
            return get_label_path(left if right == _NULL else right)
        case ir.Binary("in", ir.Const(str() as name), label):
            return None if (path := get_label_path(label)) is None else (*path, name)
    return None
