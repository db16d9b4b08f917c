import pytest

from tests.support.release_project import Desk


@pytest.fixture
def app(lab):
    return Desk(lab).pin()
