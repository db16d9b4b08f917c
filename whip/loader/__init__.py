"""Loads a program with its includes, tools and models, and computes its version."""
