"""Locates and imports a project's Python modules."""
