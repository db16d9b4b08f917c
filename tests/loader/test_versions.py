import shutil

import msgspec
import pytest

from whip.errors import WhipError
from whip.loader.program_loader import ProgramSource

MODELS = """
    [models.default]
    api = "openai"
    model = "small"
    [models.big]
    api = "openai"
    model = "large"
    [version]
    files = ["prompts/**/*.txt"]
"""
TOOLS = """
    import random
    import helpers
    from helpers import shout, whisper

    LIMIT = 3
    OTHER = 4
    TABLE = {"a": 1}
    TABLE["b"] = 2
    SPARE = {}
    SPARE["c"] = 3
    HANDLERS = []
    random.seed(10)

    def register(function):
        HANDLERS.append(function)
        return function

    @register
    def handler():
        return "handled"

    @whip.tool(repeatable=True)
    def f(text):
        neighbour = shout(text)  # A local, not the tool below.
        from lazy import late
        return [neighbour, helpers.trim(text), LIMIT, TABLE, late(), [each() for each in HANDLERS]]

    @whip.tool
    def neighbour(text):
        return whisper(text) * OTHER

    if __name__ == "__main__":
        print(f("try"))
"""
HELPERS = """
    MARK = "!"
    def shout(text): return text.upper() + MARK
    def whisper(text): return text.lower()
    def trim(text): return text.strip()
"""


@pytest.fixture
def project(files):
    files.write_tools(TOOLS, "f(text string)")
    files.write_program(
        'include "lib.whip"',
        'tool f(text string) via python "tools:f"',
        'gauge g { judge via python "judges:good" }',
        body='then a <- prompt "Hello" then b <- exec "python3 scripts/run.py out.log" complete result 1',
    )
    return files.write_files(
        {
            "whip.toml": MODELS,
            "lib.whip": "class Note { text string }",
            "helpers.py": HELPERS,
            "lazy.py": "def late(): return 'late'",
            "judges.py": "import whip\n@whip.judge\ndef good(record): return True",
            "scripts/run.py": "import near",
            "scripts/near.py": "SIZE = 1",
            "prompts/deep/a.txt": "one",
            "out.log": "first",
        }
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_fingerprint"),
    [
        ("tools.py", "LIMIT = 3", "LIMIT = 5", True),
        ("tools.py", 'TABLE["b"] = 2', 'TABLE["b"] = 9', True),
        ("tools.py", "handled", "changed", True),
        ("tools.py", "seed(10)", "seed(11)", True),
        ("tools.py", "import shout, whisper", "import whisper as shout, whisper", True),
        ("helpers.py", '"!"', '"?"', True),
        ("helpers.py", "strip", "lstrip", True),
        ("lazy.py", "'late'", "'soon'", True),
        ("prompts/deep/a.txt", "one", "two", True),
        ("tools.py", "* OTHER", "* OTHER * 2", False),
        ("tools.py", "OTHER = 4", "OTHER = 5", False),
        ("tools.py", 'SPARE["c"] = 3', 'SPARE["c"] = 4', False),
        ("tools.py", "# A local", "\n\n        # Still a local", False),
        ("tools.py", "import shout, whisper", "import shout, trim, whisper", False),
        ("tools.py", "repeatable=True", "stand_in=lambda text: 1", False),
        ("tools.py", '"try"', '"again"', False),
        ("helpers.py", "lower", "casefold", False),
    ],
)
def test_fingerprint_covers_reachable_code_and_version_covers_whole_files(project, file, old, new, changes_fingerprint):
    before, version = project.get_tool_fingerprint("f"), project.load_program().version
    project.edit_file(file, old, new)

    assert (project.get_tool_fingerprint("f") != before) is changes_fingerprint
    assert project.load_program().version != version


@pytest.mark.parametrize(
    ("setup", "value", "changes_fingerprint"),
    [
        ("T = {}\ndef fill(): T['k'] = 111\nREADY = fill()", "T['k']", True),
        ("class B:\n all = []\n def __init_subclass__(c): B.all.append(c)\nclass C(B): v = 111", "B.all[0].v", True),
        ("class B: pass\nclass C(B): v = 111", "B.__subclasses__()[0].v", True),
        ("import pickle\nclass Model: v = 111", "pickle.loads(b'').v", True),
        ("import os, boot", "os.environ['LEVEL']", True),
        ("T = [1]\ndef total(): return sum(T) + 111\nTOTAL = total()", "T[0]", False),
        ("class B:\n all = []\nclass C(B): v = 111", "B.all", False),
    ],
)
def test_fingerprint_includes_import_time_initializers(files, setup, value, changes_fingerprint):
    fingerprints = set()
    for number in ("111", "222"):
        files.write_files({"boot.py": f"import os\nif False: os.environ['LEVEL'] = '{number}'"})
        files.write_tools(f"{setup.replace('111', number)}\n@whip.tool\ndef f(): return {value}", "f()")
        fingerprints.add(files.get_tool_fingerprint("f"))

    assert (len(fingerprints) == 2) is changes_fingerprint


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_version"),
    [
        ("main.whip", "Hello", "Howdy", True),
        ("whip.toml", "small", "other", True),
        ("scripts/near.py", "1", "2", True),
        ("main.whip", "rule go", '# A comment.\nmark "m" after go\nrule   go', False),
        ("main.whip", "judges:good", "judges:other", False),
        ("whip.toml", "large", "other", False),
        ("judges.py", "True", "False", False),
        ("out.log", "first", "second", False),
    ],
)
def test_version_changes_only_for_behavioral_edits(project, file, old, new, changes_version):
    before = project.load_program().version
    project.edit_file(file, old, new)

    assert (project.load_program().version != before) is changes_version


