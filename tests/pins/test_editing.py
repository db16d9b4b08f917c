import pytest

from tests.reports.sample_project import create_project, run_and_pin
from whip.errors import WhipError


@pytest.fixture
def run(workspace):
    return run_and_pin(create_project(workspace), "refund", "refund order 1", tags=["money"])


def get_labels(workspace):
    (pin,) = workspace.project.pins()
    return pin.expected, pin.tags, pin.critical


def test_edit_replaces_only_given_labels(workspace, run):
    workspace.cli("edit", "refund", "--critical").assert_ok()
    assert get_labels(workspace) == ({"team": "billing"}, ("money",), True)
    workspace.cli("edit", "refund", "--expect", {"tone": "calm"}, "--tag", "a", "--tag", "b").assert_ok()
    assert get_labels(workspace) == ({"tone": "calm"}, ("a", "b"), True)
    workspace.cli("edit", "refund", "--expect", "null", "--no-tags", "--not-critical").assert_ok()
    assert get_labels(workspace) == (None, (), False)
    assert "nothing to change" in workspace.cli("edit", "refund").assert_exit_code(2).err
    assert "did you mean `refund`" in workspace.cli("edit", "refunds", "--critical").assert_exit_code(2).err


def test_edit_pin_rejects_stale_previous_labels(workspace, run):
    previous = {"expected": {"team": "billing"}, "tags": ["money"], "critical": False}
    workspace.project.edit_pin("refund", tags=["first"], previous=previous)

    with pytest.raises(WhipError, match=r'`tags` of the pin `refund` has been changed to \["first"\]'):
        workspace.project.edit_pin("refund", tags=["second"], critical=True, previous=previous)

    assert get_labels(workspace) == ({"team": "billing"}, ("first",), False)


def test_label_run_replaces_previous_label_unless_it_changed(workspace, run):
    result = workspace.cli("label", "--run", "last", "--expect", {"team": "billing", "tema": "x"}).assert_ok()
    assert result.out == "labelled 1 pin and 1 live run\n"

    with pytest.raises(WhipError, match="nothing was saved"):
        workspace.project.label_run(run.id, {"team": "other"}, previous=None)
    assert get_labels(workspace)[0] == {"team": "billing", "tema": "x"}

    workspace.project.label_run(run.id, {"team": "general"}, previous={"tema": "x", "team": "billing"})
    assert get_labels(workspace)[0] == {"team": "general"}
    assert workspace.project.failing("right") == []
