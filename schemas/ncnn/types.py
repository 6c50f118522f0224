"""ncnn's built-in layer types and their params, named as in `load_param` of each layer's source."""

from __future__ import annotations

from functools import cache

from ..fields import Table
from .notation import Param, declared

_IN_ORDER = """
    AbsVal ArgMax BatchNorm Bias BNLL Concat Convolution Crop Deconvolution Dropout
    Eltwise ELU Embed Exp Flatten InnerProduct Input Log LRN MemoryData
    MVN Pooling Power PReLU Proposal Reduction ReLU Reshape ROIPooling Scale
    Sigmoid Slice Softmax Split SPP TanH Threshold Tile RNN LSTM
    BinaryOp UnaryOp ConvolutionDepthWise Padding Squeeze ExpandDims Normalize Permute PriorBox DetectionOutput
    Interp DeconvolutionDepthWise ShuffleChannel InstanceNorm Clip
    Reorg YoloDetectionOutput Quantize Dequantize Yolov3DetectionOutput
    PSROIPooling ROIAlign Packing Requantize Cast HardSigmoid SELU HardSwish Noop PixelShuffle
    DeepCopy Mish StatisticsPooling Swish Gemm GroupNorm LayerNorm Softplus GRU MultiHeadAttention
    GELU Convolution1D Pooling1D ConvolutionDepthWise1D Convolution3D
    ConvolutionDepthWise3D Pooling3D MatMul Deconvolution1D DeconvolutionDepthWise1D
    Deconvolution3D DeconvolutionDepthWise3D Einsum DeformableConv2D GLU Fold Unfold GridSample CumulativeSum CopyTo
    Erf Diag CELU Shrink RMSNorm Spectrogram InverseSpectrogram Flip SDPA RotaryEmbed
"""
TYPES = _IN_ORDER.split()
INDEXES = {name: index for index, name in enumerate(TYPES)}
FIRST_CUSTOM = 256

_WINDOW_1D = "1:kernel_w 2:dilation_w=1 3:stride_w=1 4:pad_left 15:pad_right=pad_left"
_WINDOW_2D = f"""{_WINDOW_1D} 11:kernel_h=kernel_w 12:dilation_h=dilation_w 13:stride_h=stride_w
    14:pad_top=pad_left 16:pad_bottom=pad_top"""
_WINDOW_3D = f"""{_WINDOW_2D} 21:kernel_d=kernel_w 22:dilation_d=dilation_w 23:stride_d=stride_w
    24:pad_front=pad_left 17:pad_behind=pad_front"""
_ACTIVATION = "9:activation_type 10:activation_params:floats"
_KERNEL = f"0:num_output 5:bias_term 6:weight_data_size {_ACTIVATION}"
_CONVOLUTION_1D = f"{_KERNEL} {_WINDOW_1D} 18:pad_value:float 19:dynamic_weight"
_CONVOLUTION_2D = f"{_KERNEL} {_WINDOW_2D} 18:pad_value:float 19:dynamic_weight 8:int8_scale_term"
_CONVOLUTION_3D = f"{_KERNEL} {_WINDOW_3D} 18:pad_value:float"
_DECONVOLUTION_1D = f"{_KERNEL} {_WINDOW_1D} 18:output_pad_right 20:output_w 28:dynamic_weight"
_OUTPUT_PADS = "18:output_pad_right 19:output_pad_bottom=output_pad_right"
_DECONVOLUTION_2D = f"{_KERNEL} {_WINDOW_2D} {_OUTPUT_PADS} 20:output_w 21:output_h=output_w 28:dynamic_weight"
_DECONVOLUTION_3D = f"""{_KERNEL} {_WINDOW_3D} {_OUTPUT_PADS} 20:output_pad_behind=output_pad_right
    25:output_w 26:output_h=output_w 27:output_d=output_w"""
_POOLING_1D = """0:pooling_type 1:kernel_w 2:stride_w=1 3:pad_left 14:pad_right=pad_left 4:global_pooling 5:pad_mode
    6:avgpool_count_include_pad 7:adaptive_pooling 8:out_w"""
_POOLING_2D = f"""{_POOLING_1D} 11:kernel_h=kernel_w 12:stride_h=stride_w 13:pad_top=pad_left 15:pad_bottom=pad_top
    18:out_h=out_w"""
_OFFSETS = "0:woffset 1:hoffset 13:doffset 2:coffset 9:starts:ints 11:axes:ints"
_RECURRENT = "0:num_output 1:weight_data_size 2:direction 8:int8_scale_term"
_SPECTRUM = "0:n_fft 2:hoplen=n_fft//4 3:winlen=n_fft 4:window_type 5:center=1 7:normalized"
_YOLO = "0:num_class=20 1:num_box=5 2:confidence_threshold:float 3:nms_threshold:float 4:biases:floats"

