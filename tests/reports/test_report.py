import json
import subprocess
from html.parser import HTMLParser

import pytest

from tests.reports.sample_project import HOSTILE, create_project, edit_pin, parse_page_data, run_and_pin
from tests.support.model_server import ModelServer

MODEL_GAUGE = 'gauge kind { judge via prompt "Is the reply kind?"  expect P(ok) at least 0.5 }\ngauge right {'


def read_page(workspace, name="report.html"):
    return (workspace.root / name).read_text(encoding="utf-8")


def test_report_lists_regressions_first_without_calling_tools(sample_workspace):
    sample_workspace.cli("suppose", "--all", "--program", "new.whip").assert_ok()
    sample_workspace.pop_call_counts()

    report_json = sample_workspace.cli("report", "--program", "new.whip", "--json").assert_ok().json

    assert sample_workspace.pop_call_counts() == {}
    assert (report_json["verdict"], report_json["file"]) == ("not settled", str(sample_workspace.root / "report.html"))
    assert report_json["changes"] == {"regressed": 1, "improved": 12, "unchanged": 2}
    assert [report_json["cases"][0][key] for key in ("case", "old", "new")] == ["parcel", "pass", "fail"]


def test_timeline_has_replayed_prefix_cut_and_held_effect(sample_workspace):
    sample_workspace.project.suppose("refund-00", program="new.whip")

    (case,) = sample_workspace.project.report("new.whip").cases

    old, new = case.old.timeline, case.new.timeline
    assert old.steps[: old.cut] == new.steps[: new.cut]
    assert [step.kind for step in new.steps[: new.cut]] == ["fact", "rule", "effect", "fact", "mark"]
    assert [step.world for step in old.steps if step.world] == ["executed"]
    assert [(step.text, step.world) for step in new.steps if step.world] == [
        ('send(body "billing will answer: refund order 0")', "held")
    ]
    assert case.new.readings["right"].reason == "judged billing will answer: refund order 0"


@pytest.mark.parametrize(("program", "verdict"), [("new.whip", "certified"), ("main.whip", "refuted")])
def test_curve_matches_settle_result(sample_workspace, program, verdict):
    for n in range(12, 24):
        run_and_pin(sample_workspace, f"refund-{n}", f"refund order {n}")
    sample_workspace.project.suppose(all=True, program=program)
    settled = sample_workspace.project.settle("right", program=program)

    report = sample_workspace.project.report(program)

    (shown,) = report.settled
    assert report.verdict == shown.verdict == settled.verdict == verdict
    assert [point.x for point in shown.curve] == [draw.x for draw in settled.draws]
    assert (shown.curve[-1].e_met, shown.curve[-1].e_not) == (settled.e_met, settled.e_not)


@pytest.mark.parametrize(
    ("change", "stale_reason"),
    [
        (lambda workspace: run_and_pin(workspace, "late", "parcel again"), "the pins have changed"),
        (lambda workspace: workspace.edit_file("new.whip", "at least 0.5", "at least 0.9"), "the bar has changed"),
        (lambda workspace: workspace.edit_file("judges.py", "judged", "saw"), "the judge has changed"),
    ],
)
def test_stale_certificate_is_reported_as_not_settled(sample_workspace, change, stale_reason):
    assert sample_workspace.project.settle("right", program="new.whip").verdict == "certified"
    change(sample_workspace)

    report = sample_workspace.project.report("new.whip")

    assert (report.verdict, report.settled[0].stale) == ("not settled", stale_reason)
    assert stale_reason in read_page(sample_workspace) and "Certified" not in read_page(sample_workspace)


def test_one_of_two_bars_certified_is_partly_certified(sample_workspace):
    sample_workspace.edit_file(
        "new.whip", "gauge right {", "gauge other { judge via expr true  expect P(ok) at least 0.5 }\ngauge right {"
    )
    sample_workspace.project.settle("right", program="new.whip")

    assert sample_workspace.project.report("new.whip").verdict == "partly certified"


def test_report_selects_default_program_or_last_evaluated(sample_workspace):
    assert sample_workspace.cli("report", "--json").assert_ok().json["verdict"] == "no evidence"
    sample_workspace.project.suppose("parcel", program="new.whip")
    outcome = sample_workspace.cli("report", "--json").assert_ok()
    assert outcome.json["program"] == "new.whip" and "tried last" in outcome.err

    sample_workspace.project.suppose("hello-0")
    sample_workspace.project.suppose("hello-1", program="new.whip")
    assert [case["case"] for case in sample_workspace.cli("report", "--json").assert_ok().json["cases"]] == ["hello-0"]


