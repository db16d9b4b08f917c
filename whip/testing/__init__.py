"""Runs a program's `test` blocks on the real driver."""
