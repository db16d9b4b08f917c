"""The keys of a program's manifest, which has one hash for each component that a prefix may have used."""

from whip.history.effects import MODEL_KINDS, EffectRequest

PROGRAM_COMPONENT = "program"


def format_component_key(kind: str, workflow: str, name: str = "") -> str:
    """Return the manifest key of a program component, such as `rule Triage.respond`."""
    return f"{kind} {workflow}.{name}" if name else f"{kind} {workflow}"


def get_request_component(workflow: str, request: EffectRequest) -> str | None:
    """Return the manifest key of the tool, command or model that handles `request`, or None if there is none."""
    if request.kind in MODEL_KINDS and request.kind != "model.call":  # That request names its own model and server.
        return f"model {request.provider}"
    kind = {"tool.call": "tool", "exec.command": "command"}.get(request.kind)
    return kind and format_component_key(kind, workflow, request.target)


def list_request_components(workflow: str, request: EffectRequest) -> list[str]:
    """Return the manifest keys that the outcome of `request` depends on. An agent step also describes its tools."""
    offered_tools = request.args["tools"] if request.kind == "agent.step" else ()
    keys = [
        get_request_component(workflow, request),
        *(format_component_key("tool", workflow, name) for name in offered_tools),
    ]
    return list(filter(None, keys))


def describe_component(key: str, root: str) -> str:
    """Return the component `key` in words, naming its workflow unless that is `root`."""
    kind, _, qualified_name = key.partition(" ")
    if kind == "model":
        return f"model `{qualified_name}`"
    workflow, _, local_name = qualified_name.partition(".")
    if not local_name:
        return f"the {'rules' if kind == 'matching' else kind} of `{workflow}`"
    return f"{kind} `{local_name}`" + ("" if workflow == root else f" of `{workflow}`")
