"""What `load_param` of each built-in layer demands, in the notation of the layouts, as of ncnn 1.0.20261020."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from tensorio.schemas import ncnn

_AXES = "len(axes) <= 4 and all(-4 <= axis <= 3 for axis in axes)"
_YOLO = ("num_class > 0 and num_box > 0", "all(bias > 0 for bias in biases)")
_SPECTRUM = ("0 < winlen <= n_fft and hoplen > 0", "0 <= window_type <= 2 and 0 <= normalized <= 2")
_UNPACKED_OUTPUT = "(transA, output_N1M, output_elempack, output_transpose) == (0, 0, 0, 0)"

_BY_TYPE: dict[str, tuple[str, ...]] = {
    "BinaryOp": ("0 <= op_type <= 18",),
    "CopyTo": (_AXES, "len(starts) <= 4 and (not (starts and axes) or len(axes) == len(starts))"),
    "Crop": (_AXES, "len(ends) == len(starts) <= 4 and len(axes) in (0, len(starts))"),
    "Eltwise": ("0 <= op_type <= 2",),
    "ExpandDims": (_AXES,),
    "Flip": (_AXES,),
    "Gemm": (
        "output_elempack >= 0",
        "quantize_term < 400 or output_elemtype in (0, 1)",
        f"not 400 <= quantize_term < 800 or {_UNPACKED_OUTPUT}",
    ),
    "GridSample": ("1 <= sample_type <= 3 and 1 <= padding_mode <= 3",),
    "GroupNorm": ("group > 0 and channels >= 0 and channels % group == 0",),
    "Interp": ("0 <= resize_type <= 3",),
    "InverseSpectrogram": ("0 <= returns <= 2", *_SPECTRUM),
    "LRN": ("region_type in (0, 1)",),
    "MultiHeadAttention": ("num_heads > 0 and embed_dim % num_heads == 0",),
    "Packing": ("out_elempack > 0",),
    "Padding": ("0 <= type <= 2",),
    "Permute": ("0 <= order_type <= 23",),
    "PixelShuffle": ("mode in (0, 1) and 0 < upscale_factor <= 46340",),
    "PriorBox": ("len(min_sizes) > 0 and len(max_sizes) in (0, len(min_sizes))",),
    "Reduction": ("0 <= operation <= 10", _AXES),
    "Reorg": ("mode in (0, 1) and 0 < stride <= 46340",),
    "Reshape": ("w != -233 or len(shape_expr) > 0",),
    "ROIAlign": ("version in (0, 1) and pooled_width > 0 and pooled_height > 0",),
    "ShuffleChannel": ("group > 0",),
    "Slice": ("-4 <= axis <= 3", "all(size > 0 or size == -233 for size in slices)"),
    "Spectrogram": ("0 <= power <= 2 and (center != 1 or 0 <= pad_type <= 2)", *_SPECTRUM),
    "Squeeze": (_AXES,),
    "Tile": ("len(repeats) <= 4 and all(count > 0 for count in repeats)", "repeats or (0 <= axis <= 3 and tiles > 0)"),
    "UnaryOp": ("0 <= op_type <= 27",),
    "YoloDetectionOutput": (*_YOLO, "len(biases) >= 2 * num_box"),
    "Yolov3DetectionOutput": (
        *_YOLO,
        "biases and mask and len(biases) % 2 == 0 and len(mask) % num_box == 0",
        "len(anchors_scale) >= len(mask) // num_box",
    ),
}

EQUATION = r"ii|([i-x]{1,4},)*[i-x]{1,4}->i(j(kl?)?)?"
"""What the characters of an `Einsum` layer's equation must spell."""

TOO_OLD = {"Softmax": "axis and not fixbug0", "Reduction": "axes and not fixbug0"}
"""When ncnn calls a layer too old. The meaning of its axes changed, and newer converters set the flag to say so."""

_ALWAYS_SINGLE = """
    AbsVal BatchNorm Bias BNLL Cast CELU Clip Convolution3D ConvolutionDepthWise3D CumulativeSum Deconvolution3D
    DeconvolutionDepthWise3D DeepCopy Dequantize Diag Dropout ELU Embed Erf Exp ExpandDims Flatten Flip Fold GELU GLU
    GroupNorm HardSigmoid HardSwish InnerProduct InstanceNorm InverseSpectrogram LayerNorm Log LRN Mish MVN Normalize
    Packing Padding Permute PixelShuffle Pooling Pooling1D Pooling3D Power PReLU Quantize Reduction ReLU Reorg
    Requantize RMSNorm SELU Shrink ShuffleChannel Sigmoid Softmax Softplus Spectrogram Squeeze StatisticsPooling Swish
    TanH Threshold Tile UnaryOp Unfold
"""
SINGLE = {
    **dict.fromkeys(_ALWAYS_SINGLE.split(), "1"),
    **{type: "not dynamic_weight" for type, params in ncnn.types.PARAMS.items() if "dynamic_weight" in params},
    "BinaryOp": "with_scalar",
    "Crop": "not (starts_expr or ends_expr or axes_expr) and ((starts and ends) "
    "or outw or outh or outd or outc or woffset2 or hoffset2 or doffset2 or coffset2)",
    "Gemm": "(constantA, constantB, constantC) in ((0, 1, 1), (1, 0, 1), (1, 1, 0))",
    "Interp": "dynamic_target_size != 1 and not size_expr",
    "Reshape": "not shape_expr",
    "Scale": "scale_data_size != -233",
}
"""When a layer must have exactly one input and one output."""


@cache
def of(type: str) -> tuple[str, ...]:
    """The conditions for a type, in an order in which none divides by zero."""
    names = {param.name for param in ncnn.types.params_of(type).values()}
    return (*_BY_TYPE.get(type, ()), *_shared(names))


def _shared(names: set[str]) -> Iterator[str]:
    """Conditions that hold for every layer that has certain params."""

    def each(condition: str, *stems: str) -> str:
        sizes = [f"{stem}_{axis}" for stem in stems for axis in "whd"]
        return " and ".join(condition.format(size) for size in sizes if size in names)

    if "activation_type" in names:
        yield "0 <= activation_type <= 6"
        yield "len(activation_params) >= (1 if activation_type == 2 else 2 if activation_type in (3, 6) else 0)"
    if "dilation_w" in names:
        yield each("{} > 0", "dilation", "stride")
        yield ("dynamic_weight or " if "dynamic_weight" in names else "") + f"({each('{} > 0', 'kernel')})"
    if "group" in names and "dynamic_weight" in names:
        yield "group > 0"
    if "direction" in names:
        yield "0 <= direction <= 2"
        yield "weight_data_size % (directions * rows) == 0"
    if "adaptive_pooling" in names:
        yield "pooling_type in (0, 1)"
        yield f"global_pooling or adaptive_pooling or (0 <= pad_mode <= 3 and {each('{} > 0', 'kernel', 'stride')})"
        sizes = each("({0} > 0 or {0} == -233)", "out") if "out_h" in names else "out_w > 0"
        yield f"global_pooling or not adaptive_pooling or ({sizes})"
