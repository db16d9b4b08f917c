import re
from pathlib import Path

from whip.stats.sequential import BarEvidence

PAGE = (Path(__file__).parents[2] / "docs/evidence.md").read_text()


def get_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_examples_match_documented_output(workspace, monkeypatch, capsys):
    workspace.write_program(get_blocks("whip")[0])
    workspace.write_variant('"down"', '"log in"')
    run = workspace.project.run("main.whip", {"text": "I cannot log in"})
    workspace.project.pin(run.id, at="assessed", name="login-case", expected={"priority": "urgent"})
    for block in get_blocks("console")[:2]:
        command, *documented = block.splitlines()
        assert workspace.cli(*command.split()[2:]).out.splitlines()[: len(documented)] == documented
    monkeypatch.chdir(workspace.root)
    exec(get_blocks("python")[-1], {})
    assert "undetermined 1 35" in capsys.readouterr().out


def test_minimum_sample_size_table_is_correct():
    rows = re.findall(r"^\| (0\.\d+) \| (\d+) \| (\d+) \| (\d+) \| (\d+) \|$", PAGE, re.MULTILINE)
    assert len(rows) == 5
    for bar, *minimum_size in rows:
        assert [failures + BarEvidence(float(bar), [0] * failures).more_needed for failures in range(4)] == list(
            map(int, minimum_size)
        )
