"""The commands of the manual's privacy page work in the starter project."""

import shlex

from tests.support.cli import Cli
from tests.support.docs_runner import Page


def test_documented_commands_leave_no_personal_data_in_pins(tmp_path):
    whip = Cli(tmp_path)
    whip("init", ".").assert_ok()
    for line in Page("privacy.md").get_blocks("sh")[0].splitlines():
        whip(*shlex.split(line)[1:]).assert_ok()
    texts = [path.read_text() for path in (tmp_path / "pins").glob("*.json")]
    assert [(".example" in text, "shop.test" in text) for text in texts] == [(True, False)] * 2