@pytest.mark.parametrize(
    "code",
    [
        "try: pass\nexcept OSError: import far",
        "try: pass\nfinally: import far",
        "for _ in ():\n    pass\nelse: import far",
        "match 1:\n    case 2: import far",
        "class A:\n    async def f(self):\n        with self: from far import X",
        "import importlib\nload = lambda: importlib.import_module('far')",
    ],
)
def test_version_includes_nested_imports(files, code):
    files.write_files({"far.py": "X = 1"}).write_tools(f"{code}\nf = whip.tool(lambda: 1)", "f()")
    before = files.load_program().version
    files.edit_file("far.py", "1", "2")

    assert files.load_program().version != before


def test_new_file_matching_version_glob_changes_version(project):
    before = project.load_program().version

    assert project.write_files({"prompts/b.txt": ""}).load_program().version != before


def test_version_is_independent_of_directory_and_file_name(project, other_files):
    shutil.copytree(project.root, other_files.root, dirs_exist_ok=True)
    (other_files.root / "main.whip").rename(other_files.root / "renamed.whip")

    assert other_files.load_program("renamed.whip").version == project.load_program().version
    assert len(project.load_program().version) == 64


def test_restored_program_uses_stored_text_and_current_tools(project):
    first = project.load_program(models=["big"])
    stored = msgspec.json.decode(msgspec.json.encode(first.source), type=ProgramSource)
    (project.root / "lib.whip").unlink()
    project.edit_file("main.whip", "Hello", "Howdy")

    assert project.loader.restore_program(stored).version == first.version
    assert project.loader.restore_program(stored).source_hash == first.source_hash
    project.edit_file("helpers.py", "upper", "title")
    assert project.loader.restore_program(stored).version != first.version


def test_load_text_gives_same_version_as_file(project):
    project.load_program()
    candidate = project.loader.load_text("main.whip", (project.root / "main.whip").read_text().replace("Hello", "Hi"))
    project.edit_file("main.whip", "Hello", "Hi")

    assert candidate.version == project.load_program().version


def test_model_override_applies_to_workflow_but_not_judges(project):
    plain, overridden = project.load_program(), project.load_program(models=["default=big"])

    assert [loaded.get_model("default").model for loaded in (plain, overridden)] == ["small", "large"]
    assert overridden.get_judge_model("default").model == "small"
    assert plain.version != overridden.version == project.load_program(models=["big"]).version


@pytest.mark.parametrize(
    ("override", "expected_message"), [("bgi", "did you mean `big`"), ("defualt=big", "uses no provider")]
)
def test_ineffective_model_override_is_rejected(project, override, expected_message):
    with pytest.raises(WhipError, match=expected_message):
        project.load_program(models=[override])


def test_fixture_model_is_used_only_when_selected(project):
    project.write_files({"whip.toml": ""})

    with pytest.raises(WhipError, match="no model `default` is configured"):
        project.load_program().require_models()
    assert project.load_program(models=["fixture"]).require_models()["default"].api == "fixture"


@pytest.mark.parametrize(
    "command",
    [
        "python3 -u scripts/run.py",
        "python3 -m scripts.near",
        "sh scripts/outer.sh",
        "sh -c 'cat | python3 scripts/run.py'",
        "python3 -c 'import scripts.near'",
        "python3 scripts/{{ 1 }}ear.py",
    ],
)
def test_command_fingerprint_changes_with_script_dependencies(project, command):
    command = command.replace("{{ 1 }}", "{{ a }}")
    project.write_files({"scripts/outer.sh": 'exec python3 "$(dirname "$0")/run.py"'})
    project.write_program(body=f'then a <- prompt "x" then b <- exec "{command}" complete result 1')
    before = project.load_program().get_fingerprint("Main", "exec.command", command, "")
    project.edit_file("scripts/near.py", "1", "2")

    assert project.load_program().get_fingerprint("Main", "exec.command", command, "") not in (before, "")
