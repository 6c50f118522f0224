"""TensorFlow Lite (`.tflite`, `.task`)

A graph and its weights in one FlatBuffer. The runtime is now called LiteRT.

## FlatBuffers

Numbers are little-endian. A reference is a uint32 that is added to its own position. A table starts with an int32 that
is subtracted from its position to find its vtable: two uint16 sizes, then for each field id a uint16 offset into the
table, or 0 if the field is absent. A vector is a uint32 count, then the items. Any object may be shared.

## Outside the FlatBuffer

Large weights may follow the FlatBuffer, and so may a ZIP archive of labels and other files. A MediaPipe `.task` is a
ZIP archive of models, stored without compression.

## Source

`tflite/converter/schema/schema.fbs` in <https://github.com/google-ai-edge/LiteRT>.
"""

from __future__ import annotations

from collections.abc import Iterable

from .. import fields
from ..dialects.flatbuffers import EXPANSION, Root
from . import model, options
from .model import DTYPES, IN_FLATBUFFER, VERSION, Model
from .operators import OPERATORS

__all__ = [
    "DTYPES",
    "FILES",
    "IN_FLATBUFFER",
    "LIMITS",
    "MAX_NESTING",
    "OPERATORS",
    "VERSION",
    "File",
    "model",
    "options",
    "tables",
]

File = Root(Model, identifier=b"TFL3")

MAX_NESTING = 4

FILES = {"The .tflite file": File}
LIMITS = [fields.Limit(MAX_NESTING, "How many bundles a bundle may lie within."), EXPANSION]


def tables() -> Iterable[fields.Table]:
    types = [(str(number), f"`{name}`") for number, name in enumerate(DTYPES)]
    text = (
        "Values narrower than a byte are one stream, lowest bits first. Strings are an int32 count n, then n + 1 int32 "
        "offsets from the start of the buffer, then the bytes. Resources and variants have no stored values."
    )
    yield fields.Table("Tensor types", text, ("Number", "Type"), types)
    operators = [(str(code), f"`{name}`") for code, name in enumerate(OPERATORS)]
    yield fields.Table("Built-in operators", "As of LiteRT 2.4.", ("Code", "Operator"), operators)
