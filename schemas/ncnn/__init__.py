"""# ncnn: `.param`, `.param.bin` and `.bin`

The model format of Tencent's ncnn, as of release 1.0.20261020. A model is two files, and neither names the other:

- the graph: text in `X.param`, or the same without names in the binary `X.param.bin`;
- the weights, in `X.bin`: each layer's arrays ("blobs") in layer order, with no header, index or lengths.

Both forms of a graph go with the same `X.bin`. A binary graph starts with the bytes `DD 85 76 00`, and a text graph
with the digits `7767517`. So does a `.pnnx.param`, which is another format. Numbers are little-endian.

## Getting the values

1. Read each layer's type and params from the graph. "Layer types" has the params' names and defaults.
2. Look the type up in "Blobs by layer". A type that is not there has no blobs. Work out its "Terms by layer", and
   keep the rows whose condition holds. Each is one blob, of as many values as the product of its shape, in C order.
3. Read the blobs from the `.bin` in that order, each as its storage says in "Storage tags". The last must end at the
   end of the file. Nothing else shows that the two files belong together, or that a custom layer reads no weights.

The graph is invalid if a blob has no values, if an expression divides by 0, or if a shape does not hold the number of
values that its row states.

A tensor's name is `<layer name>.<member>`. In a binary graph the layer's position, from 0, stands for its name.

## What the axes mean

- Convolution weights are output-first, those of deconvolutions too, and no kernel is flipped. `in` counts the input
  channels of one group. "DepthWise" means any grouped convolution.
- The gates of a recurrent layer lie one after another: input, forget, output, cell in `LSTM`, and reset, update, new
  in `GRU`. The rows of `bias_c_data` are sums of the input and hidden biases, except that `GRU` keeps the two of its
  new gate apart, the input's first.
- `Gemm` multiplies an `M` by `K` matrix with a `K` by `N` one.

## Quantized weights

An int8 weight is `stored / scale`, or 0 where the scale is 0. The scales are the blob that its row names: n scales
apply to n equal runs of the values, or to the n columns where the row says so.

In a packed weight each row is a stream of `bits`-bit two's-complement numbers, lowest bit first, padded to a whole
byte. The number at `[r, c]` is divided by `quantize_scales[r, c // block]` and, if the layer has input scales,
multiplied by `input_scales[c]`. A packed `MemoryData` is plain bytes.

Scales do not fix the tag: a layer with int8 scales may store floats, which are then the real values.

## Source

- Graph: [net.cpp](https://github.com/Tencent/ncnn/blob/master/src/net.cpp) and
  [paramdict.cpp](https://github.com/Tencent/ncnn/blob/master/src/paramdict.cpp)
- Storage tags: [modelbin.cpp](https://github.com/Tencent/ncnn/blob/master/src/modelbin.cpp)
- Blobs: `load_model` of each layer in [src/layer](https://github.com/Tencent/ncnn/tree/master/src/layer)
- Binary graph: [ncnn2mem.cpp](https://github.com/Tencent/ncnn/blob/master/tools/ncnn2mem.cpp)
"""

from ..fields import Limit, Table
from . import binary, notation, params, text, types, weights
from .binary import BinaryFile, BinaryLayer, BinaryParam, BinaryString
from .layers import LAYOUTS, layout_tables
from .text import File, Layer, MiscountedFile
from .types import type_table
from .weights import StoredBlob, Weights, tag_table

__all__ = [
    "FILES",
    "LAYOUTS",
    "LIMITS",
    "BinaryFile",
    "BinaryLayer",
    "BinaryParam",
    "BinaryString",
    "File",
    "Layer",
    "MiscountedFile",
    "StoredBlob",
    "Weights",
    "binary",
    "notation",
    "params",
    "tables",
    "text",
    "types",
    "weights",
]

FILES = {"Text graph (.param)": File, "Binary graph (.param.bin)": BinaryFile, "Weights (.bin)": Weights}
LIMITS = [
    Limit(text.MAX_ITEMS, "The most layers or edges in a graph, and inputs or outputs of a layer, as in ncnn."),
    Limit(notation.MAX_VALUES, "The most values in a blob."),
]


def tables() -> list[Table]:
    return [tag_table(), *layout_tables(), type_table()]
