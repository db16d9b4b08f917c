import pytest

from tests.support.docs_runner import Page, PageRunner


@pytest.mark.slow
def test_reports_page_commands_succeed(tmp_path):
    reader = PageRunner(tmp_path).run_page(Page("reports.md"))

    assert {code for _, code in reader.exit_codes} == {0}
