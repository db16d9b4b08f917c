"""Signed approval receipts and trust checks."""
