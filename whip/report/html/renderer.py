"""Renders a report as an HTML page with inline styles, script and data."""

from errno import EEXIST, EISDIR, ENOTDIR
from pathlib import Path
from typing import Any

import msgspec
from markupsafe import Markup
from msgspec import structs

from whip.errors import WhipError
from whip.files import write_files
from whip.report.html import verdict_text
from whip.report.html.conversations import ConversationEncoder
from whip.report.html.groups import build_groups, summarize_costs
from whip.report.html.templates import create_environment, encode_json, render_template
from whip.report.html.view_model import MAX_TEXT_LENGTH, Report, ReportSide
from whip.report.terminal import formatting, gate
from whip.report.timeline import Step

COMPONENT_SCRIPTS = ("values.js", "components.js")
_CASE_SCRIPTS = (*COMPONENT_SCRIPTS, "detail.js", "cases.js", "navigation.js")
_MAX_STEPS = 300


def render_page(report: Report) -> bytes:
    return render_template(create_environment(), "report.html.jinja", list_scripts(report), build_context(report))


def list_scripts(report: Report) -> tuple[str, ...]:
    """Return the names of the scripts that the sections of `report` need."""
    return _CASE_SCRIPTS if report.cases else ()


def build_context(report: Report) -> dict[str, Any]:
    """Return the variables that `sections.html.jinja` needs to show `report`."""
    groups, keys = build_groups(report.cases)
    has_lead = report.kind == "evidence" and report.settled and report.settled[0].curve
    gauges = gate.select_gauges(report.result) if report.cases else []
    return {
        "report": report,
        "result": report.result,
        "verdict": verdict_text.build_verdict_text(report),
        "sides": _get_side_labels(report),
        "lead": report.settled[0] if has_lead else None,
        "others": report.settled[1:] if has_lead else report.settled,
        "gauges": [summary for summary in gauges if summary.exam.owner != "whip"],
        "groups": groups,
        "costs": summarize_costs(report.cases),
        "data": Markup(_encode_data(report, keys)),
    }


def write_page(report: Report, file: Path) -> Path:
    page = render_page(report)
    try:
        write_files({file: page})
    except OSError as error:
        hint = "--out names a file, such as report.html" if error.errno in (EISDIR, ENOTDIR, EEXIST) else None
        raise WhipError(f"cannot write {file}: {error.strerror}", hint) from None
    return file


def _get_side_labels(report: Report) -> tuple[str, str]:
    return ("Recorded", "Regenerated") if report.result.baseline.kind == "recordings" else ("Baseline", "Candidate")


def _encode_data(report: Report, groups: list[list[str]]) -> str:
    """Return the JSON that the page's JavaScript reads. Timelines share most steps, so they index one list of steps."""
    step_indexes: dict[Step, int] = {}

    def encode_side(report_side: ReportSide) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(structs.replace(report_side, timeline=None))
        if timeline := report_side.timeline:
            steps, half = timeline.steps, _MAX_STEPS // 2
            cut, gap = timeline.cut, len(steps) - _MAX_STEPS
            if gap > 0:
                steps = [
                    *steps[:half],
                    Step("note", f"{gap:,} steps are left out: `whip log` has them"),
                    *steps[-half:],
                ]
                cut = cut if cut <= half else max(half + 1, cut - gap + 1)
            data |= {"steps": [step_indexes.setdefault(step, len(step_indexes)) for step in steps], "cut": cut}
        return data

    conversations = ConversationEncoder()
    cases = [
        structs.asdict(case)
        | {"old": encode_side(case.old), "new": encode_side(case.new), "groups": keys}
        | {"conversation": conversations.encode_case(case)}
        for case, keys in zip(report.cases, groups, strict=True)
    ]
    steps = [
        structs.replace(
            s,
            text=formatting.truncate_text(s.text, MAX_TEXT_LENGTH),
            value=formatting.truncate_text(s.value, MAX_TEXT_LENGTH),
        )
        for s in step_indexes
    ]
    shared = {"steps": steps, "messages": conversations.messages, "media": list(conversations.media_indexes)}
    text = encode_json({"sides": _get_side_labels(report), "cases": cases, **shared})
    return text.replace("<", "\\u003c")  # `<` could close the script element that contains the data.
