"""Table definitions and queries, one module per table group."""
