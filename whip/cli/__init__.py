"""Thin click commands over the API, loaded on demand."""
