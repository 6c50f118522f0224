"""Which surplus bytes a repair may drop: only padding and appended text, which are no one's weights."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from itertools import accumulate

from tensorio.errors import Error
from tensorio.schemas import fields
from tensorio.tensor import Tensor, end_of

_CHUNK = 1 << 20
_TAIL = 1 << 12
"""How many bytes of the last tensor the surplus is compared with."""
_TEXT, _END_OF_TEXT = rb"[ -~\t\r\n]", rb"[a-z\n]"
_BY_CHANCE = 16
"""Fewer bytes of weights may read as text, or be a few zeros, by chance."""


def dropped(surplus: fields.Payload, where: str, before: Sequence[Tensor] | None = None) -> str:
    """The sentence for dropping `surplus`, which lies `where`. Raises `Error` if it may be data.

    Bytes that were inserted among weights push as many past the end, and those then look like surplus. Unless a
    checksum or a trailer rules that out, give the tensors that come `before` the surplus, in the order of the file.
    """
    data, tensors = fields.Rope([surplus]), [tensor for tensor in before or () if tensor.nbytes]
    text = bytes(data).removeprefix(BOM_UTF8) if len(data) <= _CHUNK else None
    if before is not None and not tensors:  # the damage may lie in the list of tensors
        is_spare = False
    elif _is_filler(data):
        is_spare = not tensors or _filler_is_unlike(data, tensors[-1])
    elif text is not None and re.fullmatch(_TEXT + b"*", text):
        is_spare = not tensors or _text_is_unlike(text, tensors[-1])
    else:
        is_spare = False
    amount = "1 byte" if len(data) == 1 else f"{len(data):,} bytes"
    if not is_spare or _is_as_long_as_weights(len(data), tensors):
        raise Error(f"the {amount} {where} may be another model or displaced weights, so nothing was written")
    return f"dropped the {amount} {where}"


def require_empty_gaps(data: fields.Data, start: int, tensors: Sequence[Tensor]) -> None:
    """Refuse to close gaps that hold data, since a wrong shape or offset leaves weights there.

    `tensors` are in the order of the file's `data`, in which their values begin at `start`.
    """
    for tensor in tensors:
        if start < (tensor.offset or 0):
            dropped(data[start : tensor.offset], f"before tensor {tensor.name!r}")
        start = max(start, end_of(tensor))


def _is_filler(data: fields.Rope) -> bool:
    first = bytes(data[:1])
    chunks = (bytes(data[start : start + _CHUNK]) for start in range(0, len(data), _CHUNK))
    return first in b"\0\xff" and all(chunk == first * len(chunk) for chunk in chunks)


def _is_as_long_as_weights(size: int, tensors: list[Tensor]) -> bool:
    """Whether the last tensors have that size, or some rows do. A bias may be all zeros, unlike what precedes it."""
    if size in accumulate(tensor.nbytes for tensor in reversed(tensors)):
        return True
    matrices = (last for last in tensors[-1:] if len(last.shape) > 1 and size < last.nbytes)
    return any(size * last.shape[0] % last.nbytes == 0 for last in matrices)


def _filler_is_unlike(filler: fields.Rope, last: Tensor) -> bool:
    start, tail = bytes(filler[:4]), bytes(last.payload[-_TAIL:])
    # Whole values, or the imaginary half of one.
    may_be_values = len(filler) < _BY_CHANCE and 2 * len(filler) * last.size % last.nbytes == 0
    return len(start) == 4 and not may_be_values and start not in tail and not tail.endswith(start[:1])


def _text_is_unlike(text: bytes, last: Tensor) -> bool:
    tail = bytes(last.payload[-_TAIL:])
    if len(text) >= _BY_CHANCE:
        return not re.search(_TEXT + b"{%d}" % min(_BY_CHANCE, len(tail)), tail)
    # A float32 whose last byte is a small letter or LF is above 1e20 or below 1e-31.
    is_float32 = last.codec.dtype_name == "float32" and last.is_view
    return is_float32 and bool(re.match(_END_OF_TEXT, text[-1:])) and not re.search(_END_OF_TEXT, tail[3::4])
