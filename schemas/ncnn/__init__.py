"""# ncnn: `.param`, `.param.bin` and `.bin`

The model format of Tencent's ncnn, as of release 1.0.20261020. A model is two files, and neither names the other:

- the graph: text in `X.param`, or the same without names in the binary `X.param.bin`;
- the weights, in `X.bin`: each layer's arrays ("blobs") in layer order, with no header, index or lengths.

Numbers are little-endian. A `.pnnx.param` starts with the same magic number but is another format.

## Getting the values

1. Read each layer's type and params from the graph.
2. Look the type up in "Blobs by layer". A type that is not there has no blobs. Work out the layer's terms, and keep
   the rows whose condition holds. Each is one blob, of as many values as the product of its shape, in C order.
3. Read the blobs from the `.bin` in that order. The last must end at the end of the file. Nothing else shows that the
   two files belong together, or that a custom layer reads no weights.

A tensor's name is `<layer name>.<member>`. In a binary graph the layer's position, from 0, stands for its name.

## Quantized weights

An int8 weight is `stored / scale`, or 0 where the scale is 0. The scales are the blob that its row names: n scales
apply to n equal runs of the values, or to the n columns where the row says so.

In a packed weight each row is a stream of `bits`-bit two's-complement numbers, lowest bit first, padded to a whole
byte. Each `block` numbers of a row are divided by one of its `quantize_scales`. If there are `input_scales`, the layer
multiplies each input column by one, which is the same as multiplying that column of the weight.

## Source

- Graph: [net.cpp](https://github.com/Tencent/ncnn/blob/master/src/net.cpp) and
  [paramdict.cpp](https://github.com/Tencent/ncnn/blob/master/src/paramdict.cpp)
- Storage tags: [modelbin.cpp](https://github.com/Tencent/ncnn/blob/master/src/modelbin.cpp)
- Blobs: `load_model` of each layer in [src/layer](https://github.com/Tencent/ncnn/tree/master/src/layer)
- Binary graph: [ncnn2mem.cpp](https://github.com/Tencent/ncnn/blob/master/tools/ncnn2mem.cpp)
"""

from ..fields import Table
from . import binary, notation, params, text, types, weights
from .binary import BinaryFile, BinaryLayer, BinaryParam, BinaryString
from .layers import LAYOUTS, layout_tables
from .text import File, Layer
from .types import type_table
from .weights import StoredBlob, Weights, tag_table

__all__ = [
    "FILES",
    "LAYOUTS",
    "BinaryFile",
    "BinaryLayer",
    "BinaryParam",
    "BinaryString",
    "File",
    "Layer",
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


def tables() -> list[Table]:
    return [tag_table(), *layout_tables(), type_table()]
