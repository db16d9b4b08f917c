"""`whip check`, `whip test` and `whip graph` through the command line."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs_runner import Page

DOCS = Path(__file__).parents[2] / "docs"
VALID = "workflow W() -> int\nrule go when started => { complete result 1 }\n"
PASSING = 'test "It Ends" { run until idle  expect workflow completed }\n'
FAILING = 'test "it fails" { run until idle  expect workflow failed }\n'
INVALID = 'test "it names nothing" { run until idle  expect rule og fired }\n'
BROKEN = "workflow W() -> int\nrule go when started => { complete reslt 1 }\n"


def test_check_accepts_valid_program(workspace):
    assert workspace.cli("check", workspace.write_program(VALID)).assert_ok().out == "main.whip: ok\n"


def test_check_reports_errors_of_every_file(workspace):
    files = [
        workspace.write_program(BROKEN, "a.whip"),
        workspace.write_program(VALID, "b.whip"),
        workspace.write_program(BROKEN, "c.whip"),
    ]

    output, report = (
        workspace.cli("check", *files).assert_exit_code(1),
        workspace.cli("check", *files, "--json").assert_exit_code(1).json,
    )

    assert "--> a.whip:2:36" in output.err and "did you mean `result`?" in output.err
    assert output.out == "3 files: 2 errors\n"
    assert (report["ok"], report["errors"], report["files"]) == (False, 2, files)
    assert [(d["file"], d["line"], d["column"]) for d in report["diagnostics"]] == [
        ("a.whip", 2, 36),
        ("c.whip", 2, 36),
    ]


def test_check_succeeds_with_warning(workspace):
    output = workspace.cli(
        "check", workspace.write_program(VALID + "class C { }\nrule idle when C as c => { done c }\n")
    ).assert_ok()

    assert output.out == "main.whip: ok, 1 warning\n"
    assert output.err.startswith("warning[")


def test_check_fails_on_invalid_test_block(workspace):
    workspace.cli("check", workspace.write_program(VALID + INVALID)).assert_exit_code(1)


def test_check_defaults_to_configured_program(workspace):
    workspace.write_program(VALID)
    workspace.write_program(BROKEN, "draft.whip")
    workspace.cli("check").assert_exit_code(1)
    workspace.write("whip.toml", 'program = "main.whip"')
    workspace.cli("check").assert_ok()


def test_library_file_fails_when_named_and_is_skipped_in_directory(workspace):
    workspace.write_program("class C { n int }", "flows/lib/types.whip")
    workspace.write_program('include "lib/types.whip"\n' + VALID + PASSING, "flows/main.whip")

    workspace.cli("check", "flows/lib/types.whip").assert_exit_code(1)
    assert workspace.cli("check", "flows", "--json").assert_ok().json["files"] == ["flows/main.whip"]
    assert workspace.cli("test", "flows", "--json").assert_ok().json["passed"] == 1


def test_check_validates_root_option(workspace):
    workspace.cli("check", workspace.write_program(VALID), "--root", "W").assert_ok()
    assert "no workflow `X`" in workspace.cli("check", "main.whip", "--root", "X").assert_exit_code(2).err


@pytest.mark.parametrize("command", ["check", "test", "graph"])
def test_unreadable_file_exits_with_usage_error(workspace, command):
    workspace.write_program(VALID)
    (workspace.root / "latin.whip").write_bytes(b"# caf\xe9\n" + VALID.encode())

    assert "did you mean `main.whip`?" in workspace.cli(command, "mian.whip").assert_exit_code(2).err
    assert "latin.whip is not UTF-8" in workspace.cli(command, "latin.whip").assert_exit_code(2).err


def test_bom_and_crlf_are_accepted(workspace):
    (workspace.root / "main.whip").write_text(VALID + PASSING, encoding="utf-8-sig", newline="\r\n")

    assert workspace.cli("test", "main.whip", "--json").assert_ok().json["passed"] == 1


def test_check_imports_no_runtime_and_writes_nothing(workspace):
    workspace.write_program(VALID + 'tool t() via python "absent:t"')
    code = "import sys; from whip.cli.main import main; assert main(['check']) == 0; print(*sys.modules)"

    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=workspace.root, capture_output=True, text=True, check=True
    )

    assert not {"asyncio", "sqlite3", "numpy", "rich", "whip.rule_engine.executor"} & set(loaded.stdout.split())
    assert not (workspace.root / ".whip").exists()


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (VALID + PASSING, 0),
        (VALID + PASSING + FAILING, 1),
        (BROKEN + PASSING, 1),
        (VALID + PASSING + FAILING + INVALID, 2),
        (VALID, 2),
    ],
)
def test_exit_code_reflects_most_severe_result(workspace, text, code):
    workspace.cli("test", workspace.write_program(text)).assert_exit_code(code)
    workspace.cli("test", ".", "--json").assert_exit_code(code)


def test_invalid_test_does_not_stop_other_tests(workspace):
    report = (
        workspace.cli("test", workspace.write_program(VALID + INVALID + PASSING + FAILING), "--json")
        .assert_exit_code(2)
        .json
    )

    assert [(test["status"], test["line"]) for test in report["tests"]] == [
        ("invalid", 3),
        ("passed", 4),
        ("failed", 5),
    ]
    assert (report["ok"], report["passed"], report["failed"], report["invalid"]) == (False, 1, 1, 1)


def test_k_option_filters_by_name_and_empty_selection_is_error(workspace):
    workspace.write_program(VALID + PASSING + FAILING + INVALID)

    assert [test["name"] for test in workspace.cli("test", "-k", "it ends", "--json").assert_ok().json["tests"]] == [
        "It Ends"
    ]
    assert "no test was selected" in workspace.cli("test", "-k", "absent").assert_exit_code(2).err


def test_directory_search_deduplicates_and_skips_hidden_directories(workspace):
    for name in ("a/one.whip", "a/b/two.whip", "a/.cache/old.whip"):
        workspace.write_program(VALID + PASSING, name)

    tests = workspace.cli("test", "a", "a/one.whip", "--json").assert_ok().json["tests"]

    assert [test["file"] for test in tests] == ["a/one.whip", "a/b/two.whip"]


def test_control_characters_in_test_name_are_escaped(workspace):
    output = (
        workspace.cli("test", workspace.write_program(VALID + PASSING.replace("It", r"\u001b[2J\n"))).assert_ok().out
    )

    assert output == "main.whip\n  passed  \\x1b[2J\\n Ends\n1 passed\n"


@pytest.mark.parametrize("page", ["language.md", "testing.md"])
def test_documented_examples_pass_without_warnings(workspace, page):
    files = [
        workspace.write_program(text, f"example{number}.whip")
        for number, text in enumerate(Page(page).get_blocks("whip"))
    ]

    assert workspace.project.check(files).diagnostics == []
    assert {test["file"] for test in workspace.cli("test", "--json").assert_ok().json["tests"]} == set(files)


def test_documented_output_matches_actual_output(workspace):
    page, [program] = (DOCS / "testing.md").read_text(encoding="utf-8"), Page("testing.md").get_blocks("whip")

    assert workspace.cli("test", workspace.write_program(program, "refund.whip")).assert_ok().out in page
    late = workspace.cli(
        "test", workspace.write_variant("23h", "25h", of="refund.whip", name="refund.whip"), "-k", "risky"
    ).assert_exit_code(1)
    assert "".join(late.out.splitlines(keepends=True)[1:-1]) in page


def test_graph_shows_rules_facts_and_marks(workspace):
    assert workspace.cli(
        "graph", workspace.write_program(Page("language.md").get_blocks("whip")[0])
    ).assert_ok().out.splitlines() == [
        "flowchart TD",
        '  s1(("start"))',
        '  f2(["Ticket"])',
        '  r3["sort<br>coerce pick_team"]',
        '  f4(["Sorted"])',
        '  r5["answer<br>prompt<br>call send"]',
        '  e6((("complete result")))',
        '  m7{{"mark sorted"}}',
        '  s1 -->|"input ticket"| f2',
        '  f2 -->|"done"| r3',
        "  r3 --> f4",
        "  f4 --> r5",
        "  r5 --> e6",
        "  r3 -.- m7",
    ]


def test_graph_has_subgraph_per_workflow_and_root_filters_them(workspace):
    workspace.write_program("""
        workflow A() -> int { rule go when started => { then n <- invoke B { }  complete result n } }
        workflow B() -> int { rule go when started => { complete result 1 } }
        workflow C() -> int { rule go when started => { complete result 1 } }
    """)

    full_graph, root_graph = (
        workspace.project.graph("main.whip"),
        workspace.cli("graph", "--root", "A", "--json").assert_ok().json["mermaid"],
    )

    assert re.findall(r'subgraph \w+\["(\w+)"', full_graph) == ["A", "B", "C"]
    subgraphs = {title: name for name, title in re.findall(r'subgraph (\w+)\["(\w+)"', root_graph)}
    assert list(subgraphs) == ["A", "B"]
    assert f'==>|"invoke"| {subgraphs["B"]}' in root_graph


def test_graph_escapes_mark_name(workspace):
    chart = workspace.project.graph(workspace.write_program(VALID + r'mark "<b>\"]\nend" after go'))

    assert '{{"mark #60;b#62;#34;#93;#10;end"}}' in chart


def test_graph_rejects_invalid_program(workspace):
    assert "did you mean `result`?" in workspace.cli("graph", workspace.write_program(BROKEN)).assert_exit_code(1).err


def test_tests_can_be_in_separate_file(workspace):
    workspace.write_program(VALID + PASSING)
    workspace.write_program('include "main.whip"\n' + FAILING, "more.whip")

    tests = workspace.cli("test", "--json").assert_exit_code(1).json["tests"]

    assert [(test["file"], test["status"]) for test in tests] == [("main.whip", "passed"), ("more.whip", "failed")]
