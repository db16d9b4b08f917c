"""No text makes `check` raise, and no program that it accepts makes the engine raise."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.language.checking import check_text
from tests.language.fuzzing import check_mutant, load_seed_programs


def test_mutants_are_rejected_or_run():
    accepted = sum(map(check_mutant, range(2500)))

    assert 100 < accepted < 2400


@pytest.mark.slow
def test_large_mutant_sample_is_rejected_or_runs():
    assert sum(map(check_mutant, range(10_000, 50_000))) > 2000


def test_truncated_program_returns_program_or_errors():
    for _, tokens in load_seed_programs()[::25]:
        for stop in range(0, len(tokens), 3):
            result = check_text(" ".join(text for _, text in tokens[:stop]))

            assert result.program or result.errors


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from(["", "workflow W ", "workflow W rule r when started => { ", 'workflow W assert "']), st.text())
def test_diagnostics_for_arbitrary_text_have_valid_locations(prefix, text):
    errors = check_text(prefix + text).errors

    assert errors
    for error in errors:
        assert 1 <= error.line <= len((prefix + text).splitlines()) + 1
        assert error.render().replace("\n", "").isprintable()


def test_unpaired_surrogate_is_reported_at_its_location():
    (error,) = check_text('workflow W() -> string\nrule r when started => { complete result "a\ud800" }').errors

    assert (error.line, error.column, error.source[-5:]) == (2, 44, 'a?" }')
