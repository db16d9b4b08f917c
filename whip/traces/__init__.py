"""Converts traces from other tools to recordings."""
