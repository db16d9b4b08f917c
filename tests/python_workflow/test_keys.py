"""A key that is in no environment variable stays out of the store's programs and out of pins."""


def test_program_with_key_in_its_source_is_refused(workspace, write_app):
    key = "sk-" + "Zq81LmNo" * 4
    write_app(f"KEY = {key!r}\n\n@whip.workflow\ndef answer() -> int:\n    return 1\n")

    error = workspace.cli("run", "app.py").assert_exit_code(2).err

    assert "app.py:8 has text in the format of a key" in error
    assert key not in error


def test_pin_refuses_token_in_field_named_like_key(workspace, write_app):
    write_app("@whip.workflow\ndef answer(api_key: str, order: str) -> int:\n    return 1\n")
    workspace.project.run("app.py", {"api_key": "3f9a" * 8, "order": "7b2c" * 8})

    error = workspace.cli("pin", "last", "--as", "case").assert_exit_code(2).err

    assert "input.api_key" in error
    assert "input.order" not in error
