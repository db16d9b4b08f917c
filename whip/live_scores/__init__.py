"""Scores live runs and summarizes gauges."""
