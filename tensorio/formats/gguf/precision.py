"""Which type each tensor gets when it is cast or quantized.

llama.cpp aborts on some tensors unless they have one particular type.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorio import codecs
from tensorio.adapter import casting, quantizing
from tensorio.codecs.ggml import QUANTIZABLE, Opaque
from tensorio.errors import Error
from tensorio.formats.gguf import ggml_types, metadata
from tensorio.formats.gguf.ggml_types import Orders
from tensorio.formats.gguf.metadata import Entry
from tensorio.formats.gguf.options import WriteOptions
from tensorio.schemas import gguf
from tensorio.tensor import Tensor

# These follow llama.cpp's `convert_hf_to_gguf.py`: `prepare_tensors`, and `tensor_force_quant` for projectors.
_ALWAYS_F32 = (
    r"(?:^|\.)(?:\w*norm\d*|ffn_gate_inp(?:_shexp)?|position_embd|token_types|ssm_conv1d(?:_[qkv])?|shortconv\.conv"
    r"|time_mix_(?:first|(?:decay_)?w[12]|lerp_fused)|altup_(?:correct|predict)_coef)\.weight$"
)
_F16_OR_F32 = r"\.patch_(?:embd|merger)\.weight"
_AUDIO_KERNEL = r"a\.conv1d\.\d+\.weight"
_TEXT_KERNEL = r"conv|\.dw\.|^posnet\."
_LEAST_BLOCK = 32
# What `tensor_allows_quantization` in llama.cpp's `llama-quant.cpp` leaves in floats, beyond those.
_NEVER_QUANTIZED = (
    r"altup|laurel|per_layer_model_proj|ssm_conv1d|time_mix_(?:w0|[va][012]|g[12])\.weight|attn_rel_b\.weight"
    r"|\.position_embd|sam\.(?:pos_embd|neck\.|net_)|\.rel_pos|\.patch_(?:embd|merger)|a\.rvq\.codebook|mm\.a\.code_embd"
)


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


def _is_quantizable(tensor: Tensor, projector: bool) -> bool:
    name, shape = tensor.name, tensor.shape
    if needs_f32(tensor) or not name.endswith("weight") or re.search(_NEVER_QUANTIZED, name) or not tensor.size:
        return False
    is_kernel = len(shape) > 2 and (projector or re.search(_TEXT_KERNEL, name) is not None)
    is_matrix = tensor.size > shape[-1] and shape[-1] % _LEAST_BLOCK == 0
    return is_matrix and not is_kernel and codecs.kind_of(tensor.codec.dtype_name) == "float"


def _quantizations(tensors: list[Tensor], entries: Sequence[Entry], options: WriteOptions) -> dict[str, str]:
    """The ggml type for each tensor that is to be quantized. One that is already goes only with `dequantize`."""
    if not options.quantize:
        return {}
    projector, spared = _is_projector(entries), casting.kept(tensors, options)
    floats = (tensor for tensor in tensors if options.dequantize or not ggml_types.is_quantized(tensor))
    rows = {tensor.name: tensor.shape[-1] for tensor in floats if _is_quantizable(tensor, projector)}
    wanted = quantizing.requested(dict.fromkeys(it.name for it in tensors), options.quantize, QUANTIZABLE, rows)
    chosen = {name: type for name, type in wanted.items() if type != "none" and name not in spared}
    # llama.cpp has the same way out for rows that the ternary types' blocks of 256 do not divide.
    return {name: "Q4_0" if rows[name] % gguf.TYPES[type].values else type for name, type in chosen.items()}


def retyped(tensors: list[Tensor], entries: Sequence[Entry], options: WriteOptions, orders: Orders) -> list[Tensor]:
    """The tensors as the options have them. One that keeps its type is the same object."""
    types, found = _quantizations(tensors, entries, options), []
    for tensor, dtype in zip(tensors, planned(tensors, entries, options), strict=True):
        if tensor.name in types:
            codec = ggml_types.codec_of(types[tensor.name], orders)
            if isinstance(codec, Opaque):
                raise Error(f"tensor {tensor.name!r}: {codec.name} values cannot be written: {codec.reason}")
            found.append(tensor.encoded(codec))
        elif dtype is None or (dtype == tensor.codec.dtype_name and not ggml_types.is_quantized(tensor)):
            found.append(tensor)
        else:
            found.append(tensor.encoded(codecs.plain(dtype)))
    return found
