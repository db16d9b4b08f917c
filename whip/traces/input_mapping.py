"""Builds a workflow's input from a trace."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec

from whip.errors import WhipError, suggest_name
from whip.history.messages import decode_embedded_json, get_first
from whip.schema.types import ANY, STRING, ClassType, Json, OptionalType, Type, make_record_type, strip_optional
from whip.schema.validation import InvalidValueError, get_validator, render_value
from whip.traces.content import TraceContent, split_arguments
from whip.traces.spans import Trace, UnusableTraceError

SOURCES = ("message", "history", "input", "attributes", "session_id", "trace_id")
_MISSING = object()


class InputMapper:
    def __init__(self, types: dict[str, Type], paths: Mapping[str, str]) -> None:
        """Map trace data to a workflow's input. `types` has the type of each workflow parameter.

        `paths` maps a parameter, or a field of one, to a dotted path in a trace.
        """
        self._types = types
        self._validate = get_validator(make_record_type(types))
        self._paths = {self._resolve_parameter(parameter): path for parameter, path in paths.items()}
        for path in paths.values():
            if (source := path.partition(".")[0]) not in SOURCES:
                hint = suggest_name(source, SOURCES) or f"a path starts with one of {', '.join(SOURCES)}"
                raise WhipError(f"`{path}` is not a path in a trace", hint)
        self.uses_history = any(path.partition(".")[0] in ("history", "input") for path in paths.values())
        self._message_target = None if "message" in paths.values() else self._find_message_target()

    def _list_targets(self) -> dict[tuple[str, ...], Type]:
        """Return the type of each parameter and of each field of a record parameter, by path."""
        targets: dict[tuple[str, ...], Type] = {}
        for name, type in self._types.items():
            targets[name,] = type
            if isinstance(record := strip_optional(type), ClassType):
                targets |= {(name, field): declared.type for field, declared in record.fields.items()}
        return targets

    def _resolve_parameter(self, parameter: str) -> tuple[str, ...]:
        targets = self._list_targets()
        names = {path[1]: path for path in targets if path[1:] and len(self._types) == 1}
        names |= {".".join(path): path for path in targets}
        if parameter not in names:
            hint = suggest_name(parameter, names) or f"it has {', '.join(map('.'.join, targets)) or 'none'}"
            raise WhipError(f"the workflow has no parameter `{parameter}`", hint)
        return names[parameter]

    def _find_message_target(self) -> tuple[str, ...] | None:
        """Return the path of the parameter or field that receives the trace's user message by default, or None.

        It must be the only required one that is not mapped, and must accept a string.
        """
        unmapped = {
            path: type
            for path, type in self._list_targets().items()
            if not (path in self._paths or path[:1] in self._paths or isinstance(strip_optional(type), ClassType))
            and not (path[1:] and isinstance(self._types[path[0]], OptionalType))
        }
        required = {path: type for path, type in unmapped.items() if not isinstance(type, OptionalType)} or unmapped
        is_text = len(required) == 1 and all(strip_optional(type) in (STRING, ANY) for type in required.values())
        return next(iter(required)) if is_text else None

    def build_input(self, trace: Trace, content: TraceContent) -> dict[str, Json]:
        """Return the validated input. Parameters that are not mapped take the traced function's arguments."""
        attributes = {
            key: value for level in reversed(trace.list_levels()) for s in level for key, value in s.attributes.items()
        }
        sources = {
            "message": content.message,
            "history": content.history,
            "input": content.entry.input,
            "attributes": attributes | content.entry.attributes,
            "session_id": get_first(attributes, "gen_ai.conversation.id", "session.id", "langfuse.session.id"),
            "trace_id": trace.id,
        }
        inputs, types = self._bind_arguments(content), self._list_targets()
        paths = self._paths | ({self._message_target: "message"} if self._message_target and content.message else {})
        for target, path in paths.items():
            value = _find_value(sources, path.split("."))
            if (value is _MISSING or value is None) and not isinstance(types[target], OptionalType):
                raise UnusableTraceError(f"it has no `{path}` for the parameter `{'.'.join(target)}`")
            target_type = STRING if path == "message" and types[target] == ANY else types[target]
            value = None if value is _MISSING else convert_value(value, target_type)
            fields = inputs.get(target[0])
            inputs[target[0]] = (
                (fields if isinstance(fields, dict) else {}) | {target[1]: value} if target[1:] else value
            )
        try:
            validated: dict[str, Json] = self._validate(inputs)
        except InvalidValueError as error:
            raise UnusableTraceError(f"its input is invalid: {error.message}; pass --input PARAMETER=PATH") from None
        return validated

    def _bind_arguments(self, content: TraceContent) -> dict[str, Json]:
        if content.entry.kind != "other":
            return {}
        positional, named = split_arguments(content.entry.input)
        inputs = dict(zip(self._types, positional, strict=False))
        if self._message_target and content.message:  # Positions need not agree if the signatures differ.
            inputs = {}
        inputs |= {name: named[name] for name in self._types if name in named}
        for name, type in self._types.items() if len(self._types) == 1 and not inputs else ():
            if isinstance(record := strip_optional(type), ClassType):
                inputs[name] = {field: named[field] for field in record.fields if field in named}
        return inputs


def _find_value(value: Json, steps: list[str]) -> Json:
    """Return the value at the path `steps` in `value`, or `_MISSING`. Keys may have dots; JSON text is decoded."""
    if not steps:
        return value
    value = decode_embedded_json(value)
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    for length in range(len(steps), 0, -1) if isinstance(value, dict) else ():
        if (key := ".".join(steps[:length])) in value:
            return _find_value(value[key], steps[length:])
    return _MISSING


def convert_value(value: Json, type: Type) -> Json:
    """Return `value`, which a trace may have encoded as JSON text, in the form that is valid for `type`, if any is."""
    decoded = decode_embedded_json(value)
    candidates = [decoded, value]
    if isinstance(value, str) and type != ANY:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            candidates.append(msgspec.json.decode(value))  # A number, a Boolean or null.
    if isinstance(record := strip_optional(type), ClassType) and len(record.fields) == 1:
        candidates += [dict.fromkeys(record.fields, candidate) for candidate in candidates]
    if strip_optional(type) == STRING and value is not None:
        candidates.append(render_value(value))
    for candidate in candidates:
        with suppress(InvalidValueError):
            return get_validator(type)(candidate)
    return decoded
