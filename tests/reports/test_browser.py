import shutil

import pytest

from tests.reports.sample_project import create_pinned_project, edit_pin
from tests.support.project_fixture import TempWorkspace

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    with TempWorkspace(tmp_path_factory.mktemp("pages") / "shop") as workspace:
        create_pinned_project(workspace)
        for n in range(30):
            shutil.copy(workspace.root / "pins/hello-0.json", workspace.root / f"pins/copy-{n:02}.json")
            edit_pin(workspace, f"copy-{n:02}", scenario=f"copy-{n:02}")
        workspace.project.gate("new.whip", baseline="main.whip", out="out")
        workspace.project.settle("right", program="new.whip")
        workspace.project.report("new.whip")
        for n in range(8):
            edit_pin(workspace, f"refund-{n:02}", critical=n < 7, expected={"team": "general"})
        edit_pin(workspace, "hello-1", critical=True, expected={"team": "it’s unknown"})
        workspace.project.gate("new.whip", baseline="main.whip", out="blocked")
        workspace.project.report(
            workspace.write_variant("will answer", "answers", name="untried.whip"), out="empty.html"
        )
    return {
        "stored": workspace.root / "report.html",
        "gate": workspace.root / "out/report.html",
        "blocked": workspace.root / "blocked/report.html",
        "empty": workspace.root / "empty.html",
    }


