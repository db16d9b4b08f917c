import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from whip.errors import WhipError
from whip.monitoring.claims_file import Claim, ClaimsFile


def format_entry(name="a", **fields):
    defaults = {"id": name, "metric": "m", "baseline": 0, "direction": "up", "status": "pending", "note": "why"}
    return "  - {" + ", ".join(f"{k}: {v}" for k, v in (defaults | fields).items() if v is not None) + "}\n"


def run_claims(workspace, entries, *options, metrics=None):
    workspace.write("improvements.yml", "# Ours.\nimprovements:\n" + "".join(entries))
    if metrics is not None:
        workspace.write("metrics.json", json.dumps(metrics))
    return workspace.cli("claims", "--metrics", "metrics.json", *options)


def test_claims_get_verdicts_and_claims_file_is_unchanged(workspace):
    entries = [
        format_entry("rose", metric="tests.added"),
        format_entry("flat", metric="tests.flaky"),
        format_entry("slower", metric="gauges.std.latency.mean", baseline=120, direction="down"),
        format_entry("absent", metric="tests.gone", baseline=5, direction="down"),
        format_entry("null", metric="tests.unknown", baseline=5, direction="down").replace("id: null", "id: 'null'"),
        format_entry("settled", metric="tests.added", direction="down", status="verified"),
    ]
    metrics = {"tests": {"added": 3, "flaky": 0, "unknown": None}, "gauges": {"std.latency": {"mean": "180"}}}

    rows = run_claims(workspace, entries, "--json", metrics=metrics).assert_exit_code(1).rows
    text = workspace.cli("claims", "--metrics", "metrics.json").assert_exit_code(1).out

    assert [(row["id"], row["now"], row["verdict"]) for row in rows] == [
        ("rose", 3, "verified"),
        ("flat", 0, "pending"),
        ("slower", 180, "regressed"),
        ("absent", None, "pending"),
        ("null", None, "pending"),
    ]
    assert text.startswith("6 claims in the ledger: 5 pending, 1 verified, 0 regressed, 0 abandoned")
    assert (workspace.root / "improvements.yml").read_text() == "# Ours.\nimprovements:\n" + "".join(entries)
    assert not (workspace.root / ".whip").exists()


def test_missing_metrics_file_leaves_claims_pending_with_warning(workspace):
    result = run_claims(workspace, [format_entry(baseline=5, direction="down")], "--json").assert_ok()
    assert [row["verdict"] for row in result.rows] == ["pending"]
    assert "warning" in result.err


@pytest.mark.parametrize("text", ["{", "[1]", ""])
def test_malformed_metrics_file_exits_2(workspace, text):
    workspace.write("metrics.json", text)
    assert "metrics.json" in run_claims(workspace, [format_entry()]).assert_exit_code(2).err


def test_six_errors_are_reported_together(workspace):
    entries = [
        format_entry("a", status="done"),
        format_entry("b", direction="sideways"),
        format_entry("c", baseline="lots"),
        format_entry("d", note=None),
        format_entry("a"),
        "  - just words\n",
    ]
    errors = run_claims(workspace, entries).assert_exit_code(2).err.splitlines()

    expected = [
        "`status` is 'done'",
        "`direction` is 'side",
        "`baseline` is 'lots'",
        "`note` is missing",
        "duplicate",
        "map",
    ]
    assert len(errors) == 6
    for number, (error, message) in enumerate(zip(errors, expected, strict=True), 1):
        assert f"improvements.yml:{number + 2}: entry {number}" in error and message in error and "expected" in error


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("baseline", text) for text in ("true", ".nan", "NaN", ".inf", "1e999", "[1]", "null")),
        *(("metric", text) for text in ("''", "'  '", "null", "group")),
        ("id", "''"),
        ("note", "' '"),
    ],
)
def test_invalid_field_value_exits_2(workspace, field, value):
    assert (
        f"`{field}`"
        in run_claims(workspace, [format_entry(**{field: value})], metrics={"group": {"a": 1}}).assert_exit_code(2).err
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [None, "", "improvements:", "improvements: {}", "improvements: none", "- a", "claims: []", "a: [", "[" * 50_000],
)
def test_claims_file_without_list_exits_2(workspace, text):
    if text is not None:
        workspace.write("improvements.yml", text)
    assert "improvements.yml" in workspace.cli("claims", "--metrics", "m.json").assert_exit_code(2).err


def test_bom_crlf_merge_keys_and_mixed_case_are_parsed(tmp_path):
    text = "\ufeffusual: &usual {status: Pending, direction: UP}\r\nimprovements:\r\n"
    text += "- <<: *usual\r\n  id: no\r\n  metric: m\r\n  baseline: 1e3\r\n  note: 2020-01-02\r\n  owner: me\r\n"
    (tmp_path / "l.yml").write_bytes(text.encode())
    assert ClaimsFile(tmp_path / "l.yml").parse_claims() == [Claim("no", "m", 1000, "up", "pending", "2020-01-02")]


BLOCK = "- id: a\n  metric: m\n  baseline: 1\n  direction: up\n  status: pending\n  note: "
LAYOUTS = [
    (
        f"# Top.\nimprovements:  # Why.\n{format_entry()}  # Between.\n"
        f"{format_entry('b')[:-1]}  # After.\n\n# End.\nowner: us\n"
    ),
    f"improvements:\n{BLOCK}why",
    f"improvements:\n{BLOCK}|\n    Two\n    lines\n\n# End.\n",
    f"\ufeffimprovements:\n{format_entry()}".replace("\n", "\r\n"),
    f"improvements: [{format_entry()[4:-1]}]  # One line.\n",
    "improvements: []  # None yet.\nowner: us\n",
    "improvements:\n# None yet.\n",
]


@pytest.mark.parametrize("before", LAYOUTS)
@settings(max_examples=8)
@given(note=st.text(min_size=1).map(lambda text: " ".join(text.split())).filter(bool))
def test_adding_claim_only_inserts_text(tmp_path, before, note):
    (tmp_path / "l.yml").write_bytes(before.encode())
    claims_file = ClaimsFile(tmp_path / "l.yml", may_be_new=True)

    after = claims_file.render_with_claims([Claim("new", "m", 0.5, "down", "pending", note, "123456789012")])

    letters = iter(after)
    assert all(letter in letters for letter in before.replace("[]", ""))
    *others, added = yaml.safe_load(after)["improvements"]
    assert others == (yaml.safe_load(before)["improvements"] or [])
    assert (added["note"], added["baseline"], added["release"]) == (note, 0.5, "123456789012")


def test_unsupported_layout_is_refused(tmp_path):
    (tmp_path / "l.yml").write_text("{improvements: []}")
    with pytest.raises(WhipError, match="add by hand"):
        ClaimsFile(tmp_path / "l.yml").render_with_claims([Claim("new", "m", 1, "up", "pending", "why", "abc")])


def test_claims_and_flags_commands_create_no_store(workspace):
    claim = "{id: a, metric: gauges.std.tokens.mean, baseline: 1, direction: down, status: pending, note: shorter}"
    workspace.write("improvements.yml", f"improvements: [{claim}]")
    assert workspace.cli("claims", "--json").assert_ok().json["verdict"] == "pending"
    assert workspace.cli("flags", "--json").assert_ok().rows == []
    assert not (workspace.root / ".whip").exists()
