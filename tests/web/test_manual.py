from tests.support.docs_runner import Page, PageRunner


def test_ui_page_commands_succeed(tmp_path):
    reader = PageRunner(tmp_path).run_page(Page("ui.md"))

    assert {code for _, code in reader.exit_codes} == {0}
