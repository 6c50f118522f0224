"""Unity Barracuda (`.nn`, `.bc`)

One file: a graph, one block of weights, then an optional trailer. Everything is little-endian, and nothing is aligned
except by `padding`. There is no compression, checksum or real magic number: a file starts with a byte from 16 to 20 and
seven zero bytes. A negative count is invalid. The two suffixes stand for the same layout.

## Versions

| Version | Written by | Change |
|---|---|---|
| 16 | the Python converters (no trailer); Barracuda 0.4 to 1.0 | 4-entry shapes and axes |
| 17 | Barracuda 1.1 to 2.0 | 8-entry shapes and axes |
| 18 | Barracuda 2.1 | the trailer gains `metadata` |
| 19 | Barracuda 2.2 | `padding` |
| 20 | Barracuda 2.3 to 3.0 | `weight_type` |

Barracuda 3.0 loads versions 16, 18 and 20.

## Tensors

Each dataset is a tensor, in C order, with the bytes `weights[offset * unit : (offset + length) * unit]`. Its values
are IEEE float16 if `weight_type` is 1 or its `item_size` is 2, and float32 otherwise. There are no integer tensors.
`length` is the size of the shape's values in `unit`s, rounded up: with `item_size` 2, half the number of values.

Writers lay the datasets end to end in file order. Unity checks neither that, nor that a dataset lies inside `weights`,
nor that `length` agrees with the shape. Before version 19 the weights may start at any offset, so copy them if your
floats must be aligned.

A shape of four entries is `N, H, W, C`. One of eight is `S, R, N, T, D, H, W, C` (sequence, directions, batch, extra,
depth, height, width, channels), so `[n, h, w, c]` and `[1, 1, n, 1, 1, h, w, c]` have the same bytes. Unity takes an
entry below 1 as 1.

| Layer | Datasets, in order |
|---|---|
| `Dense`, `Dense3` | kernel `[in, 1, 1, out]`, bias `[1, 1, 1, out]` |
| `Conv2D`, `Conv2DTrans` | kernel `[kh, kw, in, out]`, not flipped; bias |
| `DepthwiseConv2D` | kernel `[kh, kw, 1, out]`, bias |
| `Conv3D` | kernel `[1, kd, kh, 1, 1, kw, in, out]`, bias |
| `ScaleBias`, `Normalization` | scale and bias, each `[1, 1, 1, channels]` |
| `Load` | constants, which other layers read by the dataset's name |

## Source

`ModelLoader.cs`, `ModelWriter.cs` and `Model.cs` in <https://github.com/Unity-Technologies/barracuda-release>, and
`mlagents/trainers/barracuda.py` in ML-Agents 0.21.
"""

from typing import Any

from construct import Computed, Enum, If, Int32sl, Int64sl, Struct, Tell, this

from .fields import (
    MAX_RANK,
    Bounded,
    Calculated,
    Call,
    Counted,
    DotNetString,
    Filler,
    Marked,
    Require,
    Surplus,
    Trailing,
    View,
    exact_float32,
)

VERSIONS = range(16, 21)
LOADED_VERSIONS = (20, 16, 18)
"""Those that Barracuda has loaded since 2.3."""
TRAILER_START = rb"[\x01-\x40](\0{0,3}\Z|\0{3}[A-Za-z])"
"""The length and the first letter of `ir_source`, which tell a damaged trailer from any other surplus."""
FLOAT32, FLOAT16 = 0, 1
"""The values of `weight_type`."""


def _codes(listing: str) -> dict[str, int]:
    """Names with their codes. A name without one follows the name before it."""
    codes, code = {}, -1
    for word in listing.split():
        name, _, stated = word.partition("=")
        codes[name] = code = int(stated or code + 1)
    return codes


LAYER_TYPES = _codes("""
    Nop=0 Dense MatMul Dense3
    Conv2D=20 DepthwiseConv2D Conv2DTrans Upsample2D MaxPool2D=25 AvgPool2D GlobalMaxPool2D GlobalAvgPool2D Border2D
    Conv3D=30 Conv3DTrans=32 Upsample3D MaxPool3D=35 AvgPool3D GlobalMaxPool3D GlobalAvgPool3D Border3D
    Activation=50 ScaleBias Normalization LRN
    Dropout=60 RandomNormal=64 RandomUniform Multinomial OneHot TopKIndices TopKValues NonZero Range RoiAlign
    Add=100 Sub Mul Div Pow Min=110 Max Mean
    ReduceL1=120 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare
    Greater=140 GreaterEqual Less LessEqual Equal LogicalOr LogicalAnd LogicalNot LogicalXor Where Sign
    Pad=159 Pad2DReflect Pad2DSymmetric Pad2DEdge ArgMax ArgMin
    ConstantOfShape=199 Flatten Reshape Transpose Squeeze Unsqueeze Gather DepthToSpace SpaceToDepth Expand Resample2D
    Concat=210 StridedSlice Tile Shape NonMaxSuppression LSTM ScatterND
    Load=255
""")
ACTIVATIONS = _codes("""
    None=0 Relu Softmax Tanh Sigmoid Elu Relu6 LeakyRelu Selu Swish LogSoftmax Softplus Softsign PRelu
    Hardmax=20 HardSigmoid
    Abs=100 Neg Ceil Clip Floor Round Reciprocal=110 Sqrt Pow Exp Log
    Acos=200 Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Erf
""")

