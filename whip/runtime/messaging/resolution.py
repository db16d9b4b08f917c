"""Builds the event with which an operator resolves an effect whose outcome is unknown."""

from getpass import getuser

from whip.errors import WhipError
from whip.history import events as ev
from whip.history.effects import Failure, describe_request
from whip.history.run_state import Effect
from whip.history.run_tree import RunTree
from whip.runtime.compiled_program import CompiledProgram
from whip.schema.types import Json
from whip.schema.validation import InvalidValueError, check_size, get_validator


def build_resolution(
    tree: RunTree,
    program: CompiledProgram,
    selector: str | None,
    completed: bool,
    value: Json,
    failed: str | None,
    retry: bool,
) -> tuple[str, ev.EffectResolved]:
    """Return (run id, `EffectResolved` event). Validates every argument, because a resolution is irreversible."""
    owner, effect = _find_unknown_effect(tree, selector)
    request, completed = effect.request, completed or value is not None
    if [completed, failed is not None, retry].count(True) != 1:
        raise WhipError(
            f"expected exactly one resolution for {describe_request(request)}: {effect.unknown_reason}",
            "give one of --completed (with --value JSON if it returns one), --failed REASON, --retry (it never ran)",
        )
    if retry and effect.status != "pending":
        raise WhipError(f"the run no longer waits for {describe_request(request)}, so it cannot be tried again")
    if completed and request.kind == "exec.command" and not request.shape and value is None:
        value = {"exit_code": 0, "stdout": ""}
    if completed:
        try:
            workflow = program.get_workflow(owner.state.start.workflow)
            value = workflow.validate_result(request, value)
            if expected_type := workflow.spec.resolution_types.get(request.target):
                get_validator(expected_type)(value)
            check_size(value)
        except InvalidValueError as error:
            hint = "give what it returned with --value JSON"
            raise WhipError(f"the value is not a valid result of `{request.target}`: {error.message}", hint) from None
    kind = "nonzero_exit" if request.kind == "exec.command" else "tool_error"
    failure = None if failed is None else Failure(kind, failed.encode(errors="replace").decode() or "it failed")
    return owner.run, ev.EffectResolved(effect.id, value, failure, retry, get_user_name())


def _find_unknown_effect(tree: RunTree, selector: str | None) -> tuple[RunTree, Effect]:
    unknown = [
        (owner, effect)
        for owner in tree.list_runs()
        for effect in owner.state.effects.values()
        if effect.unknown_reason
    ]
    if not unknown:
        hint = "after a crash, `whip worker --until-idle` finds such effects"
        raise WhipError(f"run {tree.run} has no effect whose outcome is unknown", hint)
    matches = [(owner, effect) for owner, effect in unknown if selector in (None, effect.id, effect.request.target)]
    if len(matches) == 1:
        return matches[0]
    listing = "".join(
        f"\n  {owner.run} --effect {effect.id}  {describe_request(effect.request)}"
        for owner, effect in matches or unknown
    )
    problem = "several effects are unknown" if matches else f"{selector!r} is not among its unknown effects"
    raise WhipError(f"run {tree.run}: {problem}", f"name one:{listing}")


def get_user_name() -> str:
    try:
        return getuser()
    except KeyError, OSError:  # A container's user may have no name.
        return "a person"
