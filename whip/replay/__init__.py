"""Regeneration: replays a pin under a candidate program."""
