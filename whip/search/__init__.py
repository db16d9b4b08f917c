"""Searches runs by their text and by the fields of their inputs and results."""
