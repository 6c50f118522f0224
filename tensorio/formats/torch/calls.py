"""The few calls that make a tensor, recognised by name: what each says of where its values are."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorio import codecs
from tensorio.formats.torch.pickles import PERSISTENT, Blob, Global, Record, Value, attribute, is_call, wrong
from tensorio.schemas import fields, torch

PLAIN = frozenset([torch.TENSOR, torch.TENSOR_V2, torch.TENSOR_V3])
ARRAYS = frozenset([torch.ARRAY, torch.ARRAY_FROM_BUFFER])
SUBCLASSES = frozenset([torch.SUBCLASS, torch.SUBCLASS.removesuffix("_v2")])
WITH_ATTRIBUTES = SUBCLASSES | {torch.PARAMETER_WITH_STATE}
"""Their last argument holds attributes, which may be tensors too."""
OLD_PARAMETERS = frozenset(["torch.nn.parameter.Parameter", "torch.autograd.variable.Variable"])
"""Before PyTorch 0.4, these were instances whose state starts with a tensor."""
_FIRST_ARGUMENT = frozenset([torch.PARAMETER, torch.PARAMETER_WITH_STATE, torch.FROM_NUMPY, torch.FROM_CPU])
_WRAPPERS = _FIRST_ARGUMENT | SUBCLASSES | OLD_PARAMETERS
_MOST_WRAPPERS, _MOST_FLAGS = 8, 32
_DTYPES = {*torch.STORAGE_TYPES.values(), *torch.UNTYPED_DTYPES, *torch.STORED_AS}
_ONLY_INTEGERS = {int}.issuperset


class StorageId(NamedTuple):
    key: str
    dtype: str
    """torch's name for it."""
    size: int
    """In bytes, like `first`."""
    first: int = 0
    """Where the part that is meant starts."""


class Quantizer(NamedTuple):
    scale: Value
    zero_point: Value
    """Numbers, or else tensors or lists with a value for each index along `axis`."""
    axis: int | None = None


class Window(NamedTuple):
    """A tensor on a storage. `offset` and `strides` count elements."""

    storage: StorageId
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool = False
    negative: bool = False
    quantizer: Quantizer | None = None


class SparseCall(NamedTuple):
    layout: str
    """coo, csr, csc, bsr or bsc."""
    indices: tuple[Window, ...]
    values: Window
    shape: tuple[int, ...]


class NumpyArray(NamedTuple):
    """A numpy array, whose bytes are in the pickle."""

    dtype: codecs.DType
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """Its axes, from the one that varies slowest."""
    data: Blob | bytes


Described: TypeAlias = Window | SparseCall | NumpyArray


@cache
def element_size(dtype: str) -> int:
    return codecs.plain(torch.STORED_AS.get(dtype, dtype)).size(1)


def c_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """In elements, as torch has them for a new tensor."""
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def is_wrapper(record: Record) -> bool:
    return record.path in WITH_ATTRIBUTES and len(record.arguments) == 4


def is_tensor(record: Record) -> bool:
    """Whether a record has values. A bare storage has, and a tensor on the meta device has not."""
    record = unwrapped(record)
    if record.path in ARRAYS:
        return _array_dtype(record) is not None
    return record.path in PLAIN or record.path in (torch.QUANTIZED, torch.SPARSE) or is_storage(record)


def is_meta(record: Record) -> bool:
    return unwrapped(record).path == torch.META


def is_storage(value: Value) -> bool:
    if type(value) is not Record or value.how != PERSISTENT:
        return False
    (identity,) = value.arguments
    return type(identity) is tuple and len(identity) > 0 and isinstance(identity[0], str) and identity[0] == "storage"


def unwrapped(record: Record) -> Record:
    """The call within a parameter, a subclass or a move to a device."""
    for _ in range(_MOST_WRAPPERS):
        if (inner := wrapped_by(record)) is None:
            break
        record = inner
    return record


def wrapped_by(record: Record) -> Record | None:
    if record.path not in _WRAPPERS:
        return None
    arguments = record.arguments
    if record.path in SUBCLASSES:
        is_whole = len(arguments) == 4 and type(arguments[2]) is tuple
        return Record("REDUCE", arguments[0], arguments[2]) if is_whole else None
    if record.path in OLD_PARAMETERS and record.states and type(record.states[0]) is tuple:
        arguments = record.states[0]
    return arguments[0] if arguments and type(arguments[0]) is Record else None


