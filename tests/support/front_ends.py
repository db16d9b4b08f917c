"""Runs a test that is written for a `.whip` program on the program's Python twin too.

A test with the marker `both_front_ends` gets each kind of `workspace`. In a `PythonWorkspace`, `main.whip` stands for
`main.py`, and writing or editing a `TwinProgram` writes its Python text. Edits without a counterpart fail the test.
"""

import re
from textwrap import dedent

from tests.support.cli import Cli
from tests.support.project_fixture import TempWorkspace

_IMPORTS = "import asyncio\nfrom dataclasses import dataclass\n\nimport whip\n"
_GAUGE = re.compile(r"gauge (\w+) \{([^{}]*)\}")
_GAUGE_BODY = re.compile(
    r'judge via (?:expr (?P<expression>.+?)|python "(?P<module>\w+):(?P<function>\w+)")'
    r"(?: range (?P<low>\S+) to (?P<high>\S+))?"
    r"(?: expect (?:P\(ok\)|(?P<statistic>mean|p\d+)) at (?P<direction>least|most) (?P<threshold>\S+))?"
)


class TwinProgram(str):
    """The text of a `.whip` program, with an equivalent module in `python`. Its gauges are translated when written."""

    def __new__(cls, text, python):
        program = super().__new__(cls, text)
        program.python = python and dedent(python)
        return program

    def __add__(self, text):
        return self._derive(str(self) + text, None)

    def replace(self, old, new):
        """Replace `old` in both texts. Each of `old` and `new` is a `TwinProgram` or is valid in both languages."""
        python, prefix = self.python or "", "await " * ("async def" in (self.python or ""))
        old_code, new_code = (getattr(text, "python", text.replace("call ", prefix)) or "" for text in (old, new))
        return self._derive(str(self).replace(old, new), python.replace(old_code, new_code) * (old_code in python))

    def replace_each(self, old, new, old_code, new_code):
        return self.replace(TwinProgram(old, old_code), TwinProgram(new, new_code))

    def _derive(self, text, edited_python):
        has_same_rules = _GAUGE.sub("", text).split() == _GAUGE.sub("", self).split()
        return TwinProgram(text, self.python if has_same_rules else edited_python)

    def format_module(self):
        assert self.python, f"this program has no Python twin:\n{self}"
        workflow = re.search(r"@whip\.workflow\n(?:async )?def (\w+)", self.python)[1]
        return _IMPORTS + self.python + "".join(_format_gauge(workflow, *match) for match in _GAUGE.findall(self))


def _format_gauge(workflow, name, body):
    gauge = _GAUGE_BODY.fullmatch(" ".join(body.split()))
    assert gauge, f"this gauge has no Python twin: {body}"
    options = [workflow]
    options += [f"at_{gauge['direction']}={gauge['threshold']}"] if gauge["threshold"] else []
    options += [f"statistic={gauge['statistic']!r}"] if gauge["statistic"] else []
    options += [f"range=({gauge['low']}, {gauge['high']})"] if gauge["low"] else []
    if gauge["module"]:
        statement = f"import {gauge['module']}\n    return {gauge['module']}.{gauge['function']}(record)"
    else:
        expression = re.sub(r"\b(?:result|expected|scenario)\b(?:\.\w+)*", _format_lookup, gauge["expression"])
        statement = f"return {expression.replace('true', 'True')}"
    return f"\n@whip.gauge({', '.join(options)})\ndef {name}(record):\n    {statement}\n"


def _format_lookup(path):
    return "record" + "".join(f"[{name!r}]" for name in path[0].split("."))


def _rename_program(value):
    return re.sub(r"(?<=\w)\.whip\b", ".py", value) if isinstance(value, str) else value


class _RenamingProject:
    def __init__(self, project):
        self._project = project

    def __getattr__(self, name):
        member = getattr(self._project, name)

        def call_renamed(*args, **kwargs):
            return member(*map(_rename_program, args), **{key: _rename_program(item) for key, item in kwargs.items()})

        return call_renamed if callable(member) else member


class _RenamingCli(Cli):
    def __call__(self, *args, **options):
        return super().__call__(*map(_rename_program, args), **options)

    def start(self, *args, **options):
        return super().start(*map(_rename_program, args), **options)


class PythonWorkspace(TempWorkspace):
    is_python = True

    def __init__(self, root):
        self._programs = {}
        super().__init__(root)

    def __exit__(self, *error):
        super().__exit__(*error)
        assert self._programs, "the test has the marker `both_front_ends`, but wrote no program"

    @property
    def project(self):
        return _RenamingProject(super().project)

    @property
    def cli(self):
        return _RenamingCli(self.root)

    def write(self, name, text):
        if not name.endswith(".whip"):
            return super().write(name, _rename_program(text) if name == "whip.toml" else text)
        self._programs[name] = text
        return super().write(_rename_program(name), text.format_module())

    def write_variant(self, old, new, *, of="main.whip", name="new.whip"):
        if not of.endswith(".whip"):
            return super().write_variant(old, new, of=of, name=name)
        assert old in self._programs[of]
        return self.write(name, self._programs[of].replace(old, new))