ON_EVERY_LAYER = "30:shape_hints:ints 31:featmask"
PARAMS = {
    "ArgMax": "0:out_max_val 1:topk=1",
    "BatchNorm": "0:channels 1:eps:float",
    "Bias": "0:bias_data_size",
    "BinaryOp": "0:op_type 1:with_scalar 2:b:float",
    "Cast": "0:type_from 1:type_to",
    "CELU": "0:alpha:float",
    "Clip": "0:min:float 1:max:float",
    "Concat": "0:axis",
    "Convolution": _CONVOLUTION_2D,
    "Convolution1D": _CONVOLUTION_1D,
    "Convolution3D": _CONVOLUTION_3D,
    "ConvolutionDepthWise": f"{_CONVOLUTION_2D} 7:group=1",
    "ConvolutionDepthWise1D": f"{_CONVOLUTION_1D} 7:group=1",
    "ConvolutionDepthWise3D": f"{_CONVOLUTION_3D} 7:group=1",
    "CopyTo": _OFFSETS,
    "Crop": f"""{_OFFSETS} 3:outw 4:outh 14:outd 5:outc 6:woffset2 7:hoffset2 15:doffset2 8:coffset2 10:ends:ints
        19:starts_expr:text 20:ends_expr:text 21:axes_expr:text""",
    "CumulativeSum": "0:axis",
    "Deconvolution": _DECONVOLUTION_2D,
    "Deconvolution1D": _DECONVOLUTION_1D,
    "Deconvolution3D": _DECONVOLUTION_3D,
    "DeconvolutionDepthWise": f"{_DECONVOLUTION_2D} 7:group=1",
    "DeconvolutionDepthWise1D": f"{_DECONVOLUTION_1D} 7:group=1",
    "DeconvolutionDepthWise3D": f"{_DECONVOLUTION_3D} 7:group=1",
    "DeformableConv2D": f"{_KERNEL} {_WINDOW_2D}",
    "Dequantize": "0:scale_data_size=1 1:bias_data_size",
    "DetectionOutput": """0:num_class 1:nms_threshold:float 2:nms_top_k=300 3:keep_top_k=100
        4:confidence_threshold:float 5:variance0:float 6:variance1:float 7:variance2:float 8:variance3:float""",
    "Diag": "0:diagonal",
    "Dropout": "0:scale:float",
    "Einsum": "0:equation:ints",
    "Eltwise": "0:op_type 1:coeffs:floats",
    "ELU": "0:alpha:float",
    "Embed": "0:num_output 1:input_dim 2:bias_term 3:weight_data_size 18:int8_scale_term",
    "Exp": "0:base:float 1:scale:float 2:shift:float",
    "ExpandDims": "3:axes:ints",
    "Flip": "0:axes:ints",
    "Fold": f"{_WINDOW_2D} 20:output_w 21:output_h=output_w",
    "GELU": "0:fast_gelu",
    "Gemm": """0:alpha:float 1:beta:float 2:transA 3:transB 4:constantA 5:constantB 6:constantC
        7:constantM 8:constantN 9:constantK 10:constant_broadcast_type_C
        11:output_N1M 12:output_elempack 13:output_elemtype 14:output_transpose 18:quantize_term
        20:constant_TILE_M 21:constant_TILE_N 22:constant_TILE_K""",
    "GLU": "0:axis",
    "GridSample": "0:sample_type=1 1:padding_mode=1 2:align_corner 3:permute_fusion",
    "GroupNorm": "0:group=1 1:channels 2:eps:float 3:affine=1",
    "GRU": _RECURRENT,
    "HardSigmoid": "0:alpha:float 1:beta:float",
    "HardSwish": "0:alpha:float 1:beta:float",
    "InnerProduct": f"0:num_output 1:bias_term 2:weight_data_size 8:int8_scale_term {_ACTIVATION}",
    "Input": "0:w 1:h 11:d 2:c",
    "InstanceNorm": "0:channels 1:eps:float 2:affine=1",
    "Interp": """0:resize_type 1:height_scale:float 2:width_scale:float 3:output_height 4:output_width
        5:dynamic_target_size 6:align_corner 9:size_expr:text""",
    "InverseSpectrogram": f"{_SPECTRUM} 1:returns",
    "LayerNorm": "0:affine_size 1:eps:float 2:affine=1",
    "Log": "0:base:float 1:scale:float 2:shift:float",
    "LRN": "0:region_type 1:local_size=5 2:alpha:float 3:beta:float 4:bias:float",
    "LSTM": f"{_RECURRENT} 3:hidden_size=num_output",
    "MatMul": "0:transB",
    "MemoryData": "0:w 1:h 11:d 2:c 21:load_type=1",
    "MultiHeadAttention": """0:embed_dim 1:num_heads=1 2:weight_data_size 3:kdim=embed_dim 4:vdim=embed_dim
        5:attn_mask 6:scale:float 7:kv_cache 18:quantize_term""",
    "MVN": "0:normalize_variance 1:across_channels 2:eps:float",
    "Normalize": "0:across_spatial 1:channel_shared 2:eps:float 3:scale_data_size 4:across_channel=1 9:eps_mode",
    "Packing": "0:out_elempack=1 1:use_padding 2:cast_type_from 3:cast_type_to",
    "Padding": "0:top 1:bottom 2:left 3:right 4:type 5:value:float 6:per_channel_pad_data_size 7:front 8:behind",
    "Permute": "0:order_type",
    "PixelShuffle": "0:upscale_factor=1 1:mode",
    "Pooling": _POOLING_2D,
    "Pooling1D": _POOLING_1D,
    "Pooling3D": f"""{_POOLING_2D} 21:kernel_d=kernel_w 22:stride_d=stride_w 23:pad_front=pad_left
        16:pad_behind=pad_front 28:out_d=out_w""",
    "Power": "0:power:float 1:scale:float 2:shift:float",
    "PReLU": "0:num_slope",
    "PriorBox": """0:min_sizes:floats 1:max_sizes:floats 2:aspect_ratios:floats
        3:variance0:float 4:variance1:float 5:variance2:float 6:variance3:float 7:flip=1 8:clip
        9:image_width 10:image_height 11:step_width:float 12:step_height:float 13:offset:float
        14:step_mmdetection 15:center_mmdetection""",
    "Proposal": """0:feat_stride=16 1:base_size=16 2:pre_nms_topN=6000 3:after_nms_topN=300 4:nms_thresh:float
        5:min_size=16""",
    "PSROIPooling": "0:pooled_width=7 1:pooled_height=7 2:spatial_scale:float 3:output_dim",
    "Quantize": "0:scale_data_size=1",
    "Reduction": "0:operation 1:reduce_all=1 2:coeff:float 3:axes:ints 4:keepdims 5:fixbug0",
    "ReLU": "0:slope:float",
    "Reorg": "0:stride=1 1:mode",
    "Requantize": """0:scale_in_data_size=1 1:scale_out_data_size=1 2:bias_data_size
        3:activation_type 4:activation_params:floats""",
    "Reshape": """0:w=-233 1:h=-233 11:d=-233 2:c=-233 6:shape_expr:text
        12:input_batch_axis=233 13:output_batch_axis=233""",
    "RMSNorm": "0:affine_size 1:eps:float 2:affine=1",
    "RNN": _RECURRENT,
    "ROIAlign": "0:pooled_width 1:pooled_height 2:spatial_scale:float 3:sampling_ratio 4:aligned 5:version",
    "ROIPooling": "0:pooled_width 1:pooled_height 2:spatial_scale:float",
    "RotaryEmbed": "0:interleaved",
    "Scale": "0:scale_data_size 1:bias_term",
    "SDPA": "5:attn_mask 6:scale:float 7:kv_cache 18:int8_scale_term",
    "SELU": "0:alpha:float 1:lambda:float",
    "Shrink": "0:bias:float 1:lambd:float",
    "ShuffleChannel": "0:group=1 1:reverse",
    "Slice": "0:slices:ints 1:axis 2:indices:ints",
    "Softmax": "0:axis 1:fixbug0",
    "Spectrogram": f"{_SPECTRUM} 1:power 6:pad_type=2 8:onesided=1",
    "SPP": "0:pooling_type 1:pyramid_height=1",
    "Squeeze": "0:squeeze_w 1:squeeze_h 11:squeeze_d 2:squeeze_c 3:axes:ints",
    "StatisticsPooling": "0:include_stddev",
    "Threshold": "0:threshold:float",
    "Tile": "0:axis 1:tiles=1 2:repeats:ints",
    "UnaryOp": "0:op_type",
    "Unfold": f"{_WINDOW_2D} 18:pad_value:float",
    "YoloDetectionOutput": _YOLO,
    "Yolov3DetectionOutput": f"{_YOLO} 5:mask:bits 6:anchors_scale:floats",
}
"""Each type's params, in the notation of `declared`. A type that is not here has none of its own."""


