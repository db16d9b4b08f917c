"""Compares a candidate with a baseline and reports findings."""
