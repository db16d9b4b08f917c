"""Collects `test` blocks and pins as pytest tests.

pytest imports this module wherever whip is installed, so the rest of the plugin is imported only when enabled.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("whip")
    for flag, setting, help_text in (
        ("--whip", "whip_tests", "Collect the `test` blocks of .whip files."),
        ("--whip-pins", "whip_pins", "Collect pins: each is regenerated, which may call models, and judged."),
    ):
        group.addoption(flag, action="store_true", dest=setting, help=help_text)
        parser.addini(setting, help_text, type="bool", default=False)
    group.addoption("--whip-program", metavar="FILE", help="The program to try the pins on, if not the project's own.")
    group.addoption("--whip-model", metavar="[A=]B", action="append", help="For pins, as whip's --model.")


def pytest_configure(config: pytest.Config) -> None:
    tests, pins = (config.getoption(setting) or config.getini(setting) for setting in ("whip_tests", "whip_pins"))
    is_named = any(argument.partition("::")[0].endswith(".whip") for argument in config.args)
    if tests or pins or is_named:
        from whip.pytest_plugin.collect import CollectionPlugin

        config.addinivalue_line("markers", "whip_test: a `test` block of a .whip file")
        config.addinivalue_line("markers", "whip_pin: a pin, regenerated and judged")
        config.pluginmanager.register(CollectionPlugin(config, tests=tests, pins=pins))
