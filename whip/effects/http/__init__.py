"""Captures the HTTP requests that users' code makes inside a run, such as those of a model's SDK."""
