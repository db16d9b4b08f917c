"""Uses `whip ui` in Chromium. The verdicts that these tests give are simulated."""

import json
from urllib.parse import urlsplit

import pytest

from tests.reports.sample_project import HOSTILE
from tests.support.model_server import Hang
from tests.web.sample_project import pin_tickets, start_app

pytestmark = pytest.mark.browser


@pytest.fixture
def open_tab(browser):
    """Yield a function that opens a section. The test fails if a tab logs, throws or requests another origin."""
    errors, context = [], browser.new_context(viewport={"width": 390, "height": 800})

    def open_section(url, section="Runs"):
        tab, host = context.new_page(), urlsplit(url).netloc
        tab.on("console", lambda message: errors.append(message.text))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("request", lambda request: urlsplit(request.url).netloc == host or errors.append(request.url))
        tab.goto(url)
        click_and_load(tab, tab.get_by_role("link", name=section, exact=True))
        return tab

    yield open_section
    context.close()
    assert errors == []


def click_and_load(tab, control):
    with tab.expect_navigation():
        control.click()
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


def submit_form(tab, name):
    click_and_load(tab, tab.get_by_role("button", name=name, exact=True))


def press_and_load(tab, key):
    with tab.expect_navigation():
        tab.keyboard.press(key)


def test_run_is_found_labelled_and_pinned_and_survives_restart(workspace, model_server, open_tab):
    for text in ("Where is my parcel?", f"A teapot refund {HOSTILE}", "Hello"):
        workspace.project.run("main.whip", {"text": text})
    label = {"team": "billing", "note": "</textarea><script>window.pwned = 3</script>\n\u202e"}

    with start_app(workspace) as url:
        tab = open_tab(url)
        tab.keyboard.press("/")
        tab.keyboard.type("teapot")
        press_and_load(tab, "Enter")
        assert tab.locator(".item").count() == 1
        tab.keyboard.press("j")
        press_and_load(tab, "Enter")
        shown = tab.inner_text("main")
        assert (
            "<script>window.pwned = 1</script>" in shown
            and "**bold**" in shown
            and "1 model call for $0.00018" in shown
        )
        entries = tab.locator("li.message, li.cut").evaluate_all("nodes => nodes.map(node => node.className)")
        assert entries == ["message tool", "cut", "message user", "message assistant", "message tool"]
        tab.get_by_label("Expected").fill(json.dumps(label))
        submit_form(tab, "Save label")
        tab.get_by_label("Name").fill("teapot")
        tab.get_by_label("Tags").fill("money\nkitchen")
        submit_form(tab, "Pin")
        assert tab.evaluate("window.pwned") is None and tab.locator("img").count() == 0

    with start_app(workspace) as url:
        assert open_tab(url).get_by_text("labelled", exact=True).count() == 1
        tab = open_tab(url, "Pins")
        click_and_load(tab, tab.get_by_role("link", name="teapot"))
        tab.get_by_label("Critical").check()
        submit_form(tab, "Save")
    (pin,) = workspace.project.pins()
    assert (pin.mark, pin.expected, pin.tags, pin.critical) == ("read", label, ("money", "kitchen"), True)


@pytest.mark.parametrize(("section", "button"), [("Runs", "Save label"), ("Pins", "Save")])
def test_second_tab_does_not_overwrite_first(workspace, model_server, open_tab, section, button):
    pin_tickets(workspace, 1)
    with start_app(workspace) as url:
        first, second = open_tab(url, section), open_tab(url, section)
        for tab, team in ((first, "first"), (second, "second")):
            click_and_load(tab, tab.locator(".item"))
            tab.get_by_label("Expected").fill(json.dumps({"team": team}))

        submit_form(first, button)
        second.get_by_role("button", name=button).click()

        assert 'has been changed to {"team": "first"}' in second.get_by_role("alert").inner_text()
        assert "second" in second.get_by_label("Expected").input_value()
    assert workspace.project.pins()[0].expected == {"team": "first"}


def start_review(open_tab, url):
    tab = open_tab(url, "Review")
    submit_form(tab, "Start or continue")
    tab.locator("#case-name").wait_for()
    return tab


def give_verdict(tab, key):
    press_and_load(tab, key)
    tab.get_by_role("heading", name="Evidence").wait_for()


def test_queue_is_reviewed_by_keyboard_to_a_certificate(workspace, model_server, open_tab):
    pin_tickets(workspace, 40)
    with start_app(workspace) as url:
        tab = start_review(open_tab, url)
        stale_tab, first_case = open_tab(url, "Review"), tab.inner_text("#case-name")
        assert "courteous" not in tab.content()

        tab.keyboard.type("rtoo vague")
        for key in ("Enter", "Escape"):
            tab.keyboard.press(key)
        give_verdict(tab, "f")
        assert "You fail Judge pass" in " ".join(tab.inner_text("#last-verdict").split())
        stale_tab.keyboard.press("p")
        assert "nothing was saved" in stale_tab.get_by_role("alert").inner_text()
        (review,) = [json.loads(file.read_text()) for file in workspace.root.glob("pins/reviews/*/*.json")]
        assert (review["scenario"], review["passed"], review["reason"]) == (first_case, False, "too vague")

        give_verdict(tab, "u")
        assert tab.inner_text("#case-name") == first_case
        give_verdict(tab, "p")
        curve, next_case = tab.locator(".dot.for").get_attribute("title"), tab.inner_text("#case-name")

    with start_app(workspace) as url:
        tab = start_review(open_tab, url)
        assert (tab.locator(".dot.for").get_attribute("title"), tab.inner_text("#case-name")) == (curve, next_case)
        while tab.locator("#case-name").count():
            give_verdict(tab, "p")
        assert tab.inner_text("h1") == "Certified" and tab.locator(".dot.for").get_attribute("title") != curve
    assert workspace.project.settle("helpful", audit=True).verdict == "certified"


def test_experiment_is_capped_stopped_resumed_and_compared(workspace, model_server, open_tab):
    pin_tickets(workspace, 4)
    workspace.project.suppose(all=True)
    workspace.pop_call_counts()
    with start_app(workspace) as url:
        tab = open_tab(url, "Experiments")
        tab.get_by_role("combobox", name="Program").select_option("new.whip")
        tab.get_by_label("Maximum spend").fill("0")
        submit_form(tab, "Start")
        tab.get_by_text("paused at the cap").wait_for()

        model_server.requests.clear()
        model_server.queue_replies(Hang())
        tab.get_by_label("Maximum spend").fill("5")
        submit_form(tab, "Start")
        tab.get_by_text("3 of 4 cases").wait_for()
        submit_form(tab, "Stop")
        assert "was stopped" in tab.get_by_role("alert").inner_text()

        submit_form(tab, "Start")
        click_and_load(tab, tab.get_by_role("link", name="Read the cases"))
        tab.get_by_label("Old version").select_option("main.whip")
        submit_form(tab, "Compare")
        tab.get_by_role("button", name="order-02").click()
        assert "Dear customer, thank" in tab.get_by_role("dialog").locator("ins").all_inner_texts()
        assert "baseline: main.whip" in tab.inner_text("#verdict")
    assert sum("warmly" in request.prompt for request in model_server.requests if not request.schema) == 5
    assert workspace.pop_call_counts() == {}
