"""Traverses IR nodes."""

from collections.abc import Iterator

import msgspec

from whip.language.ir import Node


def walk_nodes(code: object) -> Iterator[Node]:
    """Yield every node in `code` (a node, or a tuple or dict of nodes) in pre-order."""
    pending = [code]
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            yield item
            if type(item).__name__ != "Const":
                pending.extend(reversed(msgspec.structs.astuple(item)))
        elif isinstance(item, tuple):
            pending.extend(reversed(item))
        elif isinstance(item, dict):
            pending.extend(reversed(item.values()))
