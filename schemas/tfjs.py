"""# TensorFlow.js

The weights of a TensorFlow.js model: one JSON file that lists them, and binary shards that hold their bytes.

| The JSON file is | Its root | The manifest |
|---|---|---|
| a layers model or a graph model, usually `model.json` | an object | under `weightsManifest` |
| a bare manifest, usually `weights_manifest.json` | an array | the array itself |

The format has no version number. Shards have no magic, header, padding or checksum.

## Finding a tensor

Join a group's shards in the order of `paths`. Its tensors follow each other from offset 0 in the order of `weights`,
with no alignment. Writers cut shards at a fixed size (4 MiB by default), so a tensor, or a single value, can straddle
two of them. TensorFlow.js misreads a last shard that is longer than the equal-sized ones before it.

Values are little-endian and in C order. A tensor has as many as the product of its `shape`. A string is a uint32
byte count and then the bytes, usually UTF-8, so the place of whatever follows a string tensor depends on the data.

## Decoding quantized values

If an entry has `quantization`, its `dtype` is that of the decoded values.

- `float16` values widen exactly to `float32`.
- A `uint8` or `uint16` code stands for `code * scale + min`, multiplied and then added in float64. For `float32`,
  round that once. For `int32`, round to the nearest integer with ties towards +infinity, modulo 2^32.

No other pair of types is valid.

## Local storage

A browser keeps a model as five strings under the keys `tensorflowjs_models/<name>/<item>`. The name may hold slashes.

| Item | Content |
|---|---|
| `info` | JSON: the date, and the byte counts of the next three |
| `model_topology` | JSON: `modelTopology` |
| `weight_specs` | JSON: the entries of all groups, as one array |
| `weight_data` | base64 of all groups' bytes |
| `model_metadata` | JSON: the other keys of `model.json`. May be absent |

`JSON.stringify(localStorage)` gives these as one JSON object, which can be saved as a file.

## Source

`tfjs-core/src/io/` (`io_utils.ts`, `types.ts`, `local_storage.ts`) in <https://github.com/tensorflow/tfjs>.
"""

import binascii
import math
from typing import Any

from construct import IfThenElse, Int32ul, Struct, this

from .dialects.json.shapes import ANYTHING, Either, Items, Null, Number, Object, Text, Whole
from .dialects.json.text import Document as Document
from .dialects.json.text import Json
from .fields import MAX_RANK, Call, Draw, Each, Field, Limit, Malformed, Payload, Strings, Surplus, Table, View

MANIFEST = "weightsManifest"
TOPOLOGY = "modelTopology"
STORAGE_PREFIX = "tensorflowjs_models/"

DTYPES = {"float32": 4, "int32": 4, "bool": 1, "complex64": 8, "string": 4}
"""The bytes per value of each dtype. For a string, those of its length."""
FOREIGN_DTYPES = {
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8) if (kind, size) != ("int", 4)},
    "float16": 2,
    "float64": 8,
}
"""The same for dtypes that some writers use and that TensorFlow.js refuses."""
_WIDTHS = DTYPES | FOREIGN_DTYPES
QUANTIZATIONS = {"uint8": 1, "uint16": 2, "float16": 2}
"""The bytes per value of each quantization."""
DECODES_TO = {"uint8": ("float32", "int32"), "uint16": ("float32", "int32"), "float16": ("float32",)}

VALUE_SIZES = Table(
    "Bytes per value",
    "By `quantization.dtype` if the entry has one, else by `dtype`. A `complex64` is two float32, the real part first.",
    ("Type", "Bytes"),
    [(f"`{name}`", str(size)) for name, size in (DTYPES | QUANTIZATIONS | {"string": "4 + its length"}).items()],
)

Quantization = Object(
    "Quantization",
    "dtype" / Text(QUANTIZATIONS) * "The type of the stored values.",
    "min" / Number().optional() * "What code 0 stands for. `uint8` and `uint16` need it.",
    "scale" / Number().optional() * "The step from one code to the next. `uint8` and `uint16` need it.",
    "original_dtype" / ANYTHING.optional() * "Repeats the entry's `dtype`. Readers ignore it.",
)

