"""Runs a baseline in a separate process."""
