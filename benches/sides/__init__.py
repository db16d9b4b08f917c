"""One module per runtime, each with a `Driver` class that executes the same workload."""
