"""The compiler from `.whip` source to a type-checked program. It does no I/O."""
