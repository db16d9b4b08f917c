import pytest

from tests.web.sample_project import create_project


@pytest.fixture
def model_server(workspace):
    with create_project(workspace) as server:
        yield server
