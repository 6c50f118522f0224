"""`Tensor`: where one tensor's bytes are, and how they turn into values."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec, DType
from tensorio.codecs.strided import Fortran
from tensorio.errors import CastError, Error, FormatError
from tensorio.files.ranges import File, Snapshot
from tensorio.schemas import fields

PART = 1 << 20
"""How many values are handled at a time when a tensor is streamed."""
FEW = 1 << 10
"""A tensor of no more values is encoded at once: a note to do it later would take as long, and about as much memory."""


class Role(NamedTuple):
    """What a model says that a tensor is for."""

    kind: str
    """dense, conv, depthwise, transposed (convolution), recurrent, or other: what PyTorch holds in the same order."""
    axes: tuple[str, ...]
    """One name per axis: out, in, multiplier, kd, kh, kw, "1" for an axis that only pads the rank, or any other."""
    groups: int = 1
    gates: str = ""
    """For a recurrent tensor: the gates along the axis `gates`, as stored, in PyTorch's letters (`ifgo`, `rzn`, `h`).

    In a bias, a letter that occurs once is the sum of both biases; twice, the input's and then the recurrent one.
    """


class Storage:
    """A run of bytes on which tensors are windows. A format gets one from `Reader.storage`.

    `Storage(data)` is for bytes that lie in no file as they are, such as decoded or assigned ones.
    """

    __slots__ = ("data", "file", "first", "origin", "size", "start", "whole")

    def __init__(
        self,
        data: fields.Payload | None,
        file: str | None = None,
        start: int | None = None,
        *,
        size: int = 0,
        origin: File | None = None,
        whole: bool = False,
    ) -> None:
        self.data = memoryview(data) if isinstance(data, bytes) else data
        """None if the model was opened for its header only. Then `size` is what the header states."""
        self.size = size if data is None else len(data)
        self.file = file
        self.start = start
        self.origin = origin
        """What lends the bytes to the user's arrays: the file in which they lie at `start`, or else a copy."""
        self.whole = whole
        """Whether it is read as one, so that all its tensors share memory. Otherwise each reads its own window."""
        self.first = start if origin is not None and start is not None else 0
        """Where the bytes start in `origin`."""

    def read(self, start: int, size: int) -> memoryview:
        """Bytes from the start of the storage, for tensorio's own use."""
        if self.origin is not None and size:
            start += self.first
            return self.origin.read(start, start + size)
        return fields.joined((self.data or b"")[start : start + size])

    def lend(self, start: int, size: int) -> tuple[memoryview, int]:
        """As `File.lend`, from the start of the storage."""
        if self.origin is None:
            self.origin = Snapshot("", fields.joined(self.data or b""))
        if not self.whole:
            return self.origin.lend(self.first + start, size)
        memory, offset = self.origin.lend(self.first, self.size)
        return memory, offset + start


