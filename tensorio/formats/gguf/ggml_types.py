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

MAX_NAME_BYTES = 63
MAX_DIMENSIONS = 4
"""What ggml loads. Other readers of GGUF, such as ComfyUI's, take more."""

_AMBIGUOUS = (
    "in a big-endian file they may be in either byte order. Open it with `block_order='little'` if gguf-py's writer "
    "made it, or `block_order='big'` if it was converted or made on a big-endian machine"
)


class Orders(NamedTuple):
    """The byte order of a file's plain values, and that of its blocks and BF16 values if it is known."""

    plain: str = "<"
    blocks: str | None = "<"


_LITTLE = Orders()


def block_dtype(type: gguf.GgmlType) -> DType:
    """The little-endian record dtype of a block's `Struct`."""
    return np.dtype(
        [(field.name, code.replace("L", "I"), (count,) * (count > 1)) for field, code, count in type.members()]
    )


@lru_cache(maxsize=256)
def codec_of(name: str | int, orders: Orders = _LITTLE) -> Codec:
    """The codec of a type's name, or of an unknown id."""
    if not isinstance(name, str):
        reason = "ggml has removed this type" if name in gguf.REMOVED_TYPES else "tensorio does not know this ggml type"
        return ggml.Opaque(name, orders.blocks, reason)
    type, order = gguf.TYPES[name], orders.blocks
    if name == "BF16" and order != "<":
        return ggml.BigBfloat16(name, order) if order else ggml.Opaque(name, order, _AMBIGUOUS, type.dtype)
    if type.dtype:
        swapped = orders.plain == ">" and name != "BF16"
        return codecs.plain(np.dtype(type.dtype).newbyteorder(">") if swapped else type.dtype)
    block = block_dtype(type)
    if block == block.newbyteorder():
        order = "|"
    if order is None:
        return ggml.Opaque(name, order, _AMBIGUOUS)
    kind = ggml.BlockCodec if name in KERNELS else ggml.GridQuantized
    return kind(name, order, type.values, block.newbyteorder() if order == ">" else block)


def beyond_limits(name: str, shape: tuple[int, ...]) -> str | None:
    """Why ggml refuses a tensor of this name and shape, if it does."""
    if (size := len(fields.utf8(name))) > MAX_NAME_BYTES:
        return f"has a name of {size:,} bytes, and ggml allows {MAX_NAME_BYTES}"
    if len(shape) > MAX_DIMENSIONS:
        return f"has {len(shape)} dimensions, and ggml allows {MAX_DIMENSIONS}"
    if 0 in shape[:-1]:
        return f"has the empty shape {list(shape)}, on which ggml 0.12 divides by zero"
    return None


def is_encoded(tensor: Tensor) -> bool:
    return isinstance(tensor.codec, ggml.Encoded)


def is_quantized(tensor: Tensor) -> bool:
    """Whether a tensor is stored as ggml blocks, known or not."""
    return isinstance(tensor.codec, ggml.Encoded) and tensor.codec.type != "BF16"


def stored(tensor: Tensor, orders: Orders) -> tuple[str | int, fields.Payload]:
    """A tensor's ggml type and bytes in a file with these orders. Blocks that suit the file are copied as they are."""
    if tensor.codec.dtype_name == "bfloat16" and not tensor.shape and tensor.codec.decodable:
        tensor = tensor.encoded(codecs.plain("float32"))  # gguf-py cannot open a file with a BF16 scalar
    codec = tensor.codec
    if isinstance(codec, ggml.Encoded) and codec.order in (orders.blocks, "|"):
        return codec.type, tensor.payload
    if codec.dtype_name not in PLAIN:
        raise Error(f"tensor {tensor.name!r}: GGUF cannot hold {codec.dtype_name} values, only {', '.join(PLAIN)}")
    target = codec_of(name := PLAIN[codec.dtype_name], orders)
    if isinstance(target, ggml.Opaque):
        raise Error(f"tensor {tensor.name!r}: {name} values cannot be written: {target.reason}")
    return name, tensor.encoded(target).payload
