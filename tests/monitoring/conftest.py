import pytest

from tests.support.release_project import EXPECTED, ReleaseProject


@pytest.fixture
def app(workspace):
    """A project whose gauge needs no label and so scores live runs. It initially fails `greet`, `date` and `unit`."""
    app = ReleaseProject(workspace)
    workspace.edit_file(
        "main.whip", "result.text == expected.text", f"result.text in {list(EXPECTED.values())}".replace("'", '"')
    )
    return app.pin(["sum", "safety"])
