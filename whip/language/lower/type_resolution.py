"""Resolves type syntax to value types, and names to fact types."""

from collections.abc import Iterable
from itertools import chain

from msgspec import Struct

from whip.language import syntax as s
from whip.language.ir import AGENT_TURN_FACT
from whip.language.limits import MAX_NESTING
from whip.language.lower.symbols import Namespace, SymbolEntry
from whip.schema import types as t
from whip.schema.validation import format_type

_TURN_FIELDS = {"agent": t.FieldType(t.STRING), "summary": t.FieldType(t.STRING)}
AGENT_TURN = t.ClassType("AgentTurn", _TURN_FIELDS)
TURN_FACT = t.ClassType(AGENT_TURN_FACT, _TURN_FIELDS)
BUILT_IN: dict[str, t.Type] = {scalar.name: scalar for scalar in (t.STRING, t.INT, t.FLOAT, t.BOOL, t.TIME, t.DURATION)}
_OTHER_SPELLINGS = {
    "str": "string", "text": "string", "integer": "int", "number": "float", "double": "float", "boolean": "bool",
    "datetime": "time", "date": "time", "timestamp": "time", "list": "T[]", "dict": "map<T>",
}  # fmt: skip


class FactKind(Struct, frozen=True):
    name: str
    type: t.ClassType
    is_boxed: bool = False  # True for a non-record input, whose fact is `{ value }`.


def resolve_type(node: s.Type, names: Namespace, depth: int = 0) -> t.Type:
    """Resolve the type syntax `node` in `names`. An invalid type is reported and resolves to `ANY`."""
    if depth > 2 * MAX_NESTING:
        names.report.abort_check("too-deep", "this type nests too deeply once its patterns are expanded", node)
    match node:
        case s.Word():
            return _resolve_named_type(node, names, depth)
        case s.LiteralUnion(values=values):
            return t.Choice(values)
        case s.AgentRef(agents=agents):
            return t.Choice(tuple(dict.fromkeys(_resolve_agent_name(agent, names) for agent in agents)), "agent")
        case s.Inline(fields=fields):
            return t.ClassType("", resolve_fields(fields, names, depth + 1))
    inner = resolve_type(node.inner, names, depth + 1)
    if node.kind == "optional":
        return t.make_optional(inner)
    return t.ListType(inner) if node.kind == "list" else t.MapType(inner)


def _resolve_named_type(word: s.Word, names: Namespace, depth: int) -> t.Type:
    if word.text in BUILT_IN:
        return BUILT_IN[word.text]
    if entry := names.find_entry("type", word.text):
        type: t.Type = entry.definition
        return type
    inner = names
    while inner.is_pattern and inner.outer:
        if argument := inner.arguments.get(word.text):
            names.report.count_use(argument, word)
            return resolve_type(argument, inner.outer, depth + 1)
        inner = inner.outer
    if word.text == AGENT_TURN.name:
        return AGENT_TURN
    if entry := names.find_entry("signal", word.text):
        signal: t.Type = entry.definition
        return signal
    if spelling := _OTHER_SPELLINGS.get(word.text.lower()):
        names.report_missing("type", word, iter(()), f"did you mean `{spelling}`?")
    else:
        names.report_missing("type", word, chain(names.iter_names("type"), BUILT_IN, [AGENT_TURN.name]))
    return t.ANY


def _resolve_agent_name(word: s.Word, names: Namespace) -> str:
    if ("agent", word.text) in names.top.private and names is names.top:
        return word.text
    entry = names.require_entry("agent", word)
    return entry.name if entry else word.text


def resolve_fields(fields: Iterable[s.FieldNode], names: Namespace, depth: int = 0) -> dict[str, t.FieldType]:
    resolved: dict[str, t.FieldType] = {}
    for field in fields:
        if field.name.text in resolved:
            names.report.add_error("duplicate", f"`{field.name.text}` is declared twice", field.name)
        when = field.when and (field.when[0].text, field.when[1].text)
        resolved[field.name.text] = t.FieldType(resolve_type(field.type, names, depth), when)
    for field in fields:
        if field.when:
            _check_condition(*field.when, resolved, names)
    return resolved


