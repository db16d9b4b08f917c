import random

import pytest

from tests.support.release_project import EXPECTED, OLD
from whip.monitoring.claim_evaluation import GaugeSeries
from whip.monitoring.claims_file import Claim
from whip.scoring.readings import Scale

METRIC = "gauges.correct.mean"


def run_live(app, name, times):
    app.workspace.project.run_many("main.whip", [{"question": {"id": f"{name}#{n}"}} for n in range(times)])
    app.workspace.close()


def write_claim(app, metric=METRIC, direction="up", baseline=0.2):
    fields = f"id: ours, metric: {metric}, baseline: {baseline}, direction: {direction}, status: pending, note: why"
    app.workspace.write("improvements.yml", f"# Kept.\nimprovements:\n  - {{{fields}}}  # Also kept.\n")


def get_verdicts(app, code=0):
    return [(row["verdict"], row["now"]) for row in app.whip("claims", "--json").assert_exit_code(code).rows]


@pytest.mark.slow
def test_release_records_claim_and_live_runs_verify_it(app):
    run_live(app, "greet", 8)
    write_claim(app, metric="ci.minutes")
    before = (app.root / "improvements.yml").read_text()
    app.set_answers(EXPECTED)

    released = app.require_approval().release("--claim", METRIC, "up", "--note", "Greet properly")

    (claim,) = released["claimed"]
    assert (claim["id"], claim["baseline"], claim["release"]) == ("greet-properly", 0.2, released["version"][:12])
    assert (app.root / "improvements.yml").read_text().startswith(before)
    assert get_verdicts(app)[1] == ("pending", None)
    run_live(app, "greet", 3)
    assert get_verdicts(app)[1] == ("pending", 1)
    run_live(app, "greet", 5)
    assert get_verdicts(app) == [("pending", None), ("verified", 1)]


def test_contradicted_claim_regresses_and_opens_one_flag(app):
    app.set_answers(EXPECTED)
    run_live(app, "greet", 8)
    app.set_answers(OLD)
    run_live(app, "greet", 8)
    write_claim(app, baseline=0.9)

    assert get_verdicts(app, 1) == get_verdicts(app, 1) == [("regressed", 0)]
    assert [(row["rule"], row["open"]) for row in app.whip("flags", "--json").rows][1:] == [("claim:ours", 1)]


def test_weakened_judge_does_not_verify_claim(app):
    run_live(app, "greet", 8)
    app.workspace.edit_file("main.whip", '["hello"', '["hi", "hello"')
    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    run_live(app, "greet", 8)
    write_claim(app)
    assert get_verdicts(app) == [("pending", 1)]


@pytest.mark.parametrize(
    ("metric", "message"),
    [("gauges.corect.mean", "did you mean `correct`"), ("gauges.correct", "group"), ("gauges.std.tokens", "group")],
)
def test_group_metric_or_unknown_gauge_exits_2(app, metric, message):
    write_claim(app, metric)
    assert message in app.whip("claims").assert_exit_code(2).err


@pytest.mark.parametrize("options", [(METRIC, "up"), ("gauges.none.mean", "up", "--note", "why")])
def test_invalid_claim_aborts_release(app, options):
    app.require_approval().approve()
    app.whip("release", "--claim", *options).assert_exit_code(2)
    assert (app.published, app.workspace.project.releases()) == ([], [])
    assert not (app.root / "improvements.yml").exists()


def test_refused_release_writes_no_claim(app):
    app.require_approval().whip("release", "--claim", METRIC, "up", "--note", "why").assert_exit_code(1)
    assert not (app.root / "improvements.yml").exists()


def sample_reading(rng, statistic, level):
    if statistic == "pass_rate":
        return float(rng.random() < level)
    return rng.lognormvariate(3 * level, 0.5)


def get_first_verdict(seed, statistic, before, after):
    """Return the first verdict other than pending when the claim is evaluated after every 50 runs."""
    rng = random.Random(seed)
    readings = list(enumerate(sample_reading(rng, statistic, before if n < 300 else after) for n in range(600)))
    baseline = GaugeSeries(Scale(), statistic, readings[:300]).summarize_since(0)[0]
    claim = Claim("ours", "m", baseline, "up", "pending", "why")
    verdicts = (
        GaugeSeries(Scale(), statistic, readings[:end]).evaluate_claim(claim, 300, "it").verdict
        for end in range(350, 601, 50)
    )
    return next((verdict for verdict in verdicts if verdict != "pending"), "pending")


@pytest.mark.parametrize("statistic", ["pass_rate", "mean", "p90"])
def test_noise_leaves_claim_pending_and_improvement_verifies_it(statistic):
    assert sum(get_first_verdict(seed, statistic, 0.7, 0.7) == "pending" for seed in range(100)) >= 90
    assert sum(get_first_verdict(seed, statistic, 0.7, 0.9) == "verified" for seed in range(20)) >= 19
