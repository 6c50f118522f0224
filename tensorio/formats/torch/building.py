"""The inverse of `calls`: tensors as the calls that rebuild them, on new storages."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.codecs.sparse import split
from tensorio.errors import CastError, Error
from tensorio.formats.torch import calls
from tensorio.formats.torch.calls import c_strides
from tensorio.formats.torch.pickles import ORDERED_DICT, PERSISTENT, Global, Record, Value, call, dictionary
from tensorio.formats.torch.tree import copied
from tensorio.schemas import fields, torch
from tensorio.tensor import Tensor

_STORAGE_TYPES = {dtype: Global.named(path) for path, dtype in torch.STORAGE_TYPES.items()}
_NAMES = {path: Global.named(path) for path in (torch.TENSOR_V2, torch.TENSOR_V3, torch.UNTYPED, ORDERED_DICT)}
_MOST_LEVELS = 32


class CallWriter:
    """Makes calls, and gathers the bytes of their storages."""

    def __init__(
        self,
        taken: Collection[str] = (),
        *,
        is_stream: bool = False,
        is_script: bool = False,
        is_big_endian: bool = False,
    ) -> None:
        """`taken` are the keys of the storages that the file has already."""
        self.dtypes = [name for name in torch.STORAGE_TYPES.values() if name not in torch.STORED_AS]
        """Those that it can write."""
        if not (is_stream or is_script):  # from which torch cannot load an untyped storage
            self.dtypes += torch.UNTYPED_DTYPES
        self.storages: dict[str, fields.Payload] = {}
        self._key_of: dict[tuple[int, str], str] = {}
        self._payloads: dict[Tensor, fields.Payload] = {}
        self._keys = (key for key in map(str, count()) if key not in taken)
        self._suffix = (None,) if is_stream else ()
        self._is_big_endian = is_big_endian

    def payload(self, tensor: Tensor) -> fields.Payload:
        """A tensor's values in C order, as a storage holds them."""
        if tensor in self._payloads:
            return self._payloads[tensor]
        name = tensor.codec.dtype_name
        if name not in self.dtypes:
            kind = "TorchScript or the stream layout" if name in torch.UNTYPED_DTYPES else "a PyTorch checkpoint"
            raise Error(f"tensor {tensor.name!r}: {kind} cannot hold {name} values")
        codec = codecs.plain(name)
        if self._is_big_endian and codec.size(1) > 1:
            if name in codecs.BITS:
                raise Error(f"tensor {tensor.name!r}: tensorio does not write {name} into a big-endian checkpoint")
            codec = codecs.plain(codec.dtype.newbyteorder(">"))
        return self._payloads.setdefault(tensor, tensor.encoded(codec).payload)

    def storage(self, payload: fields.Payload, dtype: str, location: Value = "cpu") -> Record:
        """A persistent id. Giving the very same payload again gives the same storage."""
        key = self._key_of.get((id(payload), dtype)) or next(self._keys)
        self.storages[key], self._key_of[id(payload), dtype] = payload, key
        kind = _STORAGE_TYPES.get(dtype)
        size = len(payload) // calls.element_size(dtype) if kind else len(payload)
        identity = ("storage", kind or _NAMES[torch.UNTYPED], key, location, size, *self._suffix)
        return Record(PERSISTENT, None, (identity,))

    def tensor(self, tensor: Tensor, location: Value = "cpu", requires_grad: bool = False) -> Record:
        dtype = tensor.codec.dtype_name
        storage = self.storage(self.payload(tensor), dtype, location)
        return window_call(storage, dtype, 0, tensor.shape, c_strides(tensor.shape), requires_grad)

    def like(self, old: Record, tensor: Tensor) -> Record:
        """A call for new values, of the kind that `old` is: a parameter stays one, and so does a numpy array."""
        is_float = codecs.kind_of(tensor.codec.dtype_name) in ("float", "complex")
        inner = calls.wrapped_by(old)
        if inner is not None and old.path not in (torch.FROM_NUMPY, torch.FROM_CPU):
            return _rewrapped(old, self.like(inner, tensor), is_float)
        if old.path in calls.ARRAYS:
            return array_call(tensor)
        if old.path == torch.SPARSE:
            new = self.sparse(tensor, layout := calls.sparse(old).layout)
            if layout == "coo":  # `is_coalesced` follows the shape since PyTorch 2.1
                new.arguments = new.arguments[0], (*new.arguments[1], *old.arguments[1][3:])
            return new
        dtype = tensor.codec.dtype_name
        if old.path == torch.QUANTIZED and tensor.site and tensor.site.linear:
            window = calls.window(old)
            if (tensor.shape, dtype) == (window.shape, torch.STORED_AS.get(window.dtype)):
                storage = self.storage(self.payload(tensor), window.dtype)
                return call(old.callee, storage, 0, tensor.shape, c_strides(tensor.shape), *old.arguments[4:])
        if calls.is_storage(old) and len(tensor.shape) == 1 and dtype in _STORAGE_TYPES:
            return self.storage(self.payload(tensor), dtype)
        if old.path not in (torch.TENSOR_V2, torch.TENSOR_V3):
            return self.tensor(tensor)
        return self.tensor(tensor, old.arguments[0].arguments[0][3], is_float and old.arguments[4] is True)

    def sparse(self, tensor: Tensor, layout: str) -> Record:
        dense = tensor.array().T if layout == "csc" else tensor.array()
        values, coordinates = split(dense, coordinates=True)
        parts = [coordinates.T]
        if layout != "coo":
            parts = [np.searchsorted(coordinates[:, 0], np.arange(len(dense) + 1)).astype(np.int64), coordinates[:, 1]]
        records = [self.tensor(Tensor.of(tensor.name, part)) for part in (*parts, values)]
        kind = call("torch.serialization._get_layout", f"torch.sparse_{layout}")
        return call(torch.SPARSE, kind, (*records, call("torch.Size", tensor.shape)))


