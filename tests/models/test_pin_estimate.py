"""The dry run of `pin --from` gives a lower bound, because a loop repeats a call."""


def test_dry_run_says_at_least(workspace, server):
    workspace.write("whip.toml", server.format_toml("default", "openai"))
    workspace.write_program("""
        workflow Batch(texts: string[]) -> string[]
        rule ask when texts as list => { then all <- each text in list prompt "{{ text }}"  complete result all }
    """)
    rows = workspace.write("rows.jsonl", "".join(f'{{"texts": ["{n}a", "{n}b"]}}\n' for n in range(5)))
    output = workspace.cli("pin", "--from", rows, "--as", "row", "--program", "main.whip", "--dry-run").assert_ok()
    assert "with at least 5 model calls" in output.out
