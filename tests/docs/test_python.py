"""Checks python.md against `whip.Project`."""

import inspect
import re

import pytest

import whip
from tests.support.docs_runner import Page
from whip import results

PAGE = Page("python.md")
ROWS = {row[0].strip("`").partition("(")[0]: row for row in PAGE.get_table_rows("Call")}
METHODS = {name: method for name, method in inspect.getmembers(whip.Project, callable) if not name.startswith("_")}
CALLS = sorted(name for name, method in METHODS.items() if not inspect.iscoroutinefunction(method))


def format_row(name):
    """Return the expected signature and return type cells for the method `name`."""
    signature, parameter_names = inspect.signature(METHODS[name]), []
    for parameter in list(signature.parameters.values())[1:]:
        parameter_names += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameter_names) + [
            parameter.name
        ]
    returned = inspect.formatannotation(signature.return_annotation).strip("'")
    return [f"`{name}({', '.join(parameter_names)})`", "`{}`".format(re.sub(r"\w+\.", "", returned))]


def test_each_call_is_documented_with_parameters_and_result_type():
    assert {name: row[:2] for name, row in ROWS.items()} == {name: format_row(name) for name in CALLS}


def test_each_call_has_async_variant_with_same_signature():
    async_signatures = {name[1:]: inspect.signature(method) for name, method in METHODS.items() if name not in CALLS}

    assert async_signatures == {name: inspect.signature(METHODS[name]) for name in CALLS if name != "worker"}


def test_each_result_type_is_exported_and_documented():
    returned = {name for call in CALLS for name in re.findall(r"\b[A-Z]\w+", format_row(call)[1])}

    assert returned - {"AsyncIterator", "None", "Path"} <= set(results.__all__)
    assert sorted(row[0].strip("`") for row in PAGE.get_table_rows("Type")) == results.__all__


@pytest.mark.parametrize("row", PAGE.get_table_rows("Type"), ids=lambda row: row[0].strip("`"))
def test_result_type_has_documented_fields(row):
    name, *fields = re.findall(r"`(\w+)`", " ".join(row))

    assert set(fields) <= set(dir(getattr(results, name)))


def test_errors_have_documented_exit_codes():
    errors = {name: getattr(whip, name) for name in whip.__all__ if hasattr(getattr(whip, name), "exit_code")}

    assert {row[0].strip("`"): int(row[1]) for row in PAGE.get_table_rows("Error")} == {
        name: error.exit_code for name, error in errors.items()
    }
