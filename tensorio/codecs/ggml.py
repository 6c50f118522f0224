"""ggml's tensor encodings other than plain arrays."""

from __future__ import annotations

from types import ModuleType

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.blocks import in_blocks
from tensorio.codecs.dtypes import DType
from tensorio.codecs.ggml_kernels import KERNELS
from tensorio.errors import CastError, Error
from tensorio.schemas import fields

_AT_A_TIME = 1 << 18
"""Values per call of a kernel."""
QUANTIZABLE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4")
"""The types that gguf-py quantizes to, with ggml's results."""
_NEEDS_EXTRA = "needs the `gguf` extra: pip install 'tensorio-formats[gguf]'"


def _gguf_py() -> ModuleType | None:
    try:
        import gguf
    except ImportError:
        return None
    return gguf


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


class BlockCodec(Encoded):
    """Blocks of `values` values, each a record of the dtype `block`. They decode to the same bits as in ggml."""

    def __init__(self, type: str, order: str, values: int, block: DType) -> None:
        super().__init__(type, order)
        self.unit = values, block.itemsize
        self._values = values
        self._block = block

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        blocks, result = np.frombuffer(raw, self._block), np.empty(shape, np.float32)
        rows = result.reshape(-1, self._values)

        def fill(cut: slice) -> None:
            with np.errstate(all="ignore"):  # a scale may be anything
                self._kernel(blocks[cut], rows[cut])

        in_blocks(len(blocks), fill, _AT_A_TIME // self._values)
        return result

    def _kernel(self, blocks: Array, rows: Array) -> None:
        KERNELS[self.name](blocks, rows)

    def encode(self, array: Array) -> bytes | memoryview:
        if self.name not in QUANTIZABLE:
            raise Error(f"only llama.cpp can quantize to {self.name}")
        if not (package := _gguf_py()):
            raise Error(f"quantizing to {self.name} {_NEEDS_EXTRA}")
        rows = array.reshape(-1, self._values)
        blocks = np.empty(len(rows), self._block)

        def fill(cut: slice) -> None:
            with np.errstate(all="ignore"):  # as one long row, since gguf-py takes only 16 rows at a time
                made = package.quantize(rows[cut].reshape(1, -1), package.GGMLQuantizationType[self.name])
            blocks[cut] = np.frombuffer(bytes_of(made), self._block.newbyteorder("<"))

        in_blocks(len(rows), fill, _AT_A_TIME // self._values)
        scales = [blocks[name] for name in self._block.names or () if blocks[name].dtype.kind == "f"]
        if not all(np.isfinite(values).all() for values in (array, *scales)):
            raise CastError(f"{self.name} cannot hold NaN, infinity or values that large")
        return bytes_of(blocks)


class GridQuantized(BlockCodec):
    """The IQ1 to IQ3 types. Their values come from grids that are not in the file, and that gguf-py has."""

    @property
    def decodable(self) -> bool:  # type: ignore[override]
        return _gguf_py() is not None

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        if not self.decodable:
            raise fields.Malformed(f"decoding {self.name} values {_NEEDS_EXTRA}", kind="undecodable")
        return super().decode(raw, shape)

    def _kernel(self, blocks: Array, rows: Array) -> None:
        import gguf

        little = blocks.astype(self._block.newbyteorder("<"), copy=False).view(np.uint8).reshape(len(blocks), -1)
        rows[...] = gguf.dequantize(little, gguf.GGMLQuantizationType[self.name])


class BigBfloat16(Encoded):
    """Big-endian bfloat16, for which numpy has no dtype."""

    dtype_name = "bfloat16"
    unit = 1, 2

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(raw, ">u2").astype(np.uint16).view(self.dtype).reshape(shape)

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array.view(np.uint16).astype(">u2"))
