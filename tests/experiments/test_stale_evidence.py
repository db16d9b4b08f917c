"""A certified program becomes wrong through something outside its version, so its stored readings must not count."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.front_ends import TwinProgram
from tests.support.model_server import Completion, ModelServer, RawResponse
from tests.support.release_project import EXPECTED, ReleaseProject

PIN_COUNT = 8
PROGRAM = TwinProgram(
    """
workflow Main
input request Request
class Request { number int }
output result string
class Draft { text string }
class Job { number int }
tool answer(number int) -> string via python "tools:answer"

rule begin when Request as request => { done request -> record Job { number request.number } }
rule draft when Job as job => {
  then text <- EFFECT
  done job -> record Draft { text text }
}
MARK
rule finish when Draft as draft => { complete result draft.text }

gauge correct {
  judge via expr result == "good"
  expect P(ok) at least 0.5
}
""",
    """
from tools import answer

@dataclass
class Request:
    number: int

@whip.workflow
def Main(request: Request) -> str:
    job = request
    # MARK begin
    text = EFFECT
    # MARK draft
    return text
""",
)
PRELUDE = "import glob, importlib, sqlite3, subprocess, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
SIBLING_IMPORT = "sys.path.insert(0, str(HERE.parent / 'src'))\n"
CALL = "call answer(job.number)"


def write_project(workspace, expression="'good'", setup="", *, effect=CALL, is_in_prefix=False, toml=""):
    rule = "draft" if is_in_prefix else "begin"
    program = PROGRAM.replace_each("MARK", f'mark "cut" after {rule}', f"# MARK {rule}", 'whip.mark("cut")')
    workspace.write("whip.toml", f'program = "main.whip"\n{toml}')
    workspace.write_program(program.replace("EFFECT", effect))
    function = f"def answer(number):\n    'Say good.'\n    called('answer')\n    return {expression}\n"
    workspace.write_tools(f"{PRELUDE}{setup}\n@whip.tool(repeatable=True)\n{function}")


def pin_runs(workspace):
    for number in range(PIN_COUNT):
        run = workspace.project.run("main.whip", {"number": number})
        assert run.result == "good"
        workspace.project.pin(run.id, at="cut", name=f"case-{number}", critical=True)


def certify_program(workspace):
    pin_runs(workspace)
    assert workspace.project.settle("correct").verdict == "certified"
    workspace.pop_call_counts()


def assert_refuted_without_spot_check(workspace):
    result = workspace.project.settle("correct")
    assert (result.verdict, result.attempt, result.reused) == ("refuted", 1, 0)
    assert not workspace.project.gate().passed


def write_database(path, text):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS answers (text)")
        database.execute("DELETE FROM answers")
        database.execute("INSERT INTO answers VALUES (?)", (text,))


@pytest.fixture(autouse=True)
def restore_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


# The tool's expression, its module's setup code, the file to write, and that file's content before and after.
FILE_CHANGES = {
    "outside file": ("(HERE / '../prompts/x.txt').read_text()", "", "../prompts/x.txt", "good", "bad"),
    "exists": ("'bad' if (HERE / 'override').exists() else 'good'", "", "override", None, ""),
    "listing": ("'bad' if 'override' in os.listdir(HERE) else 'good'", "", "override", None, ""),
    "glob": ("'bad' if glob.glob(f'{HERE}/rules/*.txt') else 'good'", "", "rules/a.txt", None, ""),
    "jinja override": (
        "jinja2.Environment(loader=jinja2.FileSystemLoader([HERE / 'site', HERE])).get_template('a.j2').render()",
        "import jinja2\n(HERE / 'a.j2').write_text('good')",
        "site/a.j2",
        None,
        "bad",
    ),
    "sibling package": (
        "shared.TEXT",
        f"{SIBLING_IMPORT}import shared",
        "../src/shared/__init__.py",
        "TEXT = 'good'",
        "TEXT = 'bad'",
    ),
    "sibling imported by name": (
        "importlib.import_module('plug' + 'in').TEXT",
        SIBLING_IMPORT,
        "../src/plugin.py",
        "TEXT = 'good'",
        "TEXT = 'bad'",
    ),
    "dotenv": (
        "os.environ['REPLY_TEXT']",
        "os.environ.setdefault(*(HERE / '.env').read_text().split('='))",
        ".env",
        "REPLY_TEXT=good",
        "REPLY_TEXT=bad",
    ),
    "subprocess": (
        "subprocess.check_output(['sh', 'answer.sh'], cwd=HERE, text=True)",
        "",
        "data/a.txt",
        "good",
        "bad",
    ),
}


@pytest.mark.parametrize("name", FILE_CHANGES)
@pytest.mark.both_front_ends
def test_changed_file_makes_readings_stale(workspace, monkeypatch, name):
    expression, setup, file, before, after = FILE_CHANGES[name]
    monkeypatch.setenv("REPLY_TEXT", "")  # So that teardown removes what the tool sets.
    monkeypatch.delenv("REPLY_TEXT")
    write_project(workspace, expression, setup, is_in_prefix=name in ("outside file", "sibling package", "exists"))
    workspace.write("answer.sh", "cat data/a.txt")
    if before is not None:
        workspace.write(file, before)
    certify_program(workspace)

    workspace.write(file, after)

    assert_refuted_without_spot_check(workspace)


def test_tool_module_outside_project_is_tracked(workspace):
    source = "import whip\n@whip.tool(repeatable=True)\ndef answer(number): return 'good'"
    write_project(workspace)
    workspace.edit_file("main.whip", "tools:answer", "outside_tools:answer")
    workspace.write("../src/outside_tools.py", source)
    sys.path.insert(0, str(workspace.root.parent / "src"))
    certify_program(workspace)

    workspace.write("../src/outside_tools.py", source.replace("good", "bad"))

    assert_refuted_without_spot_check(workspace)


@pytest.mark.parametrize(
    ("expression", "setup"),
    [
        ("os.getenv('REPLY_TEXT', 'good')", ""),
        ("TEXT", "TEXT = os.environ.get('REPLY_TEXT', 'good')"),
        ("{name.lower(): value for name, value in os.environ.items()}.get('reply_text', 'good')", ""),
    ],
)
@pytest.mark.both_front_ends(quick=True)
def test_changed_variable_makes_readings_stale(workspace, monkeypatch, expression, setup):
    write_project(workspace, expression, setup)
    certify_program(workspace)

    monkeypatch.setenv("REPLY_TEXT", "bad")

    assert_refuted_without_spot_check(workspace)


@pytest.mark.both_front_ends
def test_credentials_and_unread_variables_are_not_dependencies(workspace, monkeypatch):
    expression = "os.environ['SEARCH_API_KEY'] and dict(os.environ) and (HERE / '.env').read_text() and 'good'"
    write_project(workspace, expression)
    workspace.write(".env", "SEARCH_API_KEY=first\n")
    monkeypatch.setenv("SEARCH_API_KEY", "first-key-value")
    certify_program(workspace)

    workspace.write(".env", "# Rotated.\nSEARCH_API_KEY=second\n")
    monkeypatch.setenv("SEARCH_API_KEY", "second-key-value")
    monkeypatch.setenv("UNRELATED_BUILD_ID", "7")

    result = workspace.project.settle("correct")
    assert (result.verdict, result.reused) == ("certified", result.n)


@pytest.mark.parametrize("connection", ["sqlite3.connect(HERE / 'shop.db')", "CONNECTION"])
@pytest.mark.both_front_ends
def test_changed_database_makes_readings_stale(workspace, connection):
    setup = "CONNECTION = sqlite3.connect(f'file:{HERE}/shop.db', uri=True, check_same_thread=False)"
    expression = f"{connection}.cursor().execute('SELECT text, ' + str(number) + ' FROM answers').fetchone()[0]"
    write_project(workspace, expression, setup * (connection == "CONNECTION"))
    write_database(workspace.root / "shop.db", "good")
    certify_program(workspace)

    write_database(workspace.root / "shop.db", "bad")

    assert_refuted_without_spot_check(workspace)


@pytest.mark.both_front_ends
def test_tool_writes_and_temporary_files_are_not_dependencies(workspace):
    setup = """
