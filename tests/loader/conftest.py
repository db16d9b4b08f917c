import asyncio
from textwrap import dedent

import pytest

from whip.config.settings import read_settings
from whip.effects.call import Call
from whip.effects.tool import call_tool
from whip.history.effects import EffectRequest
from whip.loader.program_loader import ProgramLoader


class ProjectFiles:
    """Writes, loads and calls a project in the directory `root`."""

    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def write_files(self, contents):
        for name, text in contents.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(dedent(text))
        return self

    def edit_file(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def write_program(self, *declarations, body="complete result 1"):
        lines = ["workflow Main", "output result int", *declarations, f"rule go when started => {{ {body} }}"]
        return self.write_files({"main.whip": "\n".join(lines)})

    def write_tools(self, code, *signatures):
        """Write `code` to `tools.py` and declare a tool for signature of `signatures`, such as `f(x int) -> int`."""
        self.write_files({"tools.py": "import whip\n" + dedent(code)})
        return self.write_program(
            *(f'tool {signature} via python "tools:{signature.partition("(")[0]}"' for signature in signatures)
        )

    def load_program(self, path="main.whip", **options):
        settings = read_settings(self.root)
        if getattr(self, "loader", None) is None or self.loader.settings != settings:
            self.loader = ProgramLoader(settings)
        return self.loader.load_program(path, **options)

    def get_tool_fingerprint(self, tool):
        return self.load_program().get_fingerprint("Main", "tool.call", tool, "")

    async def acall_tool(self, tool, args=None, *, loaded=None, **options):
        loaded = loaded or self.load_program()
        call = Call("run-1", "key-1", EffectRequest("tool.call", tool, args or {}), loaded.workflow.tools[tool].returns)
        return await call_tool(loaded.tools["Main", tool], call, **options)

    def call_tool(self, *args, **options):
        return asyncio.run(self.acall_tool(*args, **options))


@pytest.fixture
def files(tmp_path):
    return ProjectFiles(tmp_path / "project")


@pytest.fixture
def other_files(tmp_path):
    return ProjectFiles(tmp_path / "other")