def name_of(index: int) -> str:
    """The type that an index in a binary graph stands for."""
    return TYPES[index] if index < len(TYPES) else f"type{index}"


def params_of(type: str) -> dict[int, Param]:
    """What is known of a type's params, by id."""
    return _with_common(PARAMS.get(type, ""))


@cache
def _with_common(declarations: str) -> dict[int, Param]:
    return declared(f"{declarations} {ON_EVERY_LAYER}")


def reads_floats(type: str, id: int) -> bool:
    """Whether a layer reads a param as a float or an array of floats."""
    param = params_of(type).get(id)
    return param is not None and param.kind in ("float", "floats")


def type_table() -> Table:
    text = (
        f"`Index` is the `type` of a layer in a binary graph. Custom types count from {FIRST_CUSTOM} in order of first "
        "use. A param is written `id:name`. It is an int32 whose default is 0 or follows `=`, unless a kind follows: "
        "`float`, `text`, an array of `ints` or `floats`, or `bits`, which are floats that a text graph may spell as "
        "the integers with the same bits. A binary graph does not mark floats, so only this table tells them apart. "
        f"Every layer also takes `{ON_EVERY_LAYER}`."
    )
    rows = [
        [str(index), f"`{name}`", ", ".join(f"`{word}`" for word in sorted(PARAMS.get(name, "").split(), key=_id))]
        for name, index in INDEXES.items()
    ]
    return Table("Layer types", text, ["Index", "Type", "Params"], rows)


def _id(declaration: str) -> int:
    return next(iter(declared(declaration)))
