"""Executes programs of the rule language. Pure: no I/O, clock or randomness."""
