"""The Python front end: executes `@whip.workflow` functions against the log."""