def described(record: Record) -> Described:
    """What a record for which `is_tensor` holds says. Raises `Malformed`."""
    record = unwrapped(record)
    if record.path in ARRAYS:
        return _array(record)
    return sparse(record) if record.path == torch.SPARSE else window(record)


def window(value: Value) -> Window:
    """A value that must be a tensor on a storage."""
    record = unwrapped(value) if type(value) is Record else Record("")
    if is_storage(record):
        storage = storage_id(record)
        count = part[1] if (part := _part(record)) else storage.size // element_size(storage.dtype)
        return Window(storage, storage.dtype, 0, (count,), (1,))
    if record.path not in PLAIN and record.path != torch.QUANTIZED:
        raise wrong("something else where a tensor must be")
    return _window(record)


def _window(record: Record) -> Window:
    path, arguments = record.path, record.arguments
    if not _ARGUMENT_COUNTS[path][0] <= len(arguments) <= _ARGUMENT_COUNTS[path][1]:
        raise wrong(f"{len(arguments)} arguments, which {path} does not take")
    storage, offset = storage_id(arguments[0]), arguments[1]
    shape, strides = sizes(arguments[2]), sizes(arguments[3])
    if type(offset) is not int or offset < 0 or len(shape) != len(strides):
        raise wrong("an offset or strides that do not suit its shape")
    if path == torch.QUANTIZED:
        return Window(storage, storage.dtype, offset, shape, strides, quantizer=_quantizer(arguments[4], shape))
    dtype = _dtype(arguments[6]) if path == torch.TENSOR_V3 else storage.dtype
    flags = arguments[-1] if type(arguments[-1]) is Record and len(arguments[-1].pairs) <= _MOST_FLAGS else None
    conjugate, negative = (attribute(flags, flag) is True for flag in ("conj", "neg"))
    return Window(storage, dtype, offset, shape, strides, conjugate, negative)


_ARGUMENT_COUNTS = {torch.TENSOR: (4, 4), torch.TENSOR_V2: (6, 7), torch.TENSOR_V3: (7, 8), torch.QUANTIZED: (7, 7)}


def storage_id(value: Value) -> StorageId:
    if not is_storage(value) or len(identity := value.arguments[0]) not in (5, 6):
        raise wrong("something else where a storage must be")
    kind, key, count = identity[1], identity[2], identity[4]
    path = kind.path if type(kind) is Global else ""
    dtype = torch.STORAGE_TYPES.get(path) or ("uint8" if path.endswith(".UntypedStorage") else None)
    if dtype is None:
        raise wrong(f"a storage of the unknown type {path!r:.80}")
    if not isinstance(key, str | int) or type(count) is not int or not 0 <= count < 1 << 60:
        raise wrong("a storage with no valid key or size")
    size = element_size(dtype)
    return StorageId(str(key), dtype, count * size, part[0] * size if (part := _part(value)) else 0)


def _part(storage: Record) -> tuple[int, ...]:
    """The offset and the count, if the id is of a part of a storage."""
    identity = storage.arguments[0]
    if len(identity) < 6 or identity[5] is None:
        return ()
    if type(identity[5]) is not tuple or len(identity[5]) != 3:
        raise wrong("a part of a storage that is not a key, an offset and a size")
    return sizes(identity[5][1:])


def sizes(value: Value) -> tuple[int, ...]:
    """A shape or strides."""
    if type(value) is not tuple:
        if is_call(value, "torch.Size") and len(value.arguments) == 1:
            value = value.arguments[0]
        if type(value) not in (tuple, list):
            raise wrong("a shape or strides that are no tuple")
    if len(value) > fields.MAX_RANK:
        raise wrong(f"{len(value):,} dimensions; the limit is {fields.MAX_RANK}")
    if not _ONLY_INTEGERS(map(type, value)) or (value and (min(value) < 0 or max(value) >> 56)):
        raise wrong("a shape or strides that are not all sizes")
    return tuple(value)


def is_dtype(value: Value) -> bool:
    return type(value) is Global and value.module == "torch" and value.name in _DTYPES


