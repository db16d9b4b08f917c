"""The async driver, group commit, recovery and the worker."""
