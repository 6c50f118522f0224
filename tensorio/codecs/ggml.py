"""ggml's tensor encodings other than plain arrays."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.blocks import in_blocks
from tensorio.codecs.dtypes import DType
from tensorio.codecs.ggml_kernels import KERNELS
from tensorio.schemas import fields

_AT_A_TIME = 1 << 18
"""Values per call of a kernel."""


class Encoded(Codec):
    """Bytes of the ggml type `type`, a name or an unknown id.

    `order` is their byte order: `<`, `>`, `|` if they have none, or None if it is not known.
    """

    dtype_name = "float32"

    def __init__(self, type: str | int, order: str | None) -> None:
        self.type = type
        self.order = order
        self.name = str(type) if isinstance(type, str) else f"type {int(type)}"


class Opaque(Encoded):
    """Bytes that can be copied but not decoded. `reason` says why."""

    decodable = False

    def __init__(self, type: str | int, order: str | None, reason: str, dtype_name: str = "float32") -> None:
        super().__init__(type, order)
        self.reason = reason
        self.dtype_name = dtype_name

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        cause = f"{self.name} values cannot be decoded: {self.reason}. The stored bytes are in the tensor's `raw`"
        raise fields.Malformed(cause, kind="undecodable")


class Quantized(Encoded):
    """Blocks of `values` values, each a record of the dtype `block`. They decode to the same bits as in ggml."""

    def __init__(self, type: str, order: str, values: int, block: DType) -> None:
        super().__init__(type, order)
        self.unit = values, block.itemsize
        self._values = values
        self._block = block
        self._kernel = KERNELS[type]

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        blocks, result = np.frombuffer(raw, self._block), np.empty(shape, np.float32)
        rows = result.reshape(-1, self._values)

        def fill(cut: slice) -> None:
            with np.errstate(all="ignore"):  # a scale may be anything
                self._kernel(blocks[cut], rows[cut])

        in_blocks(len(blocks), fill, _AT_A_TIME // self._values)
        return result


class BigBfloat16(Encoded):
    """Big-endian bfloat16, for which numpy has no dtype."""

    dtype_name = "bfloat16"
    unit = 1, 2

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(raw, ">u2").astype(np.uint16).view(self.dtype).reshape(shape)

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array.view(np.uint16).astype(">u2"))