def is_trusted(name: Global) -> bool:
    """Whether `torch.load` takes a class or a function under its default, `weights_only=True`."""
    is_known = name.path in torch.STORAGE_TYPES or (name.path in torch.CALLS and name.path not in ARRAYS)
    return is_known or is_dtype(name) or torch.WEIGHTS_ONLY_NAMES.fullmatch(name.path) is not None


def _dtype(value: Value) -> str:
    if not is_dtype(value):
        raise wrong(f"the unknown dtype {str(value) if type(value) is Global else ''!r:.80}")
    return str(value.name)


def _quantizer(value: Value, shape: tuple[int, ...]) -> Quantizer:
    parameters = value[1:] if type(value) is tuple and len(value) in (3, 4) else ()
    if len(parameters) == 2 and all(type(number) in (int, float) and abs(number) < 1e300 for number in parameters):
        return Quantizer(*parameters)
    if len(parameters) == 3 and type(parameters[2]) is int and 0 <= parameters[2] < len(shape):
        return Quantizer(*parameters)
    raise wrong("neither a scale and a zero point, nor those for each index of an axis")


def sparse(record: Record) -> SparseCall:
    layout, data = record.arguments if len(record.arguments) == 2 else (None, None)
    name = layout.arguments[0] if is_call(layout, "torch.serialization._get_layout") and layout.arguments else None
    kind = name.removeprefix("torch.sparse_") if isinstance(name, str) else ""
    count = 1 if kind == "coo" else 2
    if kind not in ("coo", "csr", "csc", "bsr", "bsc") or type(data) is not tuple or len(data) < count + 2:
        raise wrong("an unknown sparse layout, or not all its parts")
    return SparseCall(kind, tuple(map(window, data[:count])), window(data[count]), sizes(data[count + 1]))


def _array_parts(record: Record) -> tuple[Value, ...]:
    """The shape, dtype, order and bytes, as they are in the pickle. Empty if they are not there."""
    if record.path == torch.ARRAY_FROM_BUFFER:
        data, dtype, shape, order = record.arguments[:4] if len(record.arguments) >= 4 else [None] * 4
        return shape, dtype, record.arguments[4] if len(record.arguments) > 4 else order, data
    state = record.states[0] if record.states else None
    return state[-4:] if type(state) is tuple and len(state) >= 4 else ()


def _array_dtype(record: Record) -> codecs.DType | None:
    parts = _array_parts(record)
    return numpy_dtype(parts[1]) if parts else None


def numpy_dtype(value: Value) -> codecs.DType | None:
    """A pickled dtype of numbers or fixed strings. None for any other, such as records and objects."""
    if not (is_call(value, "numpy.dtype") and value.arguments and value.states):
        return None
    code, state = value.arguments[0], value.states[0]
    order = state[1] if type(state) is tuple and len(state) > 1 else None
    if not (isinstance(code, str) and isinstance(order, str)):
        return None
    if not re.fullmatch(r"[<>|=](b1|[iu][1248]|f[248]|c8|c16|[SU][1-9][0-9]{0,5})", order + code):
        return None
    return np.dtype(order + code)


def _array(record: Record) -> NumpyArray:
    shape, dtype, order, data = _array_parts(record)
    shape = sizes(shape)
    axes = tuple(range(len(shape)))
    if type(order) is tuple:  # the shape is then that of the bytes, and these axes of it make the array
        if sorted(order := sizes(order)) != list(axes):
            raise wrong("an order that is not one of its axes")
        shape, axes = tuple(shape[axis] for axis in order), tuple(order.index(axis) for axis in axes)
    elif order is True or (isinstance(order, str | int) and order in ("F", 1)):
        axes = axes[::-1]
    found = numpy_dtype(dtype)
    assert found is not None
    return NumpyArray(found, shape, axes, array_bytes(data))


def array_bytes(value: Value) -> Blob | bytes:
    """Before protocol 3, bytes are written as a call that encodes a text as Latin-1."""
    if is_call(value, "builtins.bytearray") and value.arguments:
        value = value.arguments[0]
    if is_call(value, "builtins.bytes") and not value.arguments:
        return b""
    if is_call(value, "_codecs.encode") and value.arguments:
        value = value.arguments[0]
        if type(value) is str and max(value, default="") <= "\xff":
            return value.encode("latin-1")
    if type(value) is Blob:
        return value
    if isinstance(value, str) and type(value) is not str:  # of Python 2
        return value.encode("utf-8", "surrogateescape")
    raise wrong("something else where its bytes must be")
