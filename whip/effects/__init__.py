"""Executes a run's effects: tool calls, commands and model calls."""
