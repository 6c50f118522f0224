"""PyTorch checkpoint (`.pt`, `.pth`, `.ckpt`, `.bin`)

A pickle describes any Python object. The tensors in it are windows on storages, whose bytes lie outside the pickle.

## The ZIP layout

This is the default since PyTorch 1.6. All members lie in one top folder of any name.

| Member | Contents |
|---|---|
| `data.pkl` | The pickle. |
| `data/<key>` | The bytes of one storage. PyTorch stores them uncompressed, from a multiple of 64. |
| `version` | The archive's version in decimal: 3, and more for some TorchScript. It may be `.data/version`. |
| `byteorder` | `little` or `big`. If it is absent, little. |
| `.format_version` | If it is `1`, storages lie in the order of their keys, and a reader may compute their offsets. |
| `constants.pkl`, `constants/<key>`, `code/` | TorchScript only: a second pickle, its storages, and the source. |

A CRC of 0 means that the writer computed none.

## The stream layout

This is the layout before 1.6, and with `_use_new_zipfile_serialization=False`. Five pickles precede the storages.

## Storages and tensors

A storage is the persistent id `("storage", type, key, location, count)`. The stream layout adds `None`, or
`(key, offset, count)` for a part of a storage. A tensor is a call, with offset and strides in elements.

## Shards

`pytorch_model.bin.index.json` is the same index as that of safetensors. Each shard is a checkpoint of its own.

## Source

`torch/serialization.py`, `torch/_utils.py` and `torch/_weights_only_unpickler.py` in <https://github.com/pytorch/pytorch>.
"""

import re
from collections.abc import Iterator

from construct import Int64ul, Struct, Tell, this

from . import pickle, zip
from .fields import ITEM, MAX_RANK, Each, Limit, Marked, Surplus, Table, View, option

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STREAM_VERSION = 1001
ALIGNMENT = 64
ARCHIVE_VERSIONS = range(1, 11)
"""The values of the member `version` that torch reads."""

# Patterns for the start of a file.
STREAM_START = bytes(pickle.Program([("PROTO", 2), pickle.integer(MAGIC_NUMBER)]).encoded())
_MAGIC = re.escape(pickle.integer(MAGIC_NUMBER)[1])
STREAM_SIGNATURE = rb"(?s:%s(?:\x95.{8})?\x8a\r?\n%s|L%dL?\r?\n)" % (pickle.START, _MAGIC, MAGIC_NUMBER)
"""The number's length happens to be LF. With CR before it, the file is still known, so that the cause can be named."""
ZIP_SIGNATURE = rb"(?s:PK\x03\x04.{26}[^/\0]*/(?:data\.pkl|data/\d|code/|version|byteorder)(?![^\0]{0,200}?\.npy))"
"""The members that torch writes first."""
TAR_SIGNATURE = rb"(?s:(?=.{0,507}ustar)(?:.*\0)?(?:sys_info|storages|tensors|pickle)\0{16})"

MAX_DEPTH, MAX_COPIED_DEPTH = 1000, 200
NAME_ALLOWANCE, NAME_RATIO = 1 << 22, 64
VALUE_ALLOWANCE, VALUE_RATIO = 1 << 28, 1024

UNTYPED = "torch.storage.UntypedStorage"
STORAGE_TYPES = {
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.QInt8Storage": "qint8",
    "torch.QUInt8Storage": "quint8",
    "torch.QInt32Storage": "qint32",
    "torch.QUInt4x2Storage": "quint4x2",
    "torch.QUInt2x4Storage": "quint2x4",
}
"""torch's name for the element type of each class of storage."""
UNTYPED_DTYPES = (
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
"""The types that numpy or ml_dtypes have under the same name, and that have no class of storage."""
STORED_AS = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "bits16": "uint16",
    "complex32": "uint32",
    **dict.fromkeys(["quint4x2", "quint2x4", "float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"], "uint8"),
    **{f"{kind}{bits}": f"{kind}8" for kind in ("int", "uint") for bits in range(1, 8)},
}
"""torch's other types, and numpy's for one stored element of each."""

