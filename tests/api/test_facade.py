"""Checks that `Project` exposes its service methods faithfully."""

import inspect

import pytest

import whip

PUBLIC_METHODS = [name for name in vars(whip.Project) if not name.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC_METHODS)
def test_public_method_has_docstring_and_explicit_signature(name):
    method = getattr(whip.Project, name)

    assert inspect.getdoc(method)
    assert not {"args", "kwargs"} & inspect.signature(method).parameters.keys()


def test_opening_and_closing_project_creates_no_file(tmp_path):
    with whip.Project(tmp_path) as project:
        assert project.runs() == []

    assert list(tmp_path.iterdir()) == []
