"""Reads inputs and labels from data files."""
