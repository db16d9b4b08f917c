"""Benchmarks of whip against other runtimes and at growing sizes. See docs/performance.md."""