import tempfile
def work(number):
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(['sh', '-c', f'echo good > {directory}/a; echo {number} >> history.txt'], cwd=HERE)
        (HERE / 'out').mkdir(exist_ok=True)
        (HERE / 'out' / f'{time.time_ns()}.txt').write_text(str(os.listdir(HERE)))
        database = sqlite3.connect(HERE / 'cache.db', isolation_level=None)
        database.execute(f'CREATE TABLE t{time.time_ns()} (a)')
        database.close()
        return Path(directory, 'a').read_text().strip()
"""
    write_project(workspace, "work(number)", setup)
    certify_program(workspace)

    result = workspace.project.settle("correct")

    assert (result.verdict, result.reused) == ("certified", result.n)


def test_command_depends_on_project_files_except_documents_and_outputs(workspace):
    toml = '[exec]\nallow = ["sh *"]\nrepeatable = ["sh *"]'
    write_project(workspace, effect='exec "sh answer.sh" -> string', toml=toml)
    workspace.write("answer.sh", "echo run >> history.txt; cat prompt.md")
    workspace.write("prompt.md", "good")
    certify_program(workspace)
    for name in ("README.md", "notes/plan.md", "report.html", "out/gate.json", "other.whip"):
        workspace.write(name, "edited")
    with (workspace.root / "redirected-output.txt").open("w"):
        result = workspace.project.settle("correct")
    assert (result.verdict, result.reused) == ("certified", result.n)

    workspace.write("prompt.md", "bad")

    assert_refuted_without_spot_check(workspace)


@pytest.mark.slow
def test_upgraded_requirement_of_imported_distribution_makes_readings_stale(workspace):
    def install_package(name, version, code, metadata=""):
        workspace.write(f"../site-packages/{name}.py", code)
        workspace.write(
            f"../site-packages/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n{metadata}"
        )

    def run_cli(*arguments):
        environment = {"PYTHONPATH": str(workspace.root.parent / "site-packages"), "PYTHONDONTWRITEBYTECODE": "1"}
        with workspace.cli.start(*arguments, env=environment) as process:
            output = process.communicate(timeout=60)[0]
        return process.returncode, output

    write_project(workspace, "client.TEXT", "import client")
    install_package("client", "1", "from core import TEXT", "Requires-Dist: core>=1\n")
    install_package("core", "1", "TEXT = 'good'")
    workspace.write("inputs.jsonl", "".join(f'{{"number": {number}}}\n' for number in range(PIN_COUNT)))
    assert run_cli("pin", "--from", "inputs.jsonl", "--as", "case")[0] == 0
    assert run_cli("settle", "correct")[0] == 0

    install_package("core", "2", "TEXT = 'bad'")

    code, output = run_cli("settle", "correct", "--json")
    assert (code, json.loads(output)["attempt"]) == (1, 1)


def test_edited_tool_description_is_an_edit_before_the_cut(workspace):
    with ModelServer(
        lambda request: Completion("good" if "Say good." in str(request.body["tools"]) else "bad")
    ) as server:
        write_project(
            workspace, effect='tell clerk "{{ job.number }}" -> string', is_in_prefix=True, toml=server.format_toml()
        )
        workspace.edit_file(
            "main.whip", "rule begin", 'agent clerk { tools [answer]  instructions "Answer." }\nrule begin'
        )
        certify_program(workspace)

        workspace.edit_file("tools.py", "Say good.", "Say bad.")

        assert_refuted_without_spot_check(workspace)


class AliasServer(ModelServer):
    """Answers with `text`, and reports `served_id` as its model."""

    def __init__(self):
        super().__init__(self.build_reply)
        self.text, self.served_id = "good", "mock-1"

    def build_reply(self, request):
        choice = {"message": {"role": "assistant", "content": self.text}, "finish_reason": "stop"}
        return RawResponse({"model": self.served_id, "choices": [choice]})


@pytest.fixture
def server():
    with AliasServer() as server:
        yield server


def certify_model_program(workspace, server, **options):
    write_project(workspace, effect='prompt "Number {{ job.number }}"', toml=server.format_toml(), **options)
    certify_program(workspace)
    server.requests.clear()


@pytest.mark.parametrize(("failure_count", "expected_requests"), [(0, 1), (1, 2), (2, 3)])
def test_spot_check_confirms_stored_certificate_without_counting(workspace, server, failure_count, expected_requests):
    certify_model_program(workspace, server)
    server.queue_replies(
        *[RawResponse({"choices": [{"message": {"content": "bad"}, "finish_reason": "stop"}]})] * failure_count
    )

    result = workspace.project.settle("correct")

    assert (result.verdict, result.attempt, result.reused, result.failed) == ("certified", 1, result.n, 0)
    assert len(server.requests) == result.model_calls == expected_requests


def test_three_spot_check_failures_make_evidence_stale(workspace, server):
    certify_model_program(workspace, server)
    server.text = "bad"

    result = workspace.project.settle("correct")

    assert (result.verdict, result.attempt, result.reused) == ("refuted", 2, 0)
    assert "passing cases failed when they were re-executed" in result.notes[0]


def test_other_served_model_makes_evidence_stale(workspace, server):
    certify_model_program(workspace, server)
    server.served_id = "mock-2"

    result = workspace.project.settle("correct")

    assert (result.verdict, result.attempt, result.reused) == ("certified", 2, 0)
    assert "answers for `mock` with `mock-2` instead of `mock-1`" in result.notes[0]
    assert workspace.project.settle("correct").attempt == 2


def test_spot_check_outage_withdraws_certificate(workspace):
    with AliasServer() as server:
        certify_model_program(workspace, server)
        server.queue_replies(RawResponse({}, 401))

        result = workspace.project.settle("correct")

    assert (result.verdict, result.attempt) == ("undetermined", 1)
    assert "the spot check of" in result.outage


def test_gate_on_stored_readings_is_spot_checked(workspace, server):
    certify_model_program(workspace, server)
    assert workspace.project.gate().passed
    server.text = "bad"

    result = workspace.project.gate()

    assert not result.passed
    assert any("the stored evidence was stale" in note for note in result.notes)


@pytest.mark.both_front_ends
def test_receipt_binds_files_and_sibling_code_but_not_environment_or_databases(workspace, monkeypatch):
    project = ReleaseProject(workspace)
    tools = f"""{PRELUDE}{SIBLING_IMPORT}import bank, msgspec
