"""Which codec reads each ggml type, and which type holds each tensor."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Codec, DType, ggml
from tensorio.codecs.ggml_kernels import KERNELS
from tensorio.errors import Error
from tensorio.schemas import fields, gguf
from tensorio.tensor import Tensor

PLAIN = {type.dtype: name for name, type in gguf.TYPES.items() if type.dtype}
"""The ggml type of each dtype that has one."""

_AMBIGUOUS = (
    "in a big-endian file they may be in either byte order. Open it with block_order='little' if gguf-py's writer made "
    "it, or 'big' if it was converted or made on a big-endian machine"
)


class Orders(NamedTuple):
    """The byte order of a file's plain values, and that of its blocks and BF16 values if it is known."""

    plain: str = "<"
    blocks: str | None = "<"


def block_dtype(type: gguf.GgmlType) -> DType:
    """The little-endian record dtype of a block's `Struct`."""
    return np.dtype(
        [(field.name, code.replace("L", "I"), (count,) * (count > 1)) for field, code, count in type.members()]
    )


@lru_cache(maxsize=256)
def codec_of(name: str | int, orders: Orders) -> Codec:
    """The codec of a type's name, or of an unknown id."""
    if not isinstance(name, str):
        return ggml.Opaque(name, orders.blocks, "tensorio does not know this ggml type")
    type, order = gguf.TYPES[name], orders.blocks
    if name == "BF16" and order != "<":
        return ggml.BigBfloat16(name, order) if order else ggml.Opaque(name, order, _AMBIGUOUS, type.dtype)
    if type.dtype:
        swapped = orders.plain == ">" and name != "BF16"
        return codecs.plain(np.dtype(type.dtype).newbyteorder(">") if swapped else type.dtype)
    if name not in KERNELS:
        return ggml.Opaque(name, order, "the IQ1, IQ2 and IQ3 types need lookup grids that tensorio does not have")
    block = block_dtype(type)
    if block == block.newbyteorder():
        order = "|"
    if order is None:
        return ggml.Opaque(name, order, _AMBIGUOUS)
    return ggml.Quantized(name, order, type.values, block.newbyteorder() if order == ">" else block)


def is_quantized(tensor: Tensor) -> bool:
    """Whether a tensor is stored as ggml blocks, known or not."""
    return isinstance(tensor.codec, ggml.Encoded) and tensor.codec.type != "BF16"


def stored(tensor: Tensor, orders: Orders) -> tuple[str | int, fields.Payload]:
    """A tensor's ggml type and bytes in a file with these orders. Blocks that suit the file are copied as they are."""
    codec = tensor.codec
    if isinstance(codec, ggml.Encoded) and codec.order in (orders.blocks, "|"):
        return codec.type, tensor.encoded(codec).payload
    if codec.dtype_name not in PLAIN:
        raise Error(f"tensor {tensor.name!r}: GGUF cannot hold {codec.dtype_name} values, only {', '.join(PLAIN)}")
    target = codec_of(name := PLAIN[codec.dtype_name], orders)
    if isinstance(target, ggml.Opaque):
        raise Error(f"tensor {tensor.name!r}: {name} values cannot be written: {target.reason}")
    return name, tensor.encoded(target).payload