def can_be_sparse(old: calls.SparseCall) -> bool:
    """Whether `Builder.sparse` writes this kind. It has no blocks, batches or dense axes."""
    return len(old.values.shape) == 1 and (old.layout == "coo" or len(old.shape) == 2)


def window_call(
    storage: Record,
    dtype: str,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool = False,
) -> Record:
    arguments = storage, offset, tuple(map(int, shape)), strides, requires_grad, call(_NAMES[ORDERED_DICT])
    if dtype in _STORAGE_TYPES:
        return call(_NAMES[torch.TENSOR_V2], *arguments)
    return call(_NAMES[torch.TENSOR_V3], *arguments, Global("torch", dtype))


def array_call(tensor: Tensor) -> Record:
    """numpy 2 still loads the names of numpy 1, and not the other way round."""
    array = tensor.array()
    dtype = call("numpy.dtype", array.dtype.str[1:], False, True)
    sizes = (
        (array.itemsize, array.dtype.alignment, 8 * (array.dtype.kind == "U"))
        if array.dtype.kind in "SU"
        else (-1, -1, 0)
    )
    dtype.states = [(3, array.dtype.str[0], None, None, None, *sizes)]
    if tensor.codec.dtype_name in codecs.BITS or calls.numpy_dtype(dtype) is None:
        name = tensor.codec.dtype_name
        raise CastError(
            f"tensor {tensor.name!r} is a numpy array here, and those cannot hold {name}; spare it with `keep=`"
        )
    record = call(torch.ARRAY, Global("numpy", "ndarray"), (0,), b"b")
    # An empty text would come back as `str`, and not as bytes.
    record.states = [(1, tuple(map(int, array.shape)), dtype, False, array.tobytes() or call("builtins.bytes"))]
    return record


def _rewrapped(old: Record, inner: Record, is_float: bool) -> Record:
    new: Record = copied(old)
    if old.path in calls.SUBCLASSES:
        new.arguments = inner.callee, old.arguments[1], tuple(inner.arguments), old.arguments[3]
    elif old.path in calls.OLD_PARAMETERS and old.states:
        new.states = [(inner, *old.states[0][1:])]
    else:  # torch refuses a gradient for integers
        new.arguments = inner, *(False if part is True and not is_float else part for part in old.arguments[1:])
    return new


def plain_value(value: Any, level: int = 0) -> Value:
    """A user's metadata as what `weights_only=True` takes."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if level < _MOST_LEVELS and isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return dictionary([(key, plain_value(item, level + 1)) for key, item in value.items()])
    if level < _MOST_LEVELS and isinstance(value, list | tuple):
        items = [plain_value(item, level + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise Error(f"a checkpoint's metadata is numbers, texts, and lists and dicts of them, not {value!r:.60}")