@whip.tool
def send(text):
    sqlite3.connect(HERE / "shop.db").close()
    called("send", (HERE / "account.txt").read_text(), os.getenv("BANK_REGION"), bank.NAME, msgspec.__name__)
"""
    project.set_answers(EXPECTED, tools)
    originals = {"account.txt": "first", "../src/bank.py": "NAME = 'first'"}
    for name, text in originals.items():
        workspace.write(name, text)
    write_database(workspace.root / "shop.db", "first")
    project.pin()
    workspace.edit_file("main.whip", "Dear customer", "Hello")  # No recorded request of `send` matches.
    project.require_approval()
    assert set(project.approve()["reads"]) == set(originals)

    monkeypatch.setenv("BANK_REGION", "production")
    write_database(workspace.root / "shop.db", "second")
    project.whip("trust").assert_ok()
    for name, text in originals.items():
        workspace.write(name, "raise SystemExit('unapproved code ran')")
        output = project.whip("run", "--input", '{"question": {"id": "sum"}}').assert_exit_code(1)
        assert f"{name} changed after" in output.err
        workspace.write(name, text)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [SIBLING_IMPORT, ""], ids=["sys.path", "PYTHONPATH"])
@pytest.mark.both_front_ends
def test_git_baseline_imports_its_own_sibling_package(workspace, monkeypatch, setup):
    write_project(workspace, "shared.TEXT", f"{setup}import shared")
    workspace.write("../src/shared/__init__.py", "TEXT = 'good'")
    if not setup:
        monkeypatch.setenv("PYTHONPATH", str(workspace.root.parent / "src"))
        sys.path.insert(0, str(workspace.root.parent / "src"))
    pin_runs(workspace)
    identity = ["-c", "user.name=whip", "-c", "user.email=whip@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-q", "-m", "Baseline"]):
        subprocess.run(["git", *identity, *arguments], cwd=workspace.root.parent, check=True)
    workspace.write("../src/shared/__init__.py", "TEXT = 'bad'")

    result = workspace.project.gate(baseline="HEAD")

    assert {(case.baseline.result, case.candidate.result) for case in result.cases} == {("good", "bad")}


def test_again_reexecutes_model_call_before_mark(workspace, server):
    certify_model_program(workspace, server, is_in_prefix=True)
    server.text = "bad"

    result = workspace.project.settle("correct", again=True)

    assert result.verdict == "refuted"
    assert result.model_calls == len(server.requests) >= result.n
    assert not workspace.project.gate(again=True).passed


def test_certificate_of_new_version_on_shared_answers_is_spot_checked(workspace, server):
    certify_model_program(workspace, server)
    workspace.project.suppose(all=True)
    workspace.edit_file("tools.py", "import glob", "# A comment makes a new version.\nimport glob")
    server.text = "bad"

    assert workspace.project.settle("correct").verdict == "refuted"


@pytest.mark.both_front_ends
def test_suppose_names_changed_dependency_of_prefix(workspace, monkeypatch):
    write_project(workspace, "os.getenv('REPLY_TEXT', 'good')", is_in_prefix=True)
    pin_runs(workspace)
    monkeypatch.setenv("REPLY_TEXT", "bad")

    output = workspace.cli("suppose", "case-0").assert_exit_code(3)

    assert "environment variable `REPLY_TEXT`" in output.out