@pytest.fixture
def open_report(browser, pages):
    """Yield a function that opens a page. The test fails if the page logs, throws or requests another file."""
    errors, contexts = [], []

    def open_page(page_name="stored", fragment="", **options):
        contexts.append(browser.new_context(offline=True, **options))
        page, address = contexts[-1].new_page(), pages[page_name].as_uri()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith(address) or errors.append(request.url))
        page.goto(address + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def get_case_names(page):
    return page.locator(".case .name b").all_text_contents()


@pytest.mark.parametrize("page_name", ["stored", "gate"])
def test_cases_can_be_filtered_and_searched(open_report, page_name):
    page = open_report(page_name)
    assert get_case_names(page)[:2] == ["parcel", "refund-00"] and len(get_case_names(page)) == 20
    page.get_by_role("button", name="Show more").click()
    assert len(get_case_names(page)) == 45

    page.get_by_role("radio", name="improved").check()
    assert len(get_case_names(page)) == 12
    page.get_by_role("searchbox").fill("ORDER 11")
    assert get_case_names(page) == ["refund-11"]
    page.get_by_label("Outcome").select_option("fail")
    assert page.get_by_role("status").inner_text() == "No case matches."
    page.get_by_role("link", name="shipping").click()
    assert get_case_names(page) == ["parcel"]


@pytest.mark.parametrize("page_name", ["stored", "gate"])
def test_case_dialog_shows_differences_readings_and_timeline(open_report, page_name):
    page = open_report(page_name)

    page.get_by_role("button", name="refund-03").click()

    case = page.get_by_role("dialog")
    assert case.locator("del").all_text_contents() == ["general", "general"]
    assert case.locator("ins").all_text_contents() == ["billing", "billing"]
    assert "judged billing will answer: refund order 3" in case.inner_text()
    assert 'classify(text "refund order 3")' in case.locator(".new .prefix").inner_text()
    assert case.locator(".new .cut").inner_text() == "cut at read"
    assert "send(body" in case.locator(".new .suffix .step.changed:has(.held)").inner_text()


def test_hostile_text_is_rendered_as_text(open_report):
    page = open_report("gate", "#case=parcel")

    shown = page.get_by_role("dialog").inner_text()

    assert "</script><script>window.pwned = 1</script>" in shown and "**bold**" in shown and "\\u001b[31m" in shown
    assert page.evaluate("window.pwned") is None and page.locator("img").count() == 0


def test_page_is_usable_by_keyboard(open_report):
    page = open_report()
    page.keyboard.press("/")
    page.keyboard.type("refund")
    for key in ("Enter", "ArrowDown", "j", "k", "Enter", "j"):
        page.keyboard.press(key)
    assert page.locator("#detail-name").inner_text() == "refund-02" and page.url.endswith("#case=refund-02")

    page.keyboard.press("Escape")

    page.locator(".case:focus", has_text="refund-02").wait_for()


@pytest.mark.parametrize("page_name", ["stored", "gate", "empty"])
def test_narrow_viewport_has_no_horizontal_overflow(open_report, page_name):
    page = open_report(page_name, "#case=parcel", viewport={"width": 360, "height": 740})

    assert page.evaluate("document.documentElement.scrollWidth") == 360
    overflows = page.locator("#detail-body, .scrolls").evaluate_all("ns => ns.map(n => n.scrollWidth - n.clientWidth)")
    assert not any(overflows)


def test_theme_follows_system_until_toggled(open_report):
    def get_background(page):
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light, dark = open_report(color_scheme="light"), open_report(color_scheme="dark")
    assert get_background(light) != get_background(dark)

    dark.get_by_role("button", name="light and dark").click()

    assert get_background(light) == get_background(dark)
    dark.reload()
    assert get_background(light) == get_background(dark)


def get_chips(page):
    return [text.strip() for text in page.locator(".chips label").all_inner_texts()]


def test_blocked_page_gives_reasons_and_links_every_error(open_report):
    page = open_report("blocked")

    assert page.locator(".sentence").inner_text() == (
        "Blocked because 7 critical cases regressed, 1 critical case failed and right may have regressed."
    )
    assert page.locator(".findings .badge.error:visible").count() == 9
    assert "The 45 cases have 15 distinct inputs. Duplicate inputs count once" in page.inner_text("#verdict")
    page.get_by_role("link", name="see the regressions").click()
    assert len(get_case_names(page)) == 9
    page.get_by_role("link", name="hello-1").click()
    page.get_by_role("dialog").get_by_role("heading", name="hello-1").wait_for()


def test_chips_count_critical_regressions_and_follow_search(open_report):
    page = open_report("blocked")
    assert get_chips(page) == ["all 45", "critical 8", "regressed 9", "improved 4", "unchanged 31"]

    page.get_by_role("searchbox").fill("refund")

    assert get_chips(page) == ["all 12", "critical 7", "regressed 8", "improved 4", "unchanged 0"]


def test_search_matches_curly_apostrophes_and_timeline_values(open_report):
    page = open_report("blocked")
    page.get_by_role("searchbox").fill("it's")
    assert get_case_names(page) == ["hello-1"]
    page.get_by_role("searchbox").fill('route(topic "parcel"')
    assert get_case_names(page) == ["parcel"]

    page.keyboard.press("Escape")

    assert page.locator(".case:focus").count() == 1 and get_case_names(page) == ["parcel"]


@pytest.mark.parametrize("fragment", ["", "#case=refund-03"])
def test_back_closes_case(open_report, fragment):
    page = open_report("gate", fragment)
    if not fragment:
        page.get_by_role("button", name="refund-03").click()
    page.keyboard.press("j")

    page.go_back()

    page.get_by_role("dialog").wait_for(state="hidden")
    assert page.url.endswith("report.html")
    page.go_forward()
    page.get_by_role("dialog").get_by_role("heading", name="refund-04").wait_for()


def test_filters_are_applied_after_returning_to_page(open_report):
    page = open_report("gate")
    page.get_by_role("radio", name="improved").check()
    page.get_by_role("searchbox").fill("order 11")

    page.goto("about:blank")
    page.go_back()

    assert page.get_by_role("radio", name="improved").is_checked() and get_case_names(page) == ["refund-11"]


def test_case_link_clears_filters_or_reports_unknown_name(open_report):
    page = open_report("gate")
    page.get_by_role("radio", name="improved").check()

    page.evaluate("location.hash = 'case=parcel'")
    page.get_by_role("dialog").get_by_role("heading", name="parcel").wait_for()
    page.evaluate("location.hash = 'case=absent'")

    page.get_by_role("alert").get_by_text("This report has no case named “absent”.").wait_for()
    assert page.get_by_role("dialog").count() == 0
