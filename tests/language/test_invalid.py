"""Compares the diagnostics of each program in `invalid/` with its `.txt` file. SAVE_DIAGNOSTICS=1 rewrites those."""

import os
from pathlib import Path

import pytest

from tests.language.checking import check_file
from whip.program.diagnostics import render_diagnostics

INVALID_DIRECTORY = Path(__file__).parent / "invalid"
UPDATE = "SAVE_DIAGNOSTICS" in os.environ


@pytest.mark.parametrize("program", sorted(INVALID_DIRECTORY.glob("*.whip")), ids=lambda path: path.stem)
def test_invalid_program_matches_diagnostics_snapshot(program):
    diagnostics, snapshot_path = check_file(INVALID_DIRECTORY, program.name).diagnostics, program.with_suffix(".txt")
    if UPDATE:
        snapshot_path.write_text(render_diagnostics(diagnostics) + "\n", encoding="utf-8")

    assert diagnostics
    assert render_diagnostics(diagnostics) + "\n" == snapshot_path.read_text(encoding="utf-8")
