"""Writes commits to the store and caches run state."""
