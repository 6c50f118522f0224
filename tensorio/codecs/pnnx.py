"""float32 to float16 by the rules of pnnx, ncnn's exporter. Neither is IEEE's."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of

_SMALLEST_NORMAL, _INFINITY = 0x38800000, 0x7F800000
_REBIAS = (127 - 15) << 10


class PnnxHalf(Codec):
    """Writes float16, rounding ties away from zero or `truncating`. Subnormals become 0 and overflow infinity."""

    name = "float16"
    dtype_name = "float32"
    unit = (1, 2)

    def __init__(self, truncating: bool) -> None:
        self._carry = 0 if truncating else 0x1000

    def encode(self, array: Array) -> memoryview:
        bits = array.reshape(-1).view(np.uint32)
        magnitude = bits & 0x7FFFFFFF
        half = np.minimum(((magnitude + self._carry) >> 13) - _REBIAS, 0x7C00).astype("<u2")
        half *= magnitude >= _SMALLEST_NORMAL
        half[magnitude > _INFINITY] = 0x7E00
        half |= (bits >> 16).astype(np.uint16) & 0x8000
        return bytes_of(half)
