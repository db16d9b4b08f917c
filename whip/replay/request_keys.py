"""Decides when two requests are the same, and hashes a request together with the code or model that executes it."""

from hashlib import sha256

import msgspec
from msgspec.structs import replace

from whip.history.effects import PERFORMED_KINDS, EffectRequest
from whip.history.ids import compute_input_hash, encode_canonical
from whip.history.run_tree import RunTree
from whip.program.components import list_request_components
from whip.runtime.executable_program import ExecutableProgram


def build_request_key(program: ExecutableProgram, workflow: str, request: EffectRequest) -> bytes:
    """Return a key that is equal for requests of `workflow` that can take the same outcome."""
    return sha256(_encode_request(program, workflow, request)).digest()


def _encode_request(program: ExecutableProgram, workflow: str, request: EffectRequest) -> bytes:
    if request.kind == "agent.step":
        return encode_canonical(request)
    if request.kind == "schema.coerce":  # The model sees only the prompt, not the function name or arguments.
        return encode_canonical(replace(request, target="", args={}))
    tool = program.loaded.tools.get((workflow, request.target)) if request.kind == "tool.call" else None
    if tool and (names := tool.get_compared_names(request.args)) is not None:
        return encode_canonical((request.kind, request.target, [request.args.get(name) for name in names]))
    if tool and tool.repeatable:  # Two workflows may bind the same tool name to different functions.
        # The order of keys counts, because the tool can see it.
        return msgspec.json.encode((request.kind, workflow, request.target, request.args, request.shape))
    return encode_canonical((request.kind, request.target, request.args, request.shape * (request.kind != "tool.call")))


def hash_request(program: ExecutableProgram, workflow: str, request: EffectRequest) -> str:
    """Hash `request` with the components of `program` that execute it. The rest of the version has no influence."""
    hashes = [program.get_component_hash(key) for key in list_request_components(workflow, request)]
    return compute_input_hash([build_request_key(program, workflow, request).hex(), hashes])


def hash_behavior(program: ExecutableProgram, tree: RunTree) -> str:
    """Hash the requests, outcomes, facts and results of the runs in `tree`, without their times and run ids."""
    runs = []
    for run in tree.list_runs():
        state, effects = run.state, []
        for effect in state.effects.values():
            if effect.request.kind in PERFORMED_KINDS:
                outcome = effect.outcome and (effect.outcome.value, effect.outcome.failure)
                effects.append(compute_input_hash((effect.request, outcome)))
                effects += [] if effect.outward else [hash_request(program, state.start.workflow, effect.request)]
        ending = state.status if state.end else ""
        runs.append(
            compute_input_hash([ending, state.result, *map(sorted, (effects, state.facts, state.firings_by_rule))])
        )
    return compute_input_hash(sorted(runs))
