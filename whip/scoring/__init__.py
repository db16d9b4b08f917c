"""Gauges, judges and readings."""
