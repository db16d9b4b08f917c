"""Audits a Python workflow. The human verdicts are simulated."""


def test_audit_counts_reviews_and_agreement_rescores_an_edited_gauge(pinned_triage):
    project = pinned_triage.project
    pending_reviews = project.settle("team_correct", program="new.py", audit=True).pending_reviews
    for pending in pending_reviews:
        project.review("team_correct", pending.run, passed=True)
    result = project.settle("team_correct", program="new.py", audit=True)
    assert (result.n, result.reviews, result.pending_reviews) == (40, len(pending_reviews), [])
    assert project.review_case(pending_reviews[0].run).outward[0]["target"] == "assign"
    pinned_triage.edit_file("new.py", '["team"] == record', '["team"] != record')
    assert project.agreement("team_correct", program="new.py").false_alarms == len(pending_reviews)
