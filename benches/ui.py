"""Measures how long each page of `whip ui` takes to open in Chromium: `python -m benches.ui [RUNS]`."""

import sys
import tempfile
import time
from pathlib import Path

from benches.search import fill_store
from tests.support.browser import launch_chromium
from tests.support.project_fixture import TempWorkspace
from tests.web.sample_project import start_app

_REPEAT_COUNT = 5


def measure_page(tab, label, url):
    times = []
    for _ in range(_REPEAT_COUNT):
        started_at = time.perf_counter()
        assert tab.goto(url, timeout=0).ok
        times.append(time.perf_counter() - started_at)
    print(f"{label:<26}first {times[0]:6.2f} s, then median {sorted(times[1:])[_REPEAT_COUNT // 2]:.2f} s", flush=True)


def main():
    with tempfile.TemporaryDirectory() as directory, TempWorkspace(Path(directory, "project")) as workspace:
        (workspace.root / "whip.toml").unlink()
        workspace.cli("init", "--language", "whip").assert_ok()
        project, candidate = workspace.project, "new.whip"
        project.pin_from("tickets.csv", name="ticket", at="assessed", expect_columns=["team"])
        project.suppose(all=True, program=candidate)
        fill_store(project, int(sys.argv[1]) if sys.argv[1:] else 100_000)
        project.gauges()  # Scores the copied runs, as running them would have.
        run = project.runs(limit=1)[0].id
        pages = {
            "runs": "/?",
            "runs, common word": "/?search=teapot&",
            "runs, rare word": "/?search=P77X&",
            "runs, rare status": "/?status=parked&",
            "runs, failing a gauge": "/?failing=team_correct&",
            "run": f"/run?id={run}&",
            "pins": "/pins?",
            "pin": f"/pin?name={project.pins()[0].scenario}&",
            "review": "/review?",
            "experiments": "/experiments?",
            "comparison": f"/comparison?program={candidate}&",
        }
        with launch_chromium() as browser, start_app(workspace) as url:
            tab = browser.new_page()
            for label, path in pages.items():
                measure_page(tab, label, url.replace("/?", path))


if __name__ == "__main__":
    main()