def test_report_selects_gate_candidate_until_baseline_is_settled(sample_workspace):
    sample_workspace.project.gate("new.whip", baseline="main.whip")
    outcome = sample_workspace.cli("report", "--json").assert_ok()
    assert outcome.json["program"] == "new.whip" and "its latest gate passed, against main.whip" in outcome.err

    sample_workspace.project.settle("right")
    assert sample_workspace.cli("report", "--json").assert_ok().json["program"] == "main.whip"


def test_invalid_program_is_error_despite_stored_version(sample_workspace):
    sample_workspace.project.suppose("parcel")
    sample_workspace.edit_file("main.whip", "t.text)", "t.txet)")

    assert "txet" in sample_workspace.cli("report").assert_exit_code(1).err


def test_candidate_moved_over_default_program_keeps_evidence(sample_workspace):
    sample_workspace.project.settle("right", program="new.whip")
    (sample_workspace.root / "new.whip").replace(sample_workspace.root / "main.whip")

    report_json = sample_workspace.cli("report", "--json").assert_ok().json

    assert (report_json["program"], report_json["verdict"]) == ("main.whip", "certified")


def test_unscored_model_gauge_does_not_make_cases_unverified(sample_workspace):
    sample_workspace.edit_file("new.whip", "gauge right {", MODEL_GAUGE)
    sample_workspace.project.settle("right", program="new.whip")

    report = sample_workspace.project.report("new.whip")

    assert "improved" in report.changes and "unverified" not in report.changes
    assert any("`kind` has no reading" in note for note in report.notes)


def test_case_without_gauges_is_uncompared(sample_workspace):
    sample_workspace.write_program(
        (sample_workspace.root / "new.whip").read_text().partition("gauge right")[0], "new.whip"
    )
    sample_workspace.project.suppose("parcel", program="new.whip")

    assert sample_workspace.project.report().changes == {"uncompared": 1}


def test_edited_program_has_no_evidence(sample_workspace):
    sample_workspace.project.settle("right", program="new.whip")
    sample_workspace.edit_file("new.whip", "will answer", "answers")

    report = sample_workspace.project.report("new.whip")

    assert (report.verdict, report.cases, report.settled) == ("no evidence", [], [])


def test_report_calls_no_model_and_labels_uncompared_cases(workspace):
    with ModelServer(lambda request: {"ok": True, "reason": "it is kind"}) as server:
        create_project(workspace).edit_file("main.whip", "gauge right {", MODEL_GAUGE)
        workspace.write("whip.toml", 'program = "main.whip"\n' + server.format_toml())
        run_and_pin(workspace, "one", "hello you")
        workspace.project.settle("kind")
        request_count = len(server.requests)

        (case,) = workspace.project.report().cases

        assert len(server.requests) == request_count > 0
    assert (case.change, case.old.readings["kind"].mark) == ("uncompared", "unscored")
    assert case.new.readings["kind"].reason == "it is kind"


def test_sealed_pin_content_requires_sealed_flag(sample_workspace):
    run_and_pin(sample_workspace, "holdout", "parcel for SECRET-STREET", critical=True, tags=["SECRET-TAG"])
    edit_pin(sample_workspace, "holdout", sealed=True)
    sample_workspace.cli("settle", "right", "--program", "new.whip", "--sealed").assert_exit_code(3)
    sample_workspace.cli("gate", "--program", "new.whip", "--out", "out").assert_exit_code(1)

    for flags in (["--program", "new.whip"], ["--gate", "out"]):
        assert "SECRET" not in sample_workspace.cli("report", *flags, "--json").assert_ok().out + read_page(
            sample_workspace
        )
        sample_workspace.cli("report", *flags, "--sealed").assert_ok()
        assert "SECRET-STREET" in read_page(sample_workspace)
    assert "SECRET" not in read_page(sample_workspace, "out/report.html")
    assert parse_page_data(read_page(sample_workspace, "out/report.html"))["cases"][0]["change"] == "critical"


def test_gate_page_matches_json_and_renders_without_store(sample_workspace):
    edit_pin(sample_workspace, "parcel", critical=True)
    gate = (
        sample_workspace.cli("gate", "--program", "new.whip", "--baseline", "main.whip", "--out", "out", "--json")
        .assert_exit_code(1)
        .json
    )
    sample_workspace.close()
    (sample_workspace.root / ".whip").rename(sample_workspace.root / ".elsewhere")
    sample_workspace.cli("report", "--gate", "out/gate.json").assert_ok()

    for page in (read_page(sample_workspace, "out/report.html"), read_page(sample_workspace)):
        assert "<h1>Blocked</h1>" in page and "critical-regression:right" in page
        shown = {(case["case"], case["change"]) for case in parse_page_data(page)["cases"]}
        assert shown == {(case["case"], case["change"]) for case in gate["cases"]}
    assert not (sample_workspace.root / ".whip/store.db").exists()


