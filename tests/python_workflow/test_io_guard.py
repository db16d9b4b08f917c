"""The I/O guard on files that were opened before the body ran, as docs/workflows.md describes it."""

import pytest


@pytest.fixture
def rehearse(workspace, write_app):
    """A function that rehearses a body with one statement, and returns the run and the size of the open file."""
    output = workspace.root.with_name("output")

    def rehearse_statement(statement):
        write_app(f"""
            import csv, functools, io, json, marshal, pickle, sys
            text, binary = open({str(output)!r}, "a", buffering=1), open({str(output)!r}, "ab", buffering=0)
            source, writer, files = open(__file__), csv.writer(text), [text]

            @dataclass(slots=True)
            class Audit:
                log: object

            @whip.workflow
            def act() -> None:
                audit, local, buffer = Audit(text), text, io.StringIO()
                {statement}
        """)
        return workspace.project.run("app.py", rehearse=True), output.stat().st_size

    return rehearse_statement


@pytest.mark.parametrize(
    "statement",
    [
        "print('x', file=text)",
        "print(buffer, local, file=local)",
        "print(*'xy', file=audit.log)",
        "(lambda: print('x', file=local))()",
        "writer.writerow(['x'])",
        "csv.DictWriter(text, ['x']).writeheader()",
        "json.dump('x', text)",
        "pickle.dump('x', binary)",
        "marshal.dump('x', binary)",
        "os.writev(binary.fileno(), [b'x'])",
        "binary.truncate(5)",
    ],
)
def test_write_to_open_file_is_refused(rehearse, statement):
    run, size = rehearse(statement)

    assert (run.status, size) == ("blocked", 0)
    assert "app.py:20 writes a file outside a tool" in run.reason


def test_writes_to_memory_and_standard_streams_are_allowed(rehearse):
    run, size = rehearse(
        "print(text.name, source, file=sys.stderr); print(1, file=buffer); csv.writer(buffer).writerow([1])"
    )

    assert (run.status, size) == ("completed", 0)


def test_querying_the_platform_is_allowed(rehearse):
    run, _ = rehearse("import platform; platform.uname_result('Linux', '', '', '', '').processor")  # Runs `uname -p`.

    assert run.status == "completed"


@pytest.mark.parametrize(
    "statement",
    [
        "list(map(binary.write, [b'x']))",
        "functools.partial(binary.write, b'x')()",
        "print('x', file=files[0])",
        "[getattr(binary, name)(*args) for name, *args in (['flush'], ['write', b'x'])]",
    ],
)
def test_documented_gaps_are_not_detected(rehearse, statement):
    run, size = rehearse(statement)

    assert run.status == "completed" and size > 0
