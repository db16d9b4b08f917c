"""Hashes types, and code that refers to types, by their content."""

from hashlib import sha256

import msgspec

from whip.schema.types import ClassType, SumType


def compute_digest(code: object) -> str:
    """Return a 16-digit hash of `code` (IR or a type) and of every class that it references."""
    return compute_full_digest(code)[:16]


def compute_full_digest(code: object) -> str:
    indexes: dict[ClassType | SumType, int] = {}
    named_types: list[ClassType | SumType] = []

    def assign_index(named_type: ClassType | SumType) -> int:
        if named_type not in indexes:
            indexes[named_type] = len(named_types)
            named_types.append(named_type)
        return indexes[named_type]

    encode = msgspec.json.Encoder(enc_hook=assign_index).encode
    content = sha256(encode(code))
    for named_type in named_types:  # Encoding appends to the list; each class is appended once, so the loop ends.
        members = named_type.fields if isinstance(named_type, ClassType) else named_type.variants
        content.update(encode((named_type.name, members)))
    return content.hexdigest()
