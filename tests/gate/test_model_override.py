"""Tests that a `--model` override that could have no effect is refused."""


def test_model_override_with_no_model_call_is_an_error(app):
    app.configure('[models.small]\napi = "openai"\nmodel = "small"\nbase_url = "http://127.0.0.1:9/v1"')

    for command in (["settle", "correct"], ["suppose", "--all"], ["gate"]):
        assert "nothing to swap" in app.whip(*command, "--model", "small").assert_exit_code(2).err
