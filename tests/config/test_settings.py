import pytest

from whip.config.settings import find_settings
from whip.errors import WhipError


@pytest.fixture(autouse=True)
def clear_environment_overrides(monkeypatch):
    for name in ("WHIP_STORE", "WHIP_EXEC_ALLOW", "WHIP_APPROVERS"):
        monkeypatch.delenv(name, raising=False)


def load_settings(directory, text):
    (directory / "whip.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return find_settings(directory)


def test_directory_without_settings_file_uses_defaults(tmp_path):
    settings = find_settings(tmp_path)

    assert (settings.root, settings.program, settings.pins) == (tmp_path, None, tmp_path / "pins")
    assert settings.store == str(tmp_path / ".whip/store.db")
    assert (settings.limits.commits, settings.limits.model_calls) == (250_000, 1000)
    assert (settings.otel.enabled, settings.otel.content) == (None, False)


def test_nearest_settings_file_is_used_and_paths_are_relative_to_it(tmp_path):
    (tmp_path / "inner/deep").mkdir(parents=True)
    load_settings(tmp_path, 'program = "outer.whip"')
    load_settings(
        tmp_path / "inner", '\ufeffprogram = "a.whip"\r\n[[checks]]\r\nname = "x"\r\ncommand = ["a", "b c"]\r\n'
    )

    settings = find_settings(tmp_path / "inner/deep")

    assert settings.program == tmp_path / "inner/a.whip"
    assert [(check.id, check.command, check.blocks) for check in settings.checks] == [("x", "a 'b c'", True)]


def test_environment_overrides_store_and_approvers_and_extends_allowed_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("WHIP_STORE", "postgres://me:hunter2@127.0.0.1/db")
    monkeypatch.setenv("WHIP_EXEC_ALLOW", "echo *::true")
    monkeypatch.setenv("WHIP_APPROVERS", "/etc/signers")

    settings = load_settings(tmp_path, 'store = "a.db"\n[exec]\nallow = ["ls"]\n[release]\napprovers = "signers"')

    assert settings.store == "postgresql://me:hunter2@127.0.0.1/db"
    assert "hunter2" not in settings.store_label + repr(settings)
    assert settings.exec.allow == ("ls", "echo *", "true")
    assert str(settings.release.approvers) == "/etc/signers"


@pytest.mark.parametrize(
    ("command", "allowed"),
    [
        ("python3 scripts/a.py {{ t.id }}", True),
        ("python3 scripts/a.py ../../data.csv", True),
        ("python3 scripts/../other.py", False),
        ("python3 scripts/./x/../../other.py", False),
        ("python3 other.py", False),
    ],
)
def test_directory_glob_rejects_path_traversal(tmp_path, command, allowed):
    assert load_settings(tmp_path, '[exec]\nallow = ["python3 scripts/*"]').exec.allows_command(command) is allowed


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ('pins = "p"\nprogam = "a.whip"', 2, "did you mean `program`?"),
        ("[limits]\ncommits = 5\n\n[exec]\nalow = []", 5, "did you mean `allow`?"),
        ('[exec]\nprogram = "a.whip"', 2, "goes above the first [table]"),
        ('[limits]\ncommits = "9"', 2, "whole number"),
        ("[limits]\n\nmodel_calls = 1.5", 3, "`limits.model_calls` must be a whole number of at least 1"),
        ('\npins = " "', 2, "`pins` is blank"),
        ("\nexec = 1", 2, "`exec` must be a table, written [exec], not a number"),
        ('[checks]\ncommand = "a"', 1, "`checks` must be a list of tables, each written [[checks]], not a table"),
        ("store = 5", 1, "must be text in quotes, not a number"),
        ('[[checks]]\ncommand = "a"\n[[checks]]\ncommand = "b"\nblocks = "no"', 5, "true or false"),
        ('[[checks]]\ncommand = "a \'b"', 2, "cannot be split"),
        ('[models.default]\napi = "openai"\nmodel = "m"\nretires = 2', 4, "did you mean `retries`?"),
        ("\nprogram = a.whip", 2, "not valid TOML"),
        ("program = “a.whip”", 1, "straight quotes"),
        ('program =\u00a0"a.whip"', 1, "invisible character there, U+00A0"),
        ('[exec]\nallow = ["a",\n', 3, "not valid TOML"),
    ],
)
def test_invalid_setting_error_names_line_and_cause(tmp_path, text, line, expected_message):
    with pytest.raises(WhipError) as raised:
        load_settings(tmp_path, text)

    assert f"whip.toml:{line}:" in str(raised.value)
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        'api_key = "hunter2"',
        '[models.default]\napi = "openai"\nmodel = "m"\napi_key = "hunter2"',
        '[models.default]\napi = "openai"\nmodel = "sk-hunter2hunter2hunter2hunter2"',
        'store = "mysql://me:hunter2@127.0.0.1/db"',
        'store = "host=127.0.0.1 password=hunter2"',
        "store = postgresql://me:hunter2@127.0.0.1/db",
    ],
)
def test_misplaced_secret_is_rejected_and_not_echoed(tmp_path, text):
    with pytest.raises(WhipError) as raised:
        load_settings(tmp_path, text)

    assert "hunter2" not in str(raised.value)


def test_non_utf8_file_error_names_file(tmp_path):
    with pytest.raises(WhipError, match=r"whip\.toml is not UTF-8"):
        load_settings(tmp_path, 'pins = "p"'.encode("utf-16"))