LayerType = Enum(Int32sl, **LAYER_TYPES)
Activation = Enum(Int32sl, **ACTIVATIONS)

String = DotNetString(Int32sl)
Strings = Counted(Int32sl, String)
Integers = Counted(Int32sl, Int32sl)
Shape = Counted(Int32sl, Marked("dimension", Int32sl), limit=MAX_RANK)
Float = exact_float32("<")

Input = Struct(
    "name" / String * "What layers call this input. May be empty.",
    "shape" / Shape * "-1 is an unknown size, usually the batch.",
)

Memory = Struct(
    "shape" / Shape * "Of the recurrent state.",
    "input" / String * "The name under which layers read the state.",
    "output" / String * "The layer whose result is the next state.",
)

Dataset = Struct(
    "name" / String * "The tensor's name. Nothing makes it unique.",
    "shape" / Shape * "Outermost first: 4 entries in version 16 and 8 later, but go by the stored count.",
    "offset" / Marked("offset", Int64sl) * "From the start of `weights`, in `unit`s.",
    "item_size" / Int32sl * "2 marks float16 values in a block of 4-byte units. Otherwise 4, whatever the unit.",
    "length" / Marked("length", Bounded(Int32sl, 0, 2**31 - 1)) * "In `unit`s; not in bytes, and not always in values.",
)

Layer = Struct(
    "name" / String * "Also the name of the layer's result.",
    "type" / LayerType * "The operation. Unknown codes are legal.",
    "activation" / Activation * "Applied to the result; for an `Activation` layer, the operation itself.",
    "unused_1" / Integers * "Read and ignored. Writers leave it empty.",
    "unused_2" / Integers * "Read and ignored. Writers leave it empty.",
    "pad" / Integers * "`[-1]` is same padding with the extra at the end, `[-2]` at the start. Other types reuse it.",
    "stride" / Integers * "For convolution and pooling. Other types reuse it, so assume no length.",
    "pool" / Integers * "The window of a pooling layer. Other types reuse it, as `Reshape` does for its shape.",
    "axis" / Int32sl * "Counts 4D axes in version 16 and 8D axes later. -1 where unused.",
    "alpha" / Float * "First parameter of the operation. 1 where unused.",
    "beta" / Float * "Second parameter of the operation. 0 where unused.",
    "unused_3" / Integers * "Read and ignored. Writers leave it empty.",
    "inputs" / Strings * "Names of inputs, memories or earlier layers.",
    "datasets" / Counted(Int32sl, Dataset) * "The layer's weights: kernel then bias, or a `Load` layer's constants.",
)

ImporterWarning = Struct(
    "layer" / String * "The layer that the warning is about.",
    "message" / String * "What the importer had to say.",
)

Property = Struct(
    "key" / String * "Unique within the trailer.",
    "value" / String * "Any text.",
)

Trailer = Struct(
    "ir_source" / String * "What the model was imported from, such as `ONNX`. Unity assumes `Script`.",
    "ir_version" / String * "The version of that source. Unity assumes `NA`.",
    "producer_name" / String * "The tool that made the source. Unity assumes `Script`.",
    "warnings" / Counted(Int32sl, ImporterWarning) * "Shown in Unity's inspector.",
    "metadata" / If(this._.version >= 18, Counted(Int32sl, Property)) * "Free-form properties.",
)


def unit_of(weight_type: int | None) -> int:
    return 2 if weight_type == FLOAT16 else 4


def total_length(layers: Any) -> int:
    return sum([dataset["length"] for layer in layers for dataset in layer["datasets"]])


_KNOWN = (this.magic >= 0) & (this.magic % 255 >= VERSIONS[0]) & (this.magic % 255 <= VERSIONS[-1])
_UNIT = Call("2 if {0} is 1, else 4", unit_of, this.weight_type)
_TOTAL = Call("the sum of `length` over all datasets", total_length, this.layers)
WeightType = Marked("tag", Bounded(Int32sl, FLOAT32, FLOAT16))

Header = Struct(
    "magic" / Marked("tag", Int64sl) * "Every writer stores the bare version.",
    Require(_KNOWN, "the magic number {0} is not a version from 16 to 20", this.magic),
    "version" / Computed(this.magic % 255) * "A remainder by 255, not a mask.",
    "inputs" / Counted(Int32sl, Input) * "What the caller feeds in.",
    "outputs" / Strings * "Names of the layers whose results the caller gets.",
    "memories" / Counted(Int32sl, Memory) * "State that is carried from one run to the next.",
    "layers" / Counted(Int32sl, Layer) * "In the order that they run.",
    "weight_type" / If(this.version >= 20, WeightType) * "0 or absent: float32. 1: all of `weights` is float16.",
    "unit" / Calculated(_UNIT) * "The bytes that one step of a dataset's `offset` or `length` counts.",
    "graph_end" / Tell * "Where `padding` starts.",
    "padding" / If(this.version >= 19, Filler(16 - this.graph_end % 16)) * "Zeros. A full 16 if already aligned.",
    "weights_start" / Tell * "Where `weights` starts.",
)

File = Header + Struct(
    "weights" / View(_TOTAL * this.unit) * "The values of all datasets. Its size is a sum, not the largest end.",
    "trailer" / Trailing(Trailer, TRAILER_START) * "Where the model came from. May be absent in any version.",
    "surplus" / Surplus() * "Unity ignores further bytes, but they mean that the file is damaged.",
)

FILES = {"The `.nn` or `.bc` file": File}
