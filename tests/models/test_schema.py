"""Every declared type as structured output."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.model_client import URGENT, VERDICT, ModelClient, build_class_type
from tests.support.model_server import build_minimal_value
from whip.effects.model.fixture import build_fixture_value
from whip.effects.model.json_schema import build_answer_schema, parse_answer
from whip.schema.types import (
    BOOL,
    FLOAT,
    INT,
    STRING,
    Choice,
    ClassType,
    FieldType,
    ListType,
    MapType,
    OptionalType,
    SumType,
)
from whip.schema.validation import InvalidValueError, get_validator

TREE = build_class_type("Tree", name=STRING)
TREE.fields["children"] = FieldType(ListType(TREE))
REVIEW = SumType("Review", {"Approved": build_class_type(score=FLOAT), "Blocked": build_class_type()})
CHANGE = build_class_type("Change", kind=Choice(("deploy", "undo")))
CHANGE.fields["region"] = FieldType(STRING, ("kind", "deploy"))

types = st.recursive(
    st.sampled_from([STRING, INT, FLOAT, BOOL, Choice(("a", "A", 1, True)), REVIEW]),
    lambda inner: (
        inner.map(ListType)
        | inner.map(MapType)
        | inner.filter(lambda type: not isinstance(type, OptionalType)).map(OptionalType)
        | st.dictionaries(st.sampled_from(["key", "value", "a"]), inner).map(lambda fields: build_class_type(**fields))
    ),
    max_leaves=5,
)


def draw_value(draw, type):
    """Draw a value of `type`, and return its plain form and its wire form."""
    match type:
        case OptionalType(inner):
            return draw_value(draw, inner) if draw(st.booleans()) else (None, None)
        case ListType(item):
            pairs = [draw_value(draw, item) for _ in range(draw(st.integers(0, 2)))]
            return [plain for plain, _ in pairs], [wire for _, wire in pairs]
        case MapType(item):
            pairs = {key: draw_value(draw, item) for key in draw(st.lists(st.sampled_from(["key", "value"])))}
            return {k: p[0] for k, p in pairs.items()}, [{"key": k, "value": p[1]} for k, p in pairs.items()]
        case ClassType():
            pairs = {name: draw_value(draw, field.type) for name, field in type.fields.items()}
            return {k: p[0] for k, p in pairs.items()}, {k: p[1] for k, p in pairs.items()}
        case SumType():
            variant = draw(st.sampled_from(list(type.variants)))
            return tuple({"variant": variant, **form} for form in draw_value(draw, type.variants[variant]))
    choices = type.values if isinstance(type, Choice) else {STRING: ["é"], INT: [3], FLOAT: [0.5], BOOL: [False]}[type]
    return (draw(st.sampled_from(choices)),) * 2


def find_object_schemas(schema):
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            yield schema
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from find_object_schemas(part)


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(types, st.data())
def test_every_type_has_strict_schema_and_round_trips(type, data):
    schema = build_answer_schema(type).schema
    assert schema["type"] == "object"
    for object_schema in find_object_schemas(schema):
        assert (object_schema["additionalProperties"], object_schema["required"]) == (
            False,
            list(object_schema["properties"]),
        )
    parse_answer(json.dumps(build_minimal_value(schema)), type)
    assert get_validator(type)(build_fixture_value(type)) == build_fixture_value(type)

    plain, wire = draw_value(data.draw, type)
    assert parse_answer(json.dumps(wire if isinstance(type, ClassType) else {"value": wire}), type) == plain


@pytest.mark.parametrize(
    ("text", "type", "value"),
    [
        (f"```json\n{json.dumps(URGENT)}\n```", VERDICT, URGENT),
        ('{"priority": "Urgent", "reason": "the site is down"}', VERDICT, URGENT),
        ("urgent", Choice(("urgent", "routine")), "urgent"),
        ("[1, 2]", ListType(INT), [1, 2]),
        ('{"value": 1}', MapType(INT), {"value": 1}),
        ('{"variant": "approved", "score": 1}', REVIEW, {"variant": "Approved", "score": 1.0}),
        ('{"kind": "undo", "region": null}', CHANGE, {"kind": "undo", "region": None}),
    ],
)
def test_unambiguous_unconstrained_answer_is_parsed(text, type, value):
    assert parse_answer(text, type) == value


@pytest.mark.parametrize(
    ("text", "type"),
    [
        (f"Not {json.dumps(URGENT)}", VERDICT),
        (json.dumps({**URGENT, "extra": 1}), VERDICT),
        ('{"kind": "deploy", "region": null}', CHANGE),
        ('{"value": "3"}', INT),
        ('{"value": 1e999}', FLOAT),
        ('{"value": [{"key": "a", "value": 1}, {"key": "a", "value": 2}]}', MapType(INT)),
        ("AB", Choice(("ab", "Ab"))),
        pytest.param('{"name": "a", "children": [' * 5000, TREE, id="deep"),
    ],
)
def test_ambiguous_or_mistyped_answer_is_rejected(text, type):
    with pytest.raises(InvalidValueError):
        parse_answer(text, type)


def test_recursive_type_is_enforced_only_by_supporting_api(server, api):
    tree = {"name": "a", "children": [{"name": "b", "children": [{"name": "c", "children": []}]}]}
    server.queue_replies(tree)
    assert ModelClient(server, api).call_model(TREE).value == tree
    assert 'where Tree1 is {"name": string, "children": [Tree1, ...]}' in server.requests[0].prompt
    assert (server.requests[0].schema is None) == (api == "anthropic")


def test_schema_exceeding_api_limits_is_not_strict(server):
    ModelClient(server).call_model(Choice(tuple(f"label{number}" for number in range(1001))))
    ModelClient(server, "anthropic").call_model(
        build_class_type(**{f"f{number}": OptionalType(INT) for number in range(17)})
    )
    assert server.requests[0].body["response_format"]["json_schema"]["strict"] is False
    assert server.requests[1].schema is None


def test_exponentially_nested_classes_give_bounded_schema():
    type = INT
    for level in range(40):
        type = build_class_type(f"Level{level}", left=type, right=type)
    assert build_answer_schema(type).field_count < 6000


def test_fixture_uses_first_finite_variant():
    expression = SumType("Expr")
    expression.variants.update(Not=build_class_type(inner=expression), Flag=build_class_type(on=BOOL))
    assert build_fixture_value(build_class_type(a=expression, b=CHANGE, c=INT, d=TREE)) == {
        "a": {"variant": "Flag", "on": True},
        "b": {"kind": "deploy", "region": "fixture"},
        "c": 0,
        "d": {"name": "fixture", "children": []},
    }
