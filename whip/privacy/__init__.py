"""Keeps personal data and keys out of pins."""
