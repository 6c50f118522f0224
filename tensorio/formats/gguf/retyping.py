"""Which tensors a request for a dtype changes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from tensorio import codecs
from tensorio.adapter.casting import cast_plan
from tensorio.formats.gguf import storage
from tensorio.tensor import Tensor

_SINGLE_WEIGHTS = (
    r"(?:^|\.)(?:\w*norm\d*|ffn_gate_inp(?:_shexp)?|position_embd|token_types|ssm_conv1d(?:_[qkv])?|shortconv\.conv"
    r"|time_mix_(?:first|(?:decay_)?w[12]|lerp_fused)|altup_(?:correct|predict)_coef)\.weight$"
)
"""The matrices that llama.cpp's `convert_hf_to_gguf.py` writes as F32, whatever type is asked for."""


def retyped(tensors: list[Tensor], dtype: Any, keys: Iterable[Any], dequantize: bool = False) -> list[Tensor]:
    """The tensors after a cast, which leaves quantized ones alone unless they are to be dequantized.

    `keys` are those of the metadata. They tell a model for llama.cpp, which aborts if certain tensors are not F32.
    """
    names = cast_plan(tensors, dtype)
    if dtype is not None and any(str(key).endswith(".block_count") for key in keys):
        names = ["float32" if _needs_single(tensor) else name for tensor, name in zip(tensors, names, strict=True)]
    return [
        tensor.encoded(codecs.plain(name))
        if (dequantize if storage.is_quantized(tensor) else name != tensor.codec.dtype_name)
        else tensor
        for tensor, name in zip(tensors, names, strict=True)
    ]


def _needs_single(tensor: Tensor) -> bool:
    if codecs.kind_of(tensor.codec.dtype_name) != "float":
        return False
    return len(tensor.shape) < 2 or not tensor.name.endswith(".weight") or bool(re.search(_SINGLE_WEIGHTS, tensor.name))
