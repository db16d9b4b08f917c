import pytest

from tests.support.release_project import ReleaseProject


@pytest.fixture
def app(workspace):
    return ReleaseProject(workspace).pin()


@pytest.fixture
def versions(app):
    """The versions of two releases. The second is current and on disk."""
    app.require_approval()
    first = app.release()["version"]
    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    return first, app.release()["version"]
