"""float32 to float16 by the rules of pnnx, ncnn's exporter. Neither is IEEE's."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.blocks import in_blocks

_SMALLEST_NORMAL, _TOO_LARGE, _INFINITY = 0x38800000, 0x47800000, 0x7F800000  # 2**-14 and 2**16, as float32
_REBIAS = (127 - 15) << 10


class PnnxHalf(Codec):
    """Writes float16, rounding ties away from zero or `truncating`. Subnormals become 0 and overflow infinity."""

    name = "float16"
    dtype_name = "float32"
    unit = (1, 2)

    def __init__(self, truncating: bool) -> None:
        self._carry = 0 if truncating else 0x1000

    def encode(self, array: Array) -> memoryview:
        bits, result = array.reshape(-1).view(np.uint32), np.empty(array.size, "<u2")
        in_blocks(array.size, lambda cut: self._narrow(bits[cut], result[cut]))
        return bytes_of(result)

    def _narrow(self, bits: Array, half: Array) -> None:
        magnitude = bits & 0x7FFFFFFF
        half[:] = (magnitude + self._carry >> 13) - _REBIAS
        half *= magnitude >= _SMALLEST_NORMAL
        if magnitude.max() >= _TOO_LARGE:
            half[magnitude >= _TOO_LARGE] = 0x7C00
            half[magnitude > _INFINITY] = 0x7E00
        half |= (bits >> 16).astype(np.uint16) & 0x8000
