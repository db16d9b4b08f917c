import pytest

SUBPROCESS_KEYS = {"subprocess: project files", "environment: *"}
PRELUDE = """
from functools import cache
from pathlib import Path
HERE = Path(__file__).parent

@whip.tool
def neighbour():
    return (HERE / "other.txt").read_text()
"""
READERS = {
    "each call": "@whip.tool\ndef f(): return (HERE / 'a.txt').read_text()",
    "async": "@whip.tool\nasync def f(): return (HERE / 'a.txt').read_text()",
    "at import": "TEXT = (HERE / 'a.txt').read_text()\n@whip.tool\ndef f(): return TEXT",
    "cached": "@cache\ndef text(): return (HERE / 'a.txt').read_text()\n@whip.tool\ndef f(): return text()",
    "in a global": (
        "TEXT = None\n@whip.tool\ndef f():\n    global TEXT\n"
        "    TEXT = TEXT or (HERE / 'a.txt').read_text()\n    return TEXT"
    ),
    "on a thread": (
        "from concurrent.futures import ThreadPoolExecutor\n@whip.tool\ndef f():\n"
        "    with ThreadPoolExecutor() as pool: return pool.submit(lambda: (HERE / 'a.txt').read_text()).result()"
    ),
    "by a library on a pool's thread": (
        "from concurrent.futures import ThreadPoolExecutor\n@whip.tool\ndef f():\n"
        "    with ThreadPoolExecutor() as pool: return pool.submit((HERE / 'a.txt').read_text).result()"
    ),
    "by another process": (
        "import subprocess\n@whip.tool\n"
        "def f(): return subprocess.check_output('cat a.txt', shell=True, cwd=HERE, text=True)"
    ),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_every_call_reports_file_dependency(files, reader):
    files.write_tools(PRELUDE + reader, "f() -> string", "neighbour() -> string").write_files({"other.txt": ""})
    for text in ("one", "two"):
        files.write_files({"a.txt": text})
        for _ in range(2):
            assert list(files.call_tool("neighbour").reads) == ["other.txt"]
            outcome = files.call_tool("f")

            expected_keys = {"a.txt"} | (SUBPROCESS_KEYS if "subprocess" in reader else set())
            assert outcome.value == text
            assert outcome.reads == {key: files.loader.files.hash_path(key) for key in expected_keys}


@pytest.mark.parametrize("reader", ["each call", "cached"])
def test_missing_file_becomes_stale_when_created(files, reader):
    outcome = files.write_tools(PRELUDE + READERS[reader], "f() -> string").call_tool("f")
    assert outcome.failure
    assert not files.loader.files.find_changed_paths(outcome.reads)

    files.write_files({"a.txt": "here"})

    assert files.loader.files.find_changed_paths(outcome.reads) == ["a.txt"]
    assert files.call_tool("f").value == "here"


@pytest.mark.parametrize(
    ("body", "expected_reads"),
    [
        ("runpy.run_path(str(HERE / 'jobs/job.py'))", {"jobs/job.py"}),
        (
            "subprocess.run([sys.executable, '-S', 'jobs/job.py'], cwd=HERE)",
            {"jobs/job.py", "jobs/near.py", *SUBPROCESS_KEYS},
        ),
        ("subprocess.run(['sh', '-c', 'echo more >> log.txt'], cwd=HERE)", {"written: log.txt", *SUBPROCESS_KEYS}),
        (
            "with suppress(OSError): open(HERE / 'cache')\n    subprocess.run(['touch', 'cache'], cwd=HERE)",
            {"written: cache", *SUBPROCESS_KEYS},
        ),
    ],
)
def test_scripts_run_by_tool_are_tracked_and_their_writes_are_not(files, body, expected_reads):
    code = f"import runpy, subprocess, sys\nfrom contextlib import suppress\n@whip.tool\ndef f():\n    {body}"
    contents = {"jobs/job.py": "def later(): import near", "jobs/near.py": "", "log.txt": ""}

    outcome = files.write_tools(PRELUDE + code, "f()").write_files(contents).call_tool("f")

    assert (outcome.failure, set(outcome.reads)) == (None, expected_reads)


def test_cached_content_is_not_reported_under_new_hash(files):
    loaded = (
        files.write_tools(PRELUDE + READERS["cached"], "f() -> string").write_files({"a.txt": "one"}).load_program()
    )
    files.call_tool("f", loaded=loaded)
    files.write_files({"a.txt": "two"})

    outcome = files.call_tool("f", loaded=loaded)

    assert outcome.value == "one"
    assert loaded.files.find_changed_paths(outcome.reads) == ["a.txt"]


def test_cache_filled_by_another_tool_is_tracked(files):
    code = PRELUDE + READERS["cached"] + "\n@whip.tool\ndef g(): return text()"
    files.write_tools(code, "f() -> string", "g() -> string").write_files({"a.txt": "one"}).call_tool("f")

    assert list(files.call_tool("g").reads) == ["a.txt"]


def test_code_state_and_whip_files_are_not_tracked(files):
    names = [".whip/x", "pins/a.json", "env/pyvenv.cfg", "env/lib/data.txt", "helper.py", "count"]
    code = f"""
@whip.tool
def f():
    for name in {names}:
        (HERE / name).read_text()
    (HERE / "count").write_text("1")
"""
    files.write_tools(PRELUDE + code, "f()").write_files(dict.fromkeys(names, ""))

    assert [(outcome.failure, outcome.reads) for outcome in (files.call_tool("f"), files.call_tool("f"))] == [
        (None, {})
    ] * 2


@pytest.mark.parametrize("decorator", ["", "@cache\n"])
@pytest.mark.parametrize("layout", ["docs/{}.txt", "docs/{}/body.txt"])
def test_many_reads_collapse_into_glob_that_detects_edits(files, decorator, layout):
    code = f"{decorator}def doc(n): return (HERE / {layout!r}.format(n)).read_text()\n"
    code += "@whip.tool\ndef f(count): return len([doc(n) for n in range(count)])"
    files.write_tools(PRELUDE + code, "f(count int) -> int").write_files({layout.format(n): str(n) for n in range(100)})

    outcomes = [files.call_tool("f", {"count": count}) for count in (20, 50, 100, 100)]

    assert len(outcomes[-1].reads) == 1
    assert not any(files.loader.files.find_changed_paths(outcome.reads) for outcome in outcomes)
    files.write_files({layout.format(7): "edited"}).load_program()
    assert all(files.loader.files.find_changed_paths(outcome.reads) for outcome in outcomes)
    assert not files.loader.files.find_changed_paths(files.call_tool("f", {"count": 100}).reads)