Entry = Object(
    "Entry",
    "name" / Text() * "What the topology calls this tensor. If it is repeated, TensorFlow.js keeps the last.",
    "shape" / Items(Whole("dimension"), most=MAX_RANK) * "Outermost first; empty for a scalar.",
    "dtype" / Text(_WIDTHS) * "The type of the decoded values. TensorFlow.js loads only the first five.",
    "quantization" / Either(Quantization, Null()).optional() * "How values are stored. TensorFlow.js refuses null.",
    "group" / ANYTHING.optional() * 'A label, `"model"` or `"optimizer"`. It does not affect the layout.',
)

Group = Object(
    "Group",
    "paths" / Items(Text()) * "The shards, relative to the JSON file's folder. May be empty if no tensor has bytes.",
    "weights" / Items(Entry) * "The tensors, in the order of their bytes.",
)

Manifest = Items(Group)

ModelJson = Object(
    "Model",
    "format" / ANYTHING.optional() * '`"layers-model"` or `"graph-model"`. Older files lack it.',
    "generatedBy" / ANYTHING.optional() * "The framework that made the model.",
    "convertedBy" / ANYTHING.optional() * "The converter that wrote the file, or null.",
    TOPOLOGY / ANYTHING.optional() * "A Keras configuration, or a TensorFlow `GraphDef` as JSON.",
    MANIFEST / Either(Manifest, Null()).optional() * "The weights. A model needs this key or the topology.",
)

FileText = Json(Either(ModelJson, Manifest))

File = Struct("document" / FileText * "The whole file.")


def count_of(entry: dict[str, Any]) -> int:
    return math.prod(map(int, entry["shape"]))


def width_of(entry: dict[str, Any]) -> int:
    """The bytes that one of an entry's values takes. For a string, the least that it can take."""
    quantization = entry.get("quantization")
    return QUANTIZATIONS[quantization["dtype"]] if quantization else _WIDTHS[entry["dtype"]]


def stored_size(entry: dict[str, Any]) -> int:
    return width_of(entry) * count_of(entry)


StringValues = Strings(Call("the product of `shape`", count_of, this.item), Int32ul)
NumberValues = View(Call("the product of `shape` x the bytes per value", stored_size, this.item))
Values = IfThenElse(this.item.dtype == "string", StringValues, NumberValues)

Weights = Struct(
    "weights" / Each(this._params.entries, Values, "entry of the group's `weights`") * "One tensor's values.",
    "surplus" / Surplus() * "TensorFlow.js ignores further bytes, but then misreads every later group.",
)


class Base64(Field):
    """The rest of the data as base64, in the one spelling that browsers write."""

    mark = "payload"

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        text = data[start:]
        try:
            decoded = binascii.a2b_base64(text, strict_mode=True)
        except binascii.Error as error:
            raise Malformed(f"is not base64: {error}") from None
        whole = len(decoded) // 3
        if text[4 * whole :] != self.write(decoded[3 * whole :]):
            raise Malformed("is not base64: its padding is wrong", start + 4 * whole)
        return memoryview(decoded), len(data)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return binascii.b2a_base64(bytes(value), newline=False)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return draw.binary(draw.size(least=0))

    def describe(self) -> str:
        return "base64 with `=` padding and no line breaks, to the end"


Info = Object(
    "Info",
    "dateSaved" / ANYTHING.optional() * "ISO 8601, in UTC, with milliseconds.",
    "modelTopologyType" / Text(["JSON"]) * "No other kind of topology can be stored.",
    "modelTopologyBytes" / ANYTHING.optional() * "The UTF-8 length of `JSON.stringify` of the topology, or 0.",
    "weightSpecsBytes" / ANYTHING.optional() * "The same for the entries.",
    "weightDataBytes" / ANYTHING.optional() * "The size of the weights before base64.",
)

STORAGE_ITEMS = {
    "info": Struct("document" / Json(Info) * "When the model was saved, and its sizes."),
    "model_topology": Struct("document" / Json(ANYTHING) * "As `modelTopology`."),
    "weight_specs": Struct("document" / Json(Items(Entry)) * "The tensors, in the order of their bytes."),
    "weight_data": Struct("data" / Base64() * "Decodes to the bytes of one group."),
    "model_metadata": Struct("document" / Json(Object("Keys")) * "The other keys of `model.json`."),
}

LIMITS = [Limit(MAX_RANK, "The most dimensions of a tensor.")]


def tables() -> list[Table]:
    return [VALUE_SIZES]


FILES = {
    "The JSON file": File,
    "A group's shards, joined": Weights,
    **{f"Local storage: `{item}`": schema for item, schema in STORAGE_ITEMS.items()},
}
