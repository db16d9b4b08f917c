import os
import random
import subprocess
import sys
import time
from textwrap import dedent

import pytest

from whip.errors import WhipError

LAZY_IMPORT_TOOL = """
    @whip.tool
    def f():
        import helper
        return helper.WORD
"""


def test_projects_with_same_module_names_are_isolated(files, other_files):
    first = (
        files.write_tools(LAZY_IMPORT_TOOL, "f() -> string").write_files({"helper.py": "WORD = 'first'"}).load_program()
    )
    second = (
        other_files.write_tools(LAZY_IMPORT_TOOL, "f() -> string")
        .write_files({"helper.py": "WORD = 'second'"})
        .load_program()
    )

    assert first.tools["Main", "f"].function() == "first"
    assert second.tools["Main", "f"].function() == "second"
    assert first.tools["Main", "f"].function() == "first"


def test_module_of_another_project_is_not_importable(files, other_files):
    program = 'tool f() -> string via python "first_tools:f"'
    files.write_files({"first_tools.py": "import whip\n" + dedent(LAZY_IMPORT_TOOL)})
    files.write_program(program).load_program()

    with pytest.raises(WhipError, match="there is no Python module `first_tools`"):
        other_files.write_program(program).load_program()


def test_edit_with_same_size_and_mtime_is_detected(files):
    files.write_tools(LAZY_IMPORT_TOOL, "f() -> string")
    versions, rng = {}, random.Random(1)
    for _ in range(40):
        word = str(rng.randrange(10))
        files.write_files({"helper.py": f"WORD = '{word}'"})
        os.utime(files.root / "helper.py", (1e9, 1e9))
        time.sleep(rng.choice([0] * 9 + [0.06]))
        loaded = files.load_program()

        assert loaded.tools["Main", "f"].function() == word
        assert versions.setdefault(word, loaded.version) == loaded.version
    assert len(set(versions.values())) == len(versions)


def test_lazy_import_executes_hashed_source(files):
    before = (
        files.write_tools(LAZY_IMPORT_TOOL, "f() -> string").write_files({"helper.py": "WORD = 'old'"}).load_program()
    )
    files.write_files({"helper.py": "WORD = 'new'"})
    after = files.load_program()

    assert [files.call_tool("f", loaded=program).value for program in (before, after)] == ["old", "new"]
    assert before.version != after.version


def test_unchanged_modules_are_not_reimported(files):
    loaded = files.write_tools(LAZY_IMPORT_TOOL, "f() -> string").write_files({"helper.py": "WORD = ''"}).load_program()
    files.write_files({"notes.txt": "unrelated"})
    assert files.load_program() is loaded

    files.edit_file("main.whip", "result 1", "result 2")
    assert files.load_program() is not loaded
    assert files.load_program().tools["Main", "f"].function is loaded.tools["Main", "f"].function


def test_new_module_invalidates_failed_import(files):
    code = "try:\n    from extra import WORD\nexcept ImportError:\n    WORD = 'none'\nf = whip.tool(lambda: WORD)"
    assert files.write_tools(code, "f() -> string").call_tool("f").value == "none"
    assert files.write_files({"extra.py": "WORD = 'some'"}).call_tool("f").value == "some"


def test_packages_pickle_and_importlib_behave_as_in_python(files):
    files.write_files(
        {
            "app/__init__.py": "from .shapes import *",
            "app/shapes.py": """
                from __future__ import annotations
                from dataclasses import dataclass
                from . import cycle
                @dataclass
                class Point:
                    x: int
            """,
            "app/cycle.py": "from . import shapes",
            "plugins/first.py": "WORD = 'plugin'",
        }
    )
    code = """
        import importlib, pickle
        import app.shapes as shapes
        from app import Point

        @whip.tool
        def f(name):
            assert pickle.loads(pickle.dumps(Point(1))) == shapes.Point(1)
            return importlib.import_module(f"plugins.{name}").WORD
    """
    files.write_tools(code, "f(name string) -> string")

    assert files.call_tool("f", {"name": "first"}).value == "plugin"
    files.edit_file("plugins/first.py", "plugin", "edited")
    assert files.call_tool("f", {"name": "first"}).value == "edited"


