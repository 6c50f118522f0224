"""Barracuda files put together by hand, without the schema."""

import struct


def text(value):
    return struct.pack("<i", len(value)) + value.encode()


def integers(*values):
    return struct.pack(f"<{len(values) + 1}i", len(values), *values)


def trailer(version=20, metadata=()):
    properties = struct.pack("<i", len(metadata) // 2) + b"".join(map(text, metadata))
    return text("Script") + text("NA") + text("test") + integers() + (properties if version >= 18 else b"")


def file(version=20, shape=(1, 1, 1, 2), offset=0, item_size=4, length=2, weight_type=0, output="w", weights=None):
    """A model of one constant, `w`, that holds 1.5 and 2.5. It has no trailer."""
    dataset = text("w") + integers(*shape) + struct.pack("<qii", offset, item_size, length)
    layer = text("w") + struct.pack("<ii", 255, 0) + integers() * 5 + struct.pack("<iff", -1, 1, 0) + integers() * 2
    one = struct.pack("<i", 1)
    header = struct.pack("<q", version) + integers() + one + text(output) + integers() + one + layer + one + dataset
    if version >= 20:
        header += struct.pack("<i", weight_type)
    if version >= 19:
        header += bytes(16 - len(header) % 16)
    return header + (struct.pack("<2f", 1.5, 2.5) if weights is None else weights)
