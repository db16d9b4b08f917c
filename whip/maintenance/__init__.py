"""Store verification and data erasure."""
