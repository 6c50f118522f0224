"""Hints for the fuzzer: which params suit each layer type that has weights, and what input it then takes."""

from __future__ import annotations

from typing import NamedTuple

from tensorio.schemas import ncnn


class Sample(NamedTuple):
    """Everything is in the notation of the layouts."""

    input: str
    """A shape that the layer can run on, outermost first. Empty if it takes no input."""
    choices: str = ""
    """Values to choose from, in order, where small sizes and flags of 0 or 1 will not do: `a = 1, 2; b = a, 3 * a`."""
    to_run: str = ""
    """Narrower choices, with which the layer runs on that one input."""


_BLOCKS = "quantize_term = 0, 2, 400, 611, 802, 410"
_CHANNELS = Sample("channels, 2, 2")
_NORM = Sample("2, affine_size")
_RECURRENT = Sample(
    "2, weight_data_size // (directions * rows)",
    "direction = 0, 1, 2; weight_data_size = directions * rows, 3 * directions * rows",
)


def _convolution(type: str) -> Sample:
    params, rank = ncnn.types.PARAMS[type], 1 if "1D" in type else 3 if "3D" in type else 2
    group = "group" if "group" in params else "1"
    choices = [f"num_output = {group}, 2 * {group}", "weight_data_size = num_output * window, 3 * num_output * window"]
    if "int8_scale_term" in params:
        choices.append("int8_scale_term = 0, 1, 2, 101, 102")
    sizes = ", ".join(["kernel_d + 1", "kernel_h + 1", "kernel_w + 1"][-rank:])
    # Above 100, a layer gives int8, which only another quantized layer can read.
    to_run = "dynamic_weight = 0; int8_scale_term = 0, 1, 2"
    return Sample(f"weight_data_size // num_output // window * {group}, {sizes}", "; ".join(choices), to_run)


SAMPLES = {type: _convolution(type) for type in ncnn.LAYOUTS if "onv" in type} | {
    "BatchNorm": _CHANNELS,
    "Bias": Sample("bias_data_size, 2, 2"),
    "Dequantize": Sample("", "bias_data_size = 0, 1, 3"),
    "Embed": Sample("", "input_dim = 1, 2, 5; weight_data_size = num_output * input_dim"),
    "Gemm": Sample(
        "(N if transB else K) if constantA else M, N if constantA and not transB else K",
        f"{_BLOCKS}; transA = 0, 1 - packed; transB = 1, 0 + packed; constantA = 0, 1 - packed; "
        "constantB = 1, 0 + packed; constantK = 1, 3, 37; constant_broadcast_type_C = -1, 0, 1, 2, 3, 4",
        "transA = 0; constantB = 1 - constantA; constantC = 1",
    ),
    "GroupNorm": _CHANNELS,
    "GRU": _RECURRENT,
    "InnerProduct": Sample("weight_data_size // num_output", "weight_data_size = num_output, 3 * num_output"),
    "InstanceNorm": _CHANNELS,
    "LayerNorm": _NORM,
    "LSTM": _RECURRENT,
    "MemoryData": Sample(
        "",
        "w = 3, 2, 1, 0; h = w and 2, w, 0; c = h and 3, h, 0; d = c and 2, 0; load_type = 1, 0, 8",
        "w = 3; load_type = 1, 0",
    ),
    "MultiHeadAttention": Sample(
        "2, qdim",
        f"weight_data_size = embed_dim, 3 * embed_dim, 35 * embed_dim; {_BLOCKS}; kdim = qdim, 2; vdim = qdim, 3",
        "kdim = qdim; vdim = qdim",
    ),
    "Normalize": Sample("scale_data_size, 2, 2"),
    "Padding": Sample("max(per_channel_pad_data_size, 1), 2, 2", "per_channel_pad_data_size = 0, 1, 3"),
    "PReLU": Sample("num_slope, 2, 2"),
    "Quantize": Sample(""),
    "Requantize": Sample("", "bias_data_size = 0, 1, 3"),
    "RMSNorm": _NORM,
    "RNN": _RECURRENT,
    "Scale": Sample("scale_data_size, 2, 2", "scale_data_size = 1, 3, -233", "scale_data_size = 1, 3"),
}

CANNOT_RUN = ("DeformableConv2D", "Dequantize", "Embed", "Quantize", "Requantize")
"""These read or write integers, or need a second input."""