def test_compare_writes_page(workspace):
    workspace.write("old.csv", "case,output,expected\na,yes,yes\n")
    workspace.write("new.csv", "case,output,expected\na,no,yes\n")

    workspace.cli("compare", "old.csv", "new.csv", "--out", "out").assert_exit_code(3)

    (case,) = parse_page_data(read_page(workspace, "out/report.html"))["cases"]
    assert (case["change"], case["old"]["result"], case["new"]["result"]) == ("regressed", "yes", "no")


class TagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


def test_page_escapes_hostile_text_and_is_self_contained(sample_workspace):
    edit_pin(sample_workspace, "parcel", expected={"team": "shipping", HOSTILE: HOSTILE}, tags=[HOSTILE])
    sample_workspace.cli("gate", "--program", "new.whip", "--out", "out").assert_ok()
    sample_workspace.cli("report", "--program", "new.whip").assert_ok()

    for page in (read_page(sample_workspace), read_page(sample_workspace, "out/report.html")):
        tags = TagCollector(page).tags
        assert [tag for tag, _ in tags if tag in ("script", "img")] == ["script"] * 3
        assert not [name for _, attrs in tags for name in attrs if name.startswith("on") or name == "src"]
        assert all(attrs["href"].startswith(("#", "data:")) for _, attrs in tags if "href" in attrs)
        assert not set("\x1b\x07\x9b\u202e") & set(page)
        assert parse_page_data(page)["cases"][0]["input"] == {"ticket": {"text": f"parcel {HOSTILE}"}}


def test_live_rates_mark_releases_and_drift(sample_workspace):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", sample_workspace.root / "key"], check=True)
    sample_workspace.write("approvers", f"owner {(sample_workspace.root / 'key.pub').read_text()}")
    sample_workspace.write("whip.toml", 'program = "new.whip"\n[release]\napprovers = "approvers"\n')
    project = sample_workspace.project
    assert project.settle("right").verdict == "certified" and project.gate().passed
    project.approve(key="key")
    project.release()
    project.run_many("new.whip", [{"text": f"parcel {n}"} for n in range(30)])

    (live,) = project.report().live

    assert live.n == 45
    assert [(window.n, window.mean) for window in live.stretches] == [(15, pytest.approx(1)), (10, 0), (10, 0), (10, 0)]
    release, drift = live.moments
    assert (release.kind, release.place, drift.kind) == ("release", 15, "drift") and drift.place > 15
    assert 'class="column drift' in read_page(sample_workspace)


def test_pruned_regeneration_keeps_readings(sample_workspace):
    sample_workspace.project.settle("right", program="new.whip")
    sample_workspace.cli("prune", "--older-than", "0s", "--apply").assert_ok()

    report = sample_workspace.project.report("new.whip")

    assert report.verdict == "certified"
    assert all(case.new.timeline is None and "pruned" in case.new.reason for case in report.cases)


def test_default_output_does_not_overwrite_user_file(sample_workspace):
    sample_workspace.write("report.html", "mine")

    assert "left alone" in sample_workspace.cli("report").assert_exit_code(2).err
    assert "cannot write" in sample_workspace.cli("report", "--out", "pins").assert_exit_code(2).err
    assert read_page(sample_workspace) == "mine"
    assert json.loads(sample_workspace.cli("report", "--out", "a/b.html", "--json").assert_ok().out)["file"] == str(
        sample_workspace.root / "a/b.html"
    )


def test_out_does_not_overwrite_program_or_pin(sample_workspace):
    for name in ("new.whip", "pins/parcel.json"):
        before = read_page(sample_workspace, name)
        assert "left alone" in sample_workspace.cli("report", "--out", name).assert_exit_code(2).err
        assert read_page(sample_workspace, name) == before
    sample_workspace.write("mine.html", "mine")
    sample_workspace.cli("report", "--out", "mine.html").assert_ok()
    assert "cases" in parse_page_data(read_page(sample_workspace, "mine.html"))


def test_long_input_is_stored_once_and_truncated_in_steps(workspace):
    text = "refund " + "word " * 20_000
    run_and_pin(create_project(workspace), "long", text)
    workspace.project.suppose("long", program="new.whip")

    (case,) = workspace.project.report("new.whip").cases

    assert case.input == {"ticket": {"text": text}}
    assert max(len(step.text + step.value) for side in (case.old, case.new) for step in side.timeline.steps) < 5000


def test_report_without_runs_fails_and_creates_no_store(workspace):
    assert "nothing has run yet" in create_project(workspace).cli("report").assert_exit_code(2).err
    assert not (workspace.root / ".whip").exists()
