"""The kinds of layer that Unity has, as of release 2.4.0, and what their inputs are for."""

from __future__ import annotations

from tensorio.schemas import sentis

DEQUANTIZE, CAST = "DequantizeUint8", "Cast"
FLOAT32 = sentis.DTYPES.index("float32")
"""The argument of a Cast to that type."""
WEIGHTED = ("Conv", "ConvTranspose", "Dense", "DenseBatched", "MatMul", "MatMul2D")

_KNOWN = """
Abs Acos Acosh Add And ArgMax ArgMin AsStrided Asin Asinh Atan Atan2 Atanh AveragePool BatchNormalization Bernoulli
BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow BroadcastArgs Cast CastLike Ceil Celu Clip Compress Concat
ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DFT Dense DenseBatched DepthToSpace DequantizeUint8 Diagonal Div
Einsum Elu Equal Erf Exp Expand Expm1 Flatten Floor FloorDiv Gather GatherElements GatherND Gelu GeluFast
GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample HammingWindow HannWindow HardSigmoid HardSwish
HardTanh Hardmax Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
Log10 Log1p Log2 LogSoftmax MatMul MatMul2D Max MaxPool MelWeightMatrix Min Mish Mod MoveDim Mul Multinomial Narrow
Neg NonMaxSuppression NonZero Not NotEqual OneHot Or PRelu Pad Pow RMSNormalization RandomNormal RandomNormalLike
RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
ReduceMin ReduceProd ReduceSum ReduceSumSquare ReduceVariance Relu Relu6 Reshape Resize RoiAlign Round Rsqrt STFT
ScalarMad ScaleBias ScatterElements ScatterND Select Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice SliceSet
Softmax Softplus Softsign SpaceToDepth Split Sqrt Square Squeeze Sub Swish Tan Tanh ThresholdedRelu Tile TopK
Transpose Trilu Trunc TruncDiv Unsqueeze Where Xor
"""
KNOWN = frozenset(_KNOWN.split())
ONLY_IN_VERSION_1 = frozenset({"Sum", "Mean"})

_LAYER = ("input", "weight", "bias")
_NORM = ("input", "scale", "bias", "mean", "variance")
INPUTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Dense", "DenseBatched"], _LAYER),
    **dict.fromkeys(["MatMul", "MatMul2D"], _LAYER[:2]),
    **dict.fromkeys(["ScaleBias", "BatchNormalization", "InstanceNormalization", "LayerNormalization"], _NORM),
    "RMSNormalization": _NORM[:2],
    "PRelu": ("input", "slope"),
    "LSTM": ("input", "weight", "recurrent", "bias", "lengths", "initial_h", "initial_c", "peepholes"),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND"], ("table", "indices")),
    **dict.fromkeys(["Reshape", "Expand"], ("input", "shape")),
    **dict.fromkeys(["Squeeze", "Unsqueeze"], ("input", "axes")),
    "Slice": ("input", "starts", "ends", "axes", "steps"),
    "Clip": ("input", "min", "max"),
    "Pad": ("input", "pads", "value", "axes"),
    "Resize": ("input", "sizes"),
}
"""These go into the names of constants, so they must never change. Any other input is known by its number."""


def input_name(type: str, number: int) -> str:
    names = INPUTS.get(type, ())
    return names[number] if number < len(names) else f"input{number}"
