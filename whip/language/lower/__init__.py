"""Lowers the syntax tree to IR: resolves names, checks types and removes syntactic sugar."""
