"""Limits on source size and nesting. The limits on values are in `whip.schema.validation`."""

MAX_SOURCE_CHARACTERS = 8_000_000  # The total for a program and its includes.
MAX_NESTING = 64  # The nesting depth of brackets, blocks and operators, of includes, and of patterns.
MAX_BLOCK_DEPTH = 200  # A statement's depth in its rule: 1 per preceding `then`, 2 per enclosing block or action.
MAX_CLAUSES = 64  # `when` clauses per rule.
MAX_EXPANSION = 2_000_000  # Source characters added by repeated use of patterns, actions and shared blocks.
MAX_COMMAND_CHARACTERS = 100_000
MAX_ERRORS = 100  # Checking stops at this count, because later errors are mostly caused by earlier ones.