@pytest.mark.parametrize("importer", ["importlib.import_module", "__import__"])
def test_dynamically_imported_module_is_tracked_as_file_read(files, importer):
    code = f"import importlib\n@whip.tool\ndef f(name):\n    import plain\n    return {importer}(name).WORD"
    files.write_files({"chosen.py": "from words import WORD", "words.py": "WORD = 'a'", "plain.py": ""})
    files.write_tools(code, "f(name string) -> string")

    first, second = (files.call_tool("f", {"name": "chosen"}).reads for _ in range(2))
    files.edit_file("words.py", "'a'", "'b'")

    assert first == second and set(first) == {"chosen.py", "words.py"}
    assert files.load_program().files.find_changed_paths(first) == ["words.py"]


def test_project_module_does_not_shadow_stdlib_in_sys_modules(files):
    import email

    files.write_files({"email.py": "import whip\n@whip.tool\ndef send(): return 'sent'"})

    assert files.write_program('tool send() -> string via python "email:send"').call_tool("send").value == "sent"
    assert sys.modules["email"] is email


def test_project_root_takes_precedence_over_program_directory(files):
    files.write_tools(LAZY_IMPORT_TOOL, "f() -> string").write_files({"flows/helper.py": "WORD = 'beside'"})
    (files.root / "main.whip").rename(files.root / "flows/main.whip")
    assert files.call_tool("f", loaded=files.load_program("flows/main.whip")).value == "beside"

    files.write_files({"helper.py": "WORD = 'root'"})
    assert files.call_tool("f", loaded=files.load_program("flows/main.whip")).value == "root"


def test_version_includes_project_code_on_sys_path(files, monkeypatch):
    files.write_tools(LAZY_IMPORT_TOOL.replace("helper", "in_src"), "f() -> string").write_files(
        {"src/in_src.py": "WORD = 'a'"}
    )
    monkeypatch.syspath_prepend(files.root / "src")
    before = files.load_program().version
    files.edit_file("src/in_src.py", "a", "b")

    assert files.call_tool("f").value == "b"
    assert files.load_program().version != before


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("def f(:", "tools.py:2: SyntaxError"),
        (
            "\nimport not_installed_anywhere",
            "tools.py:3: ModuleNotFoundError: No module named 'not_installed_anywhere'",
        ),
        ("raise SystemExit(3)", "tools.py:2: SystemExit: 3"),
        ("def f(text): pass", "not decorated with @whip.tool"),
        ("@whip.tool\ndef ff(text): pass", "did you mean `ff`?"),
        ("@whip.tool\ndef f(txt): pass", "has no parameter `text`\nhint: did you mean `txt`?"),
        ("@whip.tool\ndef f(text, more): pass", "needs `more`"),
        ("@whip.tool(same_if=['txt'])\ndef f(text): pass", "`same_if` names `txt`"),
        ("@whip.tool(stand_in=lambda: 1)\ndef f(text): pass", "its `stand_in` has no parameter `text`"),
        ("@whip.tool(repeatable='no')\ndef f(text): pass", "take True or False"),
    ],
)
def test_binding_error_names_location_and_cause(files, code, expected_message):
    with pytest.raises(WhipError) as raised:
        files.write_tools(code, "f(text string)").load_program()

    assert str(raised.value).startswith("main.whip:3: tool `f`: ")
    assert expected_message in str(raised.value)


def test_second_declaration_does_not_change_first(files):
    loaded = files.write_tools(
        "@whip.tool\ndef f(): pass\ng = whip.tool(repeatable=True)(f)", "f()", "g()"
    ).load_program()

    assert [loaded.is_outward("Main", "tool.call", name) for name in "fg"] == [True, False]


def test_host_modules_are_reused_until_edited(files):
    code = """
        from pathlib import Path
        import helper
        PROMPT = (Path(__file__).parent / "prompts" / "a.txt").read_text()

        @whip.tool
        def f():
            return helper.WORD + PROMPT
    """
    files.write_tools(code, "f() -> string").write_files({"helper.py": "WORD = 'disk'", "prompts/a.txt": "!"})
    application = """
        import helper, tools
        from pathlib import Path
        from whip.config.settings import find_settings
        from whip.loader.program_loader import ProgramLoader

        helper.WORD = "set by the application"
        loader = ProgramLoader(find_settings(Path()))
        tool = loader.load_program("main.whip").tools["Main", "f"]
        print(tool.function(), *tool.importer.read_tracker.collect_hashes(tool.reference, {}))
        Path("helper.py").write_text("WORD = 'edit'")
        print(loader.load_program("main.whip").tools["Main", "f"].function(), tools.f())
    """
    time.sleep(0.05)
    process = subprocess.run(
        [sys.executable, "-c", dedent(application)], cwd=files.root, capture_output=True, text=True
    )

    assert process.stdout.splitlines() == ["set by the application! prompts/a.txt", "edit! set by the application!"], (
        process
    )
