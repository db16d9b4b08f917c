"""Evaluates a program on pins: `suppose` and `settle`."""
