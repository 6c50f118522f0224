"""Which surplus bytes a repair may drop: only padding and appended text, which are no one's weights."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Sequence

from tensorio.errors import Error
from tensorio.schemas import fields
from tensorio.tensor import Tensor, end_of

_CHUNK = 1 << 20


def dropped(surplus: fields.Payload, where: str, before: Sequence[Tensor] | None = None) -> str:
    """The sentence for dropping `surplus`, which lies `where`. Raises `Error` if it may be data.

    Bytes that were inserted among weights push as many past the end, and weights can look like any padding. So unless
    a checksum or a trailer rules that out, give the tensors that come `before` the surplus, and nothing is dropped.
    """
    data = fields.Rope([surplus])
    is_text = len(data) <= _CHUNK and re.fullmatch(rb"[ -~\t\r\n]*", bytes(data).removeprefix(BOM_UTF8))
    amount = "1 byte" if len(data) == 1 else f"{len(data):,} bytes"
    if before is not None or not (is_text or _is_filler(data)):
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
