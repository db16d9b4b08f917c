"""Determines and hashes the code and files that tools depend on."""
