"""FlatBuffers, as https://flatbuffers.dev/internals/ gives them: declared tables, read lazily and edited in place.

Structs are left out, since no format here has any.
"""

from .declarations import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    STRING,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Bytes,
    Table,
    Union,
    Values,
    Vector,
    field,
    numbers,
)
from .editing import edited
from .examples import drawn
from .records import Record
from .root import EXPANSION, Root
from .survey import Survey, true_cause

__all__ = [
    "BOOL",
    "EXPANSION",
    "FLOAT32",
    "INT8",
    "INT32",
    "INT64",
    "STRING",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "Bytes",
    "Record",
    "Root",
    "Survey",
    "Table",
    "Union",
    "Values",
    "Vector",
    "drawn",
    "edited",
    "field",
    "numbers",
    "true_cause",
]
