"""What `numpy.load` makes of a .npy file that parses."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from tensorio.errors import Finding, Note
from tensorio.files.source import Source
from tensorio.schemas import npy
from tensorio.tensor import Tensor

_MOST_CHARACTERS = 10_000
"""numpy's default `max_header_size`."""
_OPAQUE = {1: "float8 or int4", 2: "bfloat16"}
"""What numpy most often saves as plain bytes of each size, for want of a name."""


def findings(preamble: Mapping[str, Any], tensor: Tensor, source: Source) -> Iterator[Finding]:
    place = source.label(tensor.file or ""), tensor.offset, tensor.name
    header, dtype = preamble["header"], npy.element_type(preamble["header"]["descr"])
    if has_misplaced_longs(preamble):
        message = f"tensor {tensor.name!r} has a header of version 3 with numbers such as `2L`, which numpy refuses"
        yield Finding("runtime-rule", message, *place)
    if (size := len(header["text"])) > _MOST_CHARACTERS:
        message = (
            f"tensor {tensor.name!r} has a header of {size:,} characters, "
            f"so `numpy.load` refuses it unless its max_header_size is raised"
        )
        yield Note("runtime-rule", message, *place)
    if dtype.kind == "V" and dtype.names is None and dtype.itemsize in _OPAQUE:
        message = (
            f"tensor {tensor.name!r} has no number type, and was not scanned. It is likely {_OPAQUE[dtype.itemsize]}, "
            f"which numpy saves as {header['descr']!r}; `array.view(dtype)` with the type from ml_dtypes restores it"
        )
        yield Note("not-decoded", message, *place, tensor.size)


def has_misplaced_longs(preamble: Mapping[str, Any]) -> bool:
    """numpy drops Python 2's `L` only from the versions that Python 2 could write."""
    if preamble["major"] < 3:
        return False
    try:
        ast.literal_eval(preamble["header"]["text"])
    except SyntaxError:
        return True
    return False