class Tensor:
    """A window of `nbytes` bytes at `start` of a storage, and their meaning. Nothing is read until values are used.

    By default the window is the whole storage. `site` is the format's own note of where the tensor is described.
    """

    __slots__ = ("codec", "name", "nbytes", "role", "shape", "site", "start", "storage")

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        codec: Codec,
        storage: Storage,
        start: int = 0,
        nbytes: int | None = None,
        site: Any = None,
    ) -> None:
        self.name = name
        self.shape = shape
        self.codec = codec
        self.storage = storage
        self.start = start
        self.nbytes = storage.size - start if nbytes is None else nbytes
        self.site = site
        self.role: Role | None = None

    @classmethod
    def of(cls, name: str, values: Any) -> Tensor:
        """A tensor that shares the memory of an array."""
        if not isinstance(name, str):
            raise Error(f"a tensor's name must be a str, not {name!r}")
        array = as_array(name, values)
        if array.flags.f_contiguous and not (array.flags.c_contiguous or array.dtype.hasobject):
            return cls(name, array.shape, Fortran(array.dtype), Storage(codecs.bytes_of(array.T)))
        if array.dtype.hasobject or not array.flags.c_contiguous:
            return cls.lazy(name, array.shape, array.dtype, lambda: array)
        return cls(name, array.shape, codecs.plain(array.dtype), Storage(codecs.bytes_of(array)))

    @classmethod
    def lazy(cls, name: str, shape: tuple[int, ...], dtype: DType | str, make: Callable[[], Array]) -> Tensor:
        """A tensor whose values `make` gives each time they are needed."""
        dtype = codecs.dtype_of(dtype)
        return cls(name, shape, _Computed(dtype, make), Storage(b""), nbytes=math.prod(shape) * dtype.itemsize)

    @property
    def file(self) -> str | None:
        """The file in which the stored bytes start. None for a tensor that was assigned."""
        return self.storage.file

    @property
    def offset(self) -> int | None:
        """Where in `file` the stored bytes start."""
        return None if self.storage.start is None else self.storage.start + self.start

    @property
    def dtype(self) -> DType:
        """The dtype of the values, which for an encoded tensor is not that of the stored bytes."""
        return self.codec.dtype

    @property
    def encoding(self) -> str:
        return self.codec.name

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The bytes from one stored value to the next along each axis. None for an encoded tensor."""
        return self.codec.strides(self.shape)

    @property
    def axes(self) -> tuple[str, ...] | None:
        """A name for each axis, if the model says what the tensor is for."""
        return self.role.axes if self.role else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether `view` shares the stored bytes rather than joining or decoding them."""
        return self.codec.is_view and type(self.storage.data) is not fields.Rope

    @property
    def payload(self) -> fields.Data:
        """The stored bytes, neither read nor joined."""
        if (data := self.storage.data) is None:
            raise self._no_values()
        return data[self.start : self.start + self.nbytes]

    def _no_values(self) -> Error:
        return Error(f"tensor {self.name!r} has no values: the model was opened for its header only")

    @property
    def raw(self) -> memoryview:
        """The stored bytes, in the memory that the user's arrays view."""
        if self.storage.data is None or type(self.storage.data) is fields.Rope or not self.nbytes:
            return fields.joined(self.payload).toreadonly()
        memory, offset = self.storage.lend(self.start, self.nbytes)
        return memory[offset : offset + self.nbytes]

    def view(self) -> Array:
        """The values for a user: a read-only view if `is_view`, else decoded anew."""
        return self._decoded(self.raw) if self.is_view else self.array()

    def array(self, own: bool = False) -> Array:
        """The values as they are stored, whatever was written through a `view`.

        With `own`, in memory of their own, writable and aligned. Otherwise not to be written to, or kept long.
        """
        storage, codec = self.storage, self.codec
        if storage.data is None:
            raise self._no_values()
        try:  # with no call of `_decoded`, which counts for thousands of small tensors
            array = codec.decode(storage.read(self.start, self.nbytes), self.shape)
        except fields.Malformed as error:
            raise self._fault(error) from None
        if own and (codec.is_view or not (array.flags.writeable and array.flags.aligned)):
            return array.copy("K")
        return array

    def _decoded(self, raw: memoryview) -> Array:
        try:
            return self.codec.decode(raw, self.shape)
        except fields.Malformed as error:
            raise self._fault(error) from None

    def _fault(self, error: fields.Malformed) -> FormatError:
        offset = (self.offset or 0) + (error.offset or 0)
        return FormatError(str(error), self.file, offset, self.name, error.kind, error.missing)

    def tally(self) -> Callable[[int, memoryview], None] | None:
        """As `Codec.tally`, with errors that name this tensor."""
        add = self.codec.tally(self.nbytes)

        def checked(start: int, piece: memoryview) -> None:
            assert add is not None
            try:
                add(start, piece)
            except fields.Malformed as error:
                raise self._fault(error) from None

        return None if add is None else checked

    def parts(self, step: int = PART) -> list[tuple[int, Callable[[], Array]]]:
        """The values in C order, as pairs of a count and a function that gives that many as a flat array.

        Each has at most `step` values if the encoding can be decoded piecewise; else there is a single part.
        """
        size, unit = self.size, self.codec.unit
        if unit is None or size <= step:
            return [(size, lambda: self.array().reshape(-1))] if size else []
        step = max(step // unit[0], 1) * unit[0]
        cuts = [(start, min(step, size - start)) for start in range(0, size, step)]
        part = self.part if (add := self.tally()) is None else partial(self._tallied_part, add)
        return [(count, partial(part, start, count)) for start, count in cuts]

    def _tallied_part(self, add: Callable[[int, memoryview], None], start: int, count: int) -> Array:
        """Decoding one part would read all the others too, to check them."""
        first = self.codec.size(start)
        raw = fields.joined(self.payload[first : first + self.codec.size(count)])
        add(first, raw)
        return np.ndarray(count, self.dtype, raw)

    def part(self, start: int, count: int) -> Array:
        """`count` values in C order from `start`, a multiple of the codec's `unit`. Only their bytes are read."""
        first = self.start + self.codec.size(start)
        return Tensor(self.name, (count,), self.codec, self.storage, first, self.codec.size(count)).array()

    def encoded(self, codec: Codec) -> Tensor:
        """The same values under a codec that has a `unit`. Many are cast and encoded in parts, when written."""
        if codec is self.codec:
            return self

        def encode(values: Callable[[], Array]) -> bytes | memoryview:
            array = codecs.cast(values(), codec.dtype, self.name)
            try:
                return codec.encode(array)
            except CastError as error:
                raise CastError(f"tensor {self.name!r}: {error}") from None

        if self.size <= FEW:
            return self.replaced(codec, encode(lambda: self.array().reshape(-1)))
        parts = [fields.Deferred(codec.size(count), partial(encode, values)) for count, values in self.parts()]
        return self.replaced(codec, fields.Rope(parts))

    def replaced(self, codec: Codec, payload: fields.Payload) -> Tensor:
        """This tensor with other bytes."""
        tensor = Tensor(self.name, self.shape, codec, Storage(payload), site=self.site)
        tensor.role = self.role
        return tensor

    def renamed(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """The same bytes under another name, and perhaps another shape, with no `site` in any model."""
        return Tensor(name, self.shape if shape is None else shape, self.codec, self.storage, self.start, self.nbytes)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.codec.dtype_name} {list(self.shape)}, {self.encoding}>"


def end_of(tensor: Tensor) -> int:
    """Where a tensor's stored bytes stop, counted from the start of its `file`."""
    return (tensor.offset or 0) + tensor.nbytes


def as_array(name: str, values: Any, dtype: Any = None) -> Array:
    """`values` as an array, with no copy if they are one."""
    if isinstance(values, Tensor):
        raise Error(f"{name!r} is the description of a tensor; give the model itself, or its arrays")
    torch = sys.modules.get("torch")  # whoever has a torch tensor has imported it
    try:
        if torch is not None and isinstance(values, torch.Tensor):
            values = _from_torch(torch, values)
        return np.asarray(values, dtype)
    except (ValueError, TypeError, RuntimeError) as error:  # a ragged list, or a framework's tensor that will not say
        raise Error(f"tensor {name!r} is not an array: {error}") from error


def _from_torch(torch: Any, values: Any) -> Any:
    """`numpy` refuses a tensor that has a gradient, lies on a GPU, is sparse, or has a dtype that numpy lacks."""
    values = values.detach().cpu()
    if values.is_quantized:
        values = values.dequantize()
    elif values.layout != torch.strided:
        values = values.to_dense()
    name = str(values.dtype).removeprefix("torch.")
    if name not in codecs.BITS:
        return values.numpy(force=True)
    codes = values.resolve_neg().view(torch.uint8 if values.element_size() == 1 else torch.int16)
    return codes.numpy().view(codecs.dtype_of(name))


class _Computed(Codec):
    """Values that have no stored bytes yet."""

    name = "in memory"

    def __init__(self, dtype: DType, make: Callable[[], Array]) -> None:
        self.dtype = dtype
        self.dtype_name = codecs.name_of(dtype)
        self._make = make

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.array(self._make(), order="C")
