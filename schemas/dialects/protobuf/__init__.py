"""Protocol Buffers (proto2) messages as fields, declared much as a `.proto` file declares them.

    proto = Package()
    Point = proto.message("Point", "A place.", "x" / optional("int32", 1) * "From the left edge.")

A message parses to a `Record`, and builds from one or from a plain dict.
"""

from .declarations import optional, packed, repeated, required
from .examples import drawn, drawn_value, spelled
from .messages import Message, Package
from .records import Record, as_read, copied, encoded, is_changed, located, origin_of, position
from .search import MessageFinder, Occurrence
from .wire import MAX_VARINT_BYTES, read_varint

__all__ = [
    "MAX_VARINT_BYTES",
    "Message",
    "MessageFinder",
    "Occurrence",
    "Package",
    "Record",
    "as_read",
    "copied",
    "drawn",
    "drawn_value",
    "encoded",
    "is_changed",
    "located",
    "optional",
    "origin_of",
    "packed",
    "position",
    "read_varint",
    "repeated",
    "required",
    "spelled",
]
