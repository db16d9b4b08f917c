"""Signals, cancellations and resolutions sent to a run."""
