"""GGUF (`.gguf`)

The model file of ggml and llama.cpp: typed metadata, a list of tensors, then their data. Nothing before the data is
aligned. There is no compression and no checksum.

## Versions

| Version | Change |
|---|---|
| 1 | counts, string lengths and dimensions are uint32 |
| 2 | those become uint64 |
| 3 | files may be big-endian |

No flag tells the byte order: in a big-endian file the version's bytes are `00 00 00 03`. ggml loads versions 2 and 3 in
the machine's own byte order.

## Tensors

A tensor's bytes start at `data_start + offset`. Its `dimensions` are fastest first, so its shape in C order is their
reverse. The values are stored in blocks, and the first dimension must be a whole number of them. Each tensor starts
where the one before it ends, rounded up to the alignment. ggml also refuses more than 4 dimensions, a name of 64 bytes
or more, a repeated name or key, and an array of arrays.

In a big-endian file, plain values are big-endian. BF16 values and the multi-byte fields of blocks may be either:
gguf-py's writer leaves them little-endian, its `gguf_convert_endian` script swaps them, and the file does not say which
was used.

## Split models

A split model is the files `<stem>-00001-of-00003.gguf`, `<stem>-00002-of-00003.gguf` and so on. Each is a whole GGUF
file with the keys `split.no` (uint16, from 0), `split.count` (uint16) and `split.tensors.count` (int32, over all
parts). Only the first has the other keys, and it may hold no tensors. A `split.count` below 2 means one file.

## Source

`docs/gguf.md`, `src/gguf.cpp`, `src/ggml-common.h` and `src/ggml-quants.c` in <https://github.com/ggml-org/ggml>.
"""

from .blocks import REMOVED_TYPES, TYPES, GgmlType, tables
from .layout import (
    ALIGNMENT,
    BYTE_ORDERS,
    LIMITS,
    MAX_ALIGNMENT,
    MAX_KEYS,
    MAX_NESTING,
    MAX_TENSORS,
    NUMBERS,
    Contents,
    Entry,
    File,
    Head,
    TensorInfo,
    ValueArray,
    alignment_of,
    fits_key,
)

FILES = {"The file": File}

__all__ = [
    "ALIGNMENT",
    "BYTE_ORDERS",
    "FILES",
    "LIMITS",
    "MAX_ALIGNMENT",
    "MAX_KEYS",
    "MAX_NESTING",
    "MAX_TENSORS",
    "NUMBERS",
    "REMOVED_TYPES",
    "TYPES",
    "Contents",
    "Entry",
    "File",
    "GgmlType",
    "Head",
    "TensorInfo",
    "ValueArray",
    "alignment_of",
    "fits_key",
    "tables",
]
