"""Assignability, comparability and common supertypes of value types."""

from whip.schema import types as t


def is_assignable(actual: t.Type, expected: t.Type, by_shape: bool = False) -> bool:
    """Return whether `actual` is assignable to `expected`. Two named classes are compared by field if `by_shape`."""
    pending, seen = [(actual, expected)], set()
    while pending:
        actual, expected = pair = pending.pop()
        if actual == expected or t.ANY in pair:
            continue
        if isinstance(actual, t.ClassType):  # The class may be recursive.
            if pair in seen:
                continue
            seen.add(pair)
        component_pairs = _get_component_pairs(actual, expected, by_shape)
        if component_pairs is None:
            return False
        pending += component_pairs
    return True


def _get_component_pairs(actual: t.Type, expected: t.Type, by_shape: bool) -> list[tuple[t.Type, t.Type]] | None:
    """Return the type pairs that must be assignable for `actual` to be assignable to `expected`; None if it is not."""
    match actual, expected:
        case _, t.OptionalType(inner):
            return [] if actual == t.NULL else [(t.strip_optional(actual), inner)]
        case (t.ListType(item), t.ListType(other_item)) | (t.MapType(item), t.MapType(other_item)):
            return [(item, other_item)]
        case t.Choice(), t.Choice():
            same_kind = by_shape or (actual.kind, actual.name) == (expected.kind, expected.name)
            return [] if same_kind and actual.members <= expected.members else None
        case t.Choice(), t.Scalar():
            return [(widen_type(actual), expected)] if widen_type(actual) != actual else None
        case t.Scalar("int"), t.Scalar("float"):
            return []
        case t.ClassType(), t.ClassType() if by_shape or not actual.name or not expected.name:
            absent = (field for name, field in expected.fields.items() if name not in actual.fields)
            if actual.fields.keys() <= expected.fields.keys() and not any(map(is_required, absent)):
                return [(field.type, expected.fields[name].type) for name, field in actual.fields.items()]
        case t.SumType(), t.SumType() if by_shape and actual.variants.keys() <= expected.variants.keys():
            return [(payload, expected.variants[name]) for name, payload in actual.variants.items()]
    return None


def is_required(field: t.FieldType) -> bool:
    return field.when is None and not isinstance(field.type, t.OptionalType)


def widen_type(actual: t.Type) -> t.Type:
    """Return the scalar type of a union of literals or agents whose values share one, else `actual`."""
    if isinstance(actual, t.Choice) and actual.kind != "enum":
        first = type(actual.values[0])
        if all(type(value) is first for value in actual.values):
            return t.STRING if first is str else t.BOOL if first is bool else t.INT
    return actual


def needs_conversion(actual: t.Type, expected: t.Type) -> bool:
    """Return whether assigning `actual` to `expected` may change the value's representation, as from 1 to 1.0."""
    actual, expected = _get_innermost_type(actual), _get_innermost_type(expected)
    if actual in (expected, t.NULL) or expected == t.ANY:
        return False
    return expected == t.FLOAT or isinstance(expected, t.ClassType | t.SumType)


def _get_innermost_type(type: t.Type) -> t.Type:
    while isinstance(type, t.ListType | t.MapType | t.OptionalType):
        type = type.inner if isinstance(type, t.OptionalType) else type.item
    return type


def can_be_equal(left: t.Type, right: t.Type, by_shape: bool) -> bool:
    left, right = t.strip_optional(left), t.strip_optional(right)
    if t.NULL in (left, right):
        return True
    if isinstance(left, t.Choice) and isinstance(right, t.Choice):
        return not left.members.isdisjoint(right.members)
    if t.STRING in (left, right) and any(isinstance(type, t.Choice) and type.kind == "enum" for type in (left, right)):
        return True
    return is_assignable(left, right, by_shape) or is_assignable(right, left, by_shape)


def find_common_type(left: t.Type, right: t.Type) -> t.Type | None:
    """Return the narrowest type to which `left` and `right` are both assignable, or None."""
    if isinstance(left, t.ListType) and left.item == t.ANY and isinstance(right, t.ListType):
        return right
    if is_assignable(right, left):
        return left
    if is_assignable(left, right):
        return right
    if t.NULL in (left, right):
        return t.make_optional(right if left == t.NULL else left)
    if isinstance(left, t.Choice) and isinstance(right, t.Choice) and left.kind == right.kind != "enum":
        return t.Choice(tuple(dict.fromkeys((*left.values, *right.values))), left.kind)
    return None


def merge_types(types: list[t.Type]) -> t.Type:
    """Return the type of a value that has any one of `types`. For classes, it is a record with all their fields."""
    if all(type == types[0] for type in types):
        return types[0] if types else t.NULL
    fields: dict[str, t.Type] = {}
    for type in types:
        if not isinstance(type, t.ClassType):
            return t.ANY
        for name, field in type.fields.items():
            fields[name] = find_common_type(fields.get(name, field.type), field.type) or t.ANY
    return t.make_record_type(fields)