TENSOR, TENSOR_V2, TENSOR_V3 = (f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
QUANTIZED, SPARSE = "torch._utils._rebuild_qtensor", "torch._utils._rebuild_sparse_tensor"
PARAMETER, PARAMETER_WITH_STATE = "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"
SUBCLASS, META = "torch._tensor._rebuild_from_type_v2", "torch._utils._rebuild_meta_tensor_no_storage"
FROM_NUMPY = "torch._utils._rebuild_device_tensor_from_numpy"
FROM_CPU = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
ARRAY, ARRAY_FROM_BUFFER = "numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"
NUMPY_SCALAR = "numpy.core.multiarray.scalar"

CALLS = {
    TENSOR: "storage, offset, shape, strides",
    TENSOR_V2: "The same, requires_grad, hooks, and perhaps a dict whose `conj` and `neg` change the values",
    TENSOR_V3: "As `_v2`, with a dtype before the dict. The storage is untyped, and counts bytes",
    QUANTIZED: "The first four, then `(scheme, scale, zero_point)` or `(scheme, scales, zero_points, axis)`",
    SPARSE: "layout, then `(indices, values, shape)` or `(compressed_indices, plain_indices, values, shape)`",
    PARAMETER: "A tensor, requires_grad, hooks",
    PARAMETER_WITH_STATE: "The same, and the parameter's attributes",
    SUBCLASS: "A function of this table, a subclass, that function's arguments, and the attributes",
    FROM_NUMPY: "An array, dtype, device, requires_grad",
    FROM_CPU: "A tensor, dtype, device, requires_grad",
    META: "dtype, shape, strides. There are no values",
    ARRAY: "A numpy array, whose state is `(1, shape, dtype, fortran_order, bytes)`. numpy 2 says `numpy._core`",
    ARRAY_FROM_BUFFER: "A numpy array in protocol 5: bytes, dtype, shape, order",
}

WEIGHTS_ONLY_NAMES = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(bytearray|set|complex)"
    r"|torch\.(Size|Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout|_tensor\._rebuild_from_type_v2)"
    r"|torch\.(storage\.(Unt|T)ypedStorage|per_(tensor|channel)_(affine|symmetric)|per_channel_affine_float_qparams)"
    r"|torch\.(cuda\.)?(sparse\.)?(BFloat16|Bool|Byte|Char|Double|Float|Half|Int|Long|Short)Tensor"
    r"|torch\._utils\._rebuild_(nested_tensor|wrapper_subclass)"
)
"""What `torch.load` takes by default, besides the dtypes, the storage types, and torch's own functions in `CALLS`."""
WEIGHTS_ONLY_OPCODES = {
    *("PROTO", "STOP", "GLOBAL", "NEWOBJ", "REDUCE", "BUILD", "BINPERSID", "MARK", "NONE", "NEWTRUE", "NEWFALSE"),
    *("APPEND", "APPENDS", "SETITEM", "SETITEMS", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "LONG1", "BINFLOAT"),
    *("EMPTY_TUPLE", "EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "BININT", "BININT1", "BININT2", "BINUNICODE"),
    *("SHORT_BINSTRING", "BINGET", "LONG_BINGET", "BINPUT", "LONG_BINPUT"),
}

Stream = Struct(
    "magic" / pickle.Opcodes() * "The number `0x1950a86a20f9469cfc6c`.",
    "version" / pickle.Opcodes() * "The number 1001.",
    "system" / pickle.Opcodes() * "A dict about the writer's machine, which readers ignore.",
    "object_start" / Tell * "The offset reached so far.",
    "object" / pickle.Opcodes() * "What was saved.",
    "storage_keys" / pickle.Opcodes() * "A list of the storages' keys, in the order in which they follow.",
    "storages_start" / Tell * "The offset reached so far.",
    "storages" / View() * "One storage for each key.",
)

Storage = Struct(
    "count" / Marked("length", Int64ul) * "The number of elements, as in the storage's persistent id.",
    "data_start" / Tell * "The offset reached so far.",
    "data" / View(this.count * ITEM) * "The elements, little-endian and not aligned. `item` is the size of one.",
)

Storages = Struct(
    "records" / Each(option("element_sizes", ()), Storage, "key") * "In the order of `storage_keys`.",
    "surplus" / Surplus() * "PyTorch ignores further bytes.",
)

File = zip.File

FILES = {**zip.FILES, "data.pkl": pickle.File, "The stream layout": Stream, "The stream's storages": Storages}
LIMITS = [
    *zip.LIMITS,
    Limit(MAX_RANK, "The most dimensions of a tensor."),
    Limit(MAX_DEPTH, "How deep the pickled containers and objects may nest. A cycle is followed once."),
    Limit(MAX_COPIED_DEPTH, "The same, for `repair` and for `select=` into a checkpoint."),
    Limit(NAME_ALLOWANCE, f"The characters that all names together may have, beyond {NAME_RATIO} for each opcode."),
    Limit(
        VALUE_ALLOWANCE,
        f"The bytes that all tensors together may have, beyond {VALUE_RATIO:,} for each byte of the file. "
        "Tied, expanded and sparse tensors past this are listed, but not decoded.",
    ),
]


def tables() -> Iterator[Table]:
    rows = [(f"`{name}`", arguments) for name, arguments in CALLS.items()]
    yield Table("Calls that make a tensor", "Any other call stays a record.", ("Function", "Arguments"), rows)
    rows = [(f"`{name}`", dtype) for name, dtype in STORAGE_TYPES.items()]
    text = f"Tensors of any other dtype lie on a `{UNTYPED}`."
    yield Table("Storage types", text, ("Class", "Elements"), rows)
