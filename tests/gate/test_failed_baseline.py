import pytest

from tests.support.release_project import EXPECTED, get_finding_rules


@pytest.mark.slow
@pytest.mark.parametrize(("baseline_answers", "rules"), [({}, ["unverified:baseline-failed"]), ({"sum": "4"}, [])])
@pytest.mark.both_front_ends
def test_baseline_that_raises_on_every_case_is_unverified(app, baseline_answers, rules):
    app.set_answers(baseline_answers)
    app.commit()
    app.set_answers(EXPECTED)
    gate = app.whip("gate", "--baseline", "main", "--json").assert_exit_code(len(rules)).json
    assert get_finding_rules(gate) == rules
