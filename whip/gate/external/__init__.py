"""Compares output files that other tools produced."""
