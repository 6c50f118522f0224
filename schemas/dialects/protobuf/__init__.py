"""Protocol Buffers (proto2) messages as fields, declared much as a `.proto` file declares them.

    proto = Package()
    Point = proto.message("Point", "A place.", "x" / optional("int32", 1) * "From the left edge.")

A message parses to a `Record`, and builds from one or from a plain dict.
"""

from .examples import drawn, drawn_value, spelled
from .messages import Message, Package, optional, packed, repeated, required
from .records import Record, as_read, copied, encoded, is_changed, origin_of, position
from .scanner import Outline, Trail
from .search import Search
from .wire import MAX_VARINT_BYTES, read_varint, signed, spelling, text

__all__ = [
    "MAX_VARINT_BYTES",
    "Message",
    "Outline",
    "Package",
    "Record",
    "Search",
    "Trail",
    "as_read",
    "copied",
    "drawn",
    "drawn_value",
    "encoded",
    "is_changed",
    "optional",
    "origin_of",
    "packed",
    "position",
    "read_varint",
    "repeated",
    "required",
    "signed",
    "spelled",
    "spelling",
    "text",
]
