"""Reads and validates a project's settings from `whip.toml` and the environment."""