def _check_condition(name: s.Word, value: s.Word, fields: dict[str, t.FieldType], names: Namespace) -> None:
    if name.text not in fields:
        message = f"there is no field `{name.text}` in this record"
        names.report.add_unknown("unknown-field", message, name, name.text, fields)
        return
    type = t.strip_optional(fields[name.text].type)
    if isinstance(type, t.Choice) and not type.has_value(value.text):
        message = f"`{name.text}` is {format_type(type)}, and never `{value.text}`"
        names.report.add_unknown("unknown-value", message, value, value.text, map(str, type.values))
    elif not isinstance(type, t.Choice) and type != t.ANY:
        message = f"a condition needs a union of literals or an enum, and `{name.text}` is {format_type(type)}"
        names.report.add_error("wrong-type", message, name)


def resolve_params(params: Iterable[s.FieldNode], names: Namespace) -> dict[str, t.Type]:
    return {name: field.type for name, field in resolve_fields(params, names).items()}


def declare_type(entry: SymbolEntry) -> None:
    """Create the type of the class, signal or enum `entry` without its fields, so that types can be recursive."""
    declaration, report = entry.declaration, entry.namespace.report
    if entry.name in BUILT_IN or entry.name == AGENT_TURN_FACT:
        report.add_error("duplicate", f"`{entry.name}` is built in", declaration.name)
    if entry.kind == "signal" and entry.namespace.find_entry("type", entry.name):
        report.add_error("duplicate", f"`{entry.name}` is both a signal and a type", declaration.name)
    if not isinstance(declaration, s.EnumDecl):
        entry.definition = t.ClassType(entry.name)
        return
    variants: dict[str, t.ClassType] = {}
    for variant, _ in declaration.variants:
        if variant.text in variants:
            report.add_error("duplicate", f"`{variant.text}` is declared twice", variant)
        variants[variant.text] = t.ClassType(f"{entry.name}.{variant.text}")
    if not variants:
        report.add_error("syntax", f"enum `{entry.name}` has no variants", declaration.name)
        entry.definition = t.ANY
    elif any(fields is not None for _, fields in declaration.variants):
        entry.definition = t.SumType(entry.name, variants)
    else:
        entry.definition = t.Choice(tuple(variants), "enum", entry.name)


def resolve_type_fields(entry: SymbolEntry) -> None:
    if isinstance(entry.definition, t.ClassType):
        entry.definition.fields = resolve_fields(entry.declaration.fields, entry.namespace)
    elif isinstance(entry.definition, t.SumType):
        for variant, fields in entry.declaration.variants:
            entry.definition.variants[variant.text].fields = resolve_fields(fields or (), entry.namespace)
            for field in fields or ():
                if field.name.text == "variant":
                    message = "`variant` is reserved for the variant's name"
                    entry.namespace.report.add_error("duplicate", message, field.name)


def get_input_fact(entry: SymbolEntry) -> FactKind:
    type = entry.definition
    if not isinstance(type, t.ClassType):
        return FactKind(entry.name, t.make_record_type({"value": type}), is_boxed=True)
    return FactKind(type.name or entry.name, type)


def find_fact(name: str, names: Namespace) -> FactKind | None:
    """Resolve `name` as a class, a signal, the agent turn fact, or an input (by its name or its type's name)."""
    entry = names.find_entry("type", name) or names.find_entry("signal", name)
    if entry and isinstance(entry.definition, t.ClassType):
        return FactKind(entry.name, entry.definition)
    if name in (AGENT_TURN_FACT, AGENT_TURN.name):
        return FactKind(AGENT_TURN_FACT, AGENT_TURN)
    entry = names.find_entry("input", name) or names.find_entry("input type", name)
    return get_input_fact(entry) if entry else None


def require_fact(word: s.Word, names: Namespace) -> FactKind | None:
    fact = find_fact(word.text, names)
    if fact is None and names.find_entry("type", word.text):
        names.report.add_error("wrong-type", f"`{word.text}` is an enum, but a fact's type must be a class", word)
    elif fact is None:
        hint = f"declare it: `signal {word.text} {{ … }}`" if "." in word.text else None
        candidates = chain(names.iter_names("type", "signal"), [AGENT_TURN_FACT, "started"])
        names.report_missing("fact", word, candidates, hint)
    return fact


def require_class(word: s.Word, names: Namespace) -> t.ClassType | None:
    """Resolve `word` to a class that a program can record, or report an error and return None."""
    entry = names.find_entry("type", word.text)
    if entry and isinstance(entry.definition, t.ClassType):
        return entry.definition
    if entry or find_fact(word.text, names):
        hint = "send it with `emit signal`" if names.find_entry("signal", word.text) else None
        names.report.add_error("wrong-type", f"`{word.text}` is not a declared class", word, hint)
    else:
        names.report_missing("class", word, names.iter_names("type"))
    return None
