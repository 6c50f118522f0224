"""`Tensor`: where one tensor's bytes are, and how they turn into values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec, DType
from tensorio.codecs.strided import Fortran
from tensorio.errors import Error, FormatError
from tensorio.schemas import fields

PART = 1 << 20
"""How many values are handled at a time when a tensor is streamed."""
FEW = 1 << 10
"""A tensor of no more values is encoded at once: a note to do it later would take as long, and about as much memory."""


class Role(NamedTuple):
    """What a model says that a tensor is for."""

    kind: str
    """dense, conv, depthwise, transposed (convolution), or other: any tensor that PyTorch holds in the same order."""
    axes: tuple[str, ...]
    """One name per axis: out, in, multiplier, kd, kh, kw, "1" for an axis that only pads the rank, or any other."""
    groups: int = 1


class Tensor:
    """A tensor's description. Nothing is read until `array` or `raw` is used.

    `file` and `offset` say where the stored bytes start, and are None for a tensor that was assigned.
    `payload` is those bytes, unjoined, or None if only the header was opened. `site` is the adapter's own note.
    """

    __slots__ = ("codec", "file", "name", "nbytes", "offset", "payload", "role", "shape", "site")

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        codec: Codec,
        payload: Any,
        file: str | None = None,
        offset: int | None = None,
        site: Any = None,
        nbytes: int | None = None,
    ) -> None:
        self.name = name
        self.shape = shape
        self.codec = codec
        self.payload = payload
        self.file = file
        self.offset = offset
        self.site = site
        self.nbytes = len(payload) if nbytes is None else nbytes
        self.role: Role | None = None

    @classmethod
    def of(cls, name: str, values: Any) -> Tensor:
        """A tensor that shares the memory of an array."""
        if not isinstance(name, str):
            raise Error(f"a tensor's name must be a str, not {name!r}")
        array = as_array(name, values)
        if array.flags.f_contiguous and not (array.flags.c_contiguous or array.dtype.hasobject):
            return cls(name, array.shape, Fortran(array.dtype), codecs.bytes_of(array.T))
        if array.dtype.hasobject or not array.flags.c_contiguous:
            return cls.lazy(name, array.shape, array.dtype, lambda: array)
        return cls(name, array.shape, codecs.plain(array.dtype), codecs.bytes_of(array))

    @classmethod
    def lazy(cls, name: str, shape: tuple[int, ...], dtype: DType, make: Callable[[], Array]) -> Tensor:
        """A tensor whose values `make` gives each time they are needed."""
        return cls(name, shape, _Computed(dtype, make), b"", nbytes=math.prod(shape) * dtype.itemsize)

    @property
    def dtype(self) -> DType:
        """The dtype of the values, which for an encoded tensor is not that of the stored bytes."""
        return self.codec.dtype

    @property
    def encoding(self) -> str:
        return self.codec.name

    @property
    def axes(self) -> tuple[str, ...] | None:
        """A name for each axis, if the model says what the tensor is for."""
        return self.role.axes if self.role else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether `array` shares the stored bytes rather than copying or decoding them."""
        return self.codec.is_view and not isinstance(self.payload, fields.Rope)

    @property
    def raw(self) -> memoryview:
        """The stored bytes."""
        return fields.joined(self._stored()).toreadonly()

    def array(self) -> Array:
        """The values: a read-only view if `is_view`, else decoded anew."""
        raw = self.payload
        try:
            return self.codec.decode(raw if type(raw) is memoryview else fields.joined(self._stored()), self.shape)
        except fields.Malformed as error:
            offset = (self.offset or 0) + (error.offset or 0)
            raise FormatError(str(error), self.file, offset, self.name, error.kind, error.missing) from None

    def parts(self, step: int = PART) -> list[tuple[int, Callable[[], Array]]]:
        """The values in C order, as pairs of a count and a function that gives that many as a flat array.

        Each has at most `step` values if the encoding can be decoded piecewise; else there is a single part.
        """
        size, unit = self.size, self.codec.unit
        if unit is None or size <= step:
            return [(size, lambda: self.array().reshape(-1))] if size else []
        step = max(step // unit[0], 1) * unit[0]
        cuts = [(start, min(step, size - start)) for start in range(0, size, step)]
        return [(count, partial(self._part, start, count)) for start, count in cuts]

    def encoded(self, codec: Codec) -> Tensor:
        """The same values under a codec that has a `unit`. Many are cast and encoded in parts, when written."""
        if codec is self.codec:
            self._stored()
            return self

        def encode(values: Callable[[], Array]) -> bytes | memoryview:
            return codec.encode(codecs.cast(values(), codec.dtype, self.name))

        if self.size <= FEW:
            return self.replaced(codec, encode(lambda: self.array().reshape(-1)))
        parts = [fields.Deferred(codec.size(count), partial(encode, values)) for count, values in self.parts()]
        return self.replaced(codec, fields.Rope(parts))

    def replaced(self, codec: Codec, payload: fields.Payload) -> Tensor:
        """This tensor with other bytes."""
        tensor = Tensor(self.name, self.shape, codec, payload, None, None, self.site)
        tensor.role = self.role
        return tensor

    def _stored(self) -> Any:
        if self.payload is None:
            raise Error(f"tensor {self.name!r} has no values: the model was opened for its header only")
        return self.payload

    def _part(self, start: int, count: int) -> Array:
        first = self.codec.size(start)
        payload = self._stored()[first : first + self.codec.size(count)]
        return Tensor(self.name, (count,), self.codec, payload, self.file, (self.offset or 0) + first).array()

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.codec.dtype_name} {list(self.shape)}, {self.encoding}>"


def end_of(tensor: Tensor) -> int:
    """Where a tensor's stored bytes stop, counted from the start of its `file`."""
    return (tensor.offset or 0) + tensor.nbytes


def as_array(name: str, values: Any, dtype: Any = None) -> Array:
    """`values` as an array, with no copy if they are one."""
    try:
        return np.asarray(values, dtype)
    except (ValueError, TypeError, RuntimeError) as error:  # a ragged list, or a framework's tensor that will not say
        raise Error(f"tensor {name!r} is not an array: {error}") from error


class _Computed(Codec):
    """Values that have no stored bytes yet."""

    name = "in memory"

    def __init__(self, dtype: DType, make: Callable[[], Array]) -> None:
        self.dtype = dtype
        self.dtype_name = codecs.name_of(dtype)
        self._make = make

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.array(self._make(), order="C")
