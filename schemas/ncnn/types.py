"""ncnn's built-in layer types, and what a binary graph leaves unsaid about them."""

from ..fields import Table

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

_FLOATS = {
    (0,): "CELU Dropout ELU ReLU Threshold",
    (0, 1): "Clip Gemm HardSigmoid HardSwish SELU Shrink",
    (0, 1, 2): "Exp Log Power",
    (0, 1, 2, 3, 4, 5, 6, 11, 12, 13): "PriorBox",
    (1,): "BatchNorm Eltwise InstanceNorm LayerNorm RMSNorm",
    (1, 2): "Interp",
    (1, 4, 5, 6, 7, 8): "DetectionOutput",
    (2,): "BinaryOp GroupNorm MVN Normalize PSROIPooling Reduction ROIAlign ROIPooling",
    (2, 3, 4): "LRN YoloDetectionOutput",
    (2, 3, 4, 6): "Yolov3DetectionOutput",  # its mask, id 5, is float bits that ncnn's tools print as integers
    (4,): "Proposal Requantize",
    (5,): "Padding",
    (6,): "MultiHeadAttention SDPA",
    (10,): """Deconvolution Deconvolution1D Deconvolution3D DeformableConv2D InnerProduct
        DeconvolutionDepthWise DeconvolutionDepthWise1D DeconvolutionDepthWise3D""",
    (10, 18): """Convolution Convolution1D Convolution3D
        ConvolutionDepthWise ConvolutionDepthWise1D ConvolutionDepthWise3D""",
    (18,): "Unfold",
}
FLOAT_IDS: dict[str, tuple[int, ...]] = {name: ids for ids, names in _FLOATS.items() for name in names.split()}
"""The params that a layer reads as a float or an array of floats."""


def type_table() -> Table:
    text = (
        f"The `type` of a layer in a binary graph. Custom types count from {FIRST_CUSTOM} in order of first use. "
        "That form does not say whether a number is an int32 or a float32: the params listed here are floats. "
        "So is the array 5 of `Yolov3DetectionOutput`, but a text graph may spell its floats' bits as integers."
    )
    rows = [[str(index), f"`{name}`", ", ".join(map(str, FLOAT_IDS.get(name, ())))] for name, index in INDEXES.items()]
    return Table("Layer types", text, ["Index", "Type", "Ids of float params"], rows)
