import shutil
from pathlib import Path

SCENARIOS = Path(__file__).parents[2] / "scenarios"


def copy_example(name, workspace, port):
    """Copy the scenario `name` into the test project, point its models at `port`, and return the CLI."""
    ignored = shutil.ignore_patterns(".whip", "__pycache__", "shop.db*")
    shutil.copytree(SCENARIOS / name, workspace.root, dirs_exist_ok=True, ignore=ignored)
    workspace.edit_file("whip.toml", "127.0.0.1:8089", f"127.0.0.1:{port}")
    return workspace.cli
