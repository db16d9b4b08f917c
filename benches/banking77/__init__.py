"""A two-stage triage benchmark on Banking77: `python -m benches.banking77 DIRECTORY`."""
