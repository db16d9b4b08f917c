"""Claims and flags, evaluated after a release."""
