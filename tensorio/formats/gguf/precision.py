"""Which type each tensor gets in a cast. llama.cpp aborts on some tensors unless they have one particular type."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorio import codecs
from tensorio.adapter import casting
from tensorio.formats.gguf import ggml_types, metadata
from tensorio.formats.gguf.metadata import Entry
from tensorio.formats.gguf.options import WriteOptions
from tensorio.tensor import Tensor

# These follow llama.cpp's `convert_hf_to_gguf.py`: `prepare_tensors`, and `tensor_force_quant` for projectors.
_ALWAYS_F32 = (
    r"(?:^|\.)(?:\w*norm\d*|ffn_gate_inp(?:_shexp)?|position_embd|token_types|ssm_conv1d(?:_[qkv])?|shortconv\.conv"
    r"|time_mix_(?:first|(?:decay_)?w[12]|lerp_fused)|altup_(?:correct|predict)_coef)\.weight$"
)
_F16_OR_F32 = r"\.patch_(?:embd|merger)\.weight"
_AUDIO_KERNEL = r"a\.conv1d\.\d+\.weight"
_TEXT_KERNEL = r"conv|\.dw\.|^posnet\."


def is_for_llama_cpp(entries: Sequence[Entry]) -> bool:
    """Whether these are the keys of a language model or of a projector, both of which count their blocks."""
    return any(entry["key"].endswith(".block_count") for entry in entries) or _is_projector(entries)


def _is_projector(entries: Sequence[Entry]) -> bool:
    return metadata.text(entries, metadata.ARCHITECTURE) == "clip"


def planned(tensors: list[Tensor], entries: Sequence[Entry], options: WriteOptions) -> list[str | None]:
    """The plain dtype that the options give each tensor, or None where they leave it as it is."""
    if options.dtype is None and not options.dequantize:
        return [None] * len(tensors)
    spared = casting.kept(tensors, options)
    for_llama_cpp, projector = is_for_llama_cpp(entries), _is_projector(entries)
    plan: list[str | None] = []
    for tensor, wanted in zip(tensors, casting.cast_plan(tensors, options), strict=True):
        quantized = ggml_types.is_quantized(tensor)
        if tensor.name in spared or (not options.dequantize if quantized else options.dtype is None):
            plan.append(None)
        elif for_llama_cpp and codecs.kind_of(tensor.codec.dtype_name) == "float":
            plan.append(_allowed(tensor, wanted, projector))
        else:
            plan.append(wanted)
    return plan


def needs_f32(tensor: Tensor) -> bool:
    """Whether llama.cpp's converter writes this float tensor as F32, whatever type is asked for."""
    if len(tensor.shape) < 2 or not re.search(r"\.(?:weight|lora_[ab])(?:\.\d+)?$", tensor.name):
        return True
    return re.search(_ALWAYS_F32, tensor.name) is not None


def _allowed(tensor: Tensor, wanted: str, projector: bool) -> str:
    """The dtype nearest to `wanted` that llama.cpp computes with in this tensor."""
    name, rank = tensor.name, len(tensor.shape)
    if needs_f32(tensor):
        return "float32"
    if re.search(_F16_OR_F32, name):
        return "float16" if wanted == "float16" else "float32"
    if rank == 3 and re.fullmatch(_AUDIO_KERNEL, name):
        return "float16"
    # Each of ggml's convolutions takes its own types, and only the converter knew which one a kernel is for.
    if rank > 2 and (projector or re.search(_TEXT_KERNEL, name)) and tensor.codec.dtype_name != "float64":
        return tensor.codec.dtype_name
    return wanted


def retyped(tensors: list[Tensor], entries: Sequence[Entry], options: WriteOptions) -> list[Tensor]:
    """The tensors after `planned`. One that keeps its type is the same object."""
    return [
        tensor
        if dtype is None or (dtype == tensor.codec.dtype_name and not ggml_types.is_quantized(tensor))
        else tensor.encoded(codecs.plain(dtype))
        for tensor, dtype in zip(tensors, planned(tensors, entries, options), strict=True)
    ]
