import pytest

from tests.reports.sample_project import create_pinned_project


@pytest.fixture
def sample_workspace(workspace):
    return create_pinned_project(workspace)
