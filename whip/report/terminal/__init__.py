"""Terminal formatters, one module per command group."""
