"""Times writing, opening and searching a report, by case count: `python -m benches.report`."""

import csv
import shutil
import time
from pathlib import Path

from benches.common import ROOT, WHIP, create_temp_directory, print_table, run_process
from tests.support.browser import launch_chromium


def prepare_project(directory, cases):
    """Copy the triage scenario to `directory`, pin `cases` tickets and run `whip suppose` on them."""
    source = ROOT / "scenarios/triage"
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("pins", ".whip"))
    tickets = list(csv.DictReader((source / "tickets.csv").read_text().splitlines()))
    with (directory / "many.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, tickets[0])
        writer.writeheader()
        writer.writerows(tickets[n % len(tickets)] | {"id": f"T-{n}"} for n in range(cases))
    run_process(
        [WHIP, "pin", "at", "assessed", "--from", "many.csv", "--expect-column", "priority", "--as", "t"], directory
    )
    run_process([WHIP, "suppose", "--all", "--program", "new.whip"], directory)


def time_action(page, action):
    """Return the milliseconds from calling `action` until `page` has rendered the next frame."""
    start_time = time.perf_counter()
    action()
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return (time.perf_counter() - start_time) * 1000


def measure_report(browser, directory, cases):
    prepare_project(directory, cases)
    written, file, page = run_process([WHIP, "report"], directory), directory / "report.html", browser.new_page()
    opening = time_action(page, lambda: page.goto(file.as_uri()))
    searching = time_action(page, lambda: page.get_by_role("searchbox").fill("charged"))
    showing = time_action(page, page.locator(".case").first.click)
    return f"{cases:,}", written.seconds, written.megabytes, file.stat().st_size / 1e6, opening, searching, showing


if __name__ == "__main__":
    with create_temp_directory() as directory, launch_chromium() as browser:
        rows = [measure_report(browser, Path(directory, str(cases)), cases) for cases in (500, 5000)]
    print_table(("Cases", "Write, s", "Memory, MB", "Page, MB", "Open, ms", "Search, ms", "Show a case, ms"), rows)
