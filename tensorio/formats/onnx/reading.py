"""From the `TensorProto`s of a model to tensors: their names, and where their bytes are."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any, NamedTuple

from tensorio import codecs
from tensorio.codecs.pieces import Pieces
from tensorio.codecs.sparse import Sparse
from tensorio.codecs.varints import Varints
from tensorio.errors import FormatError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.schemas import fields, onnx
from tensorio.schemas.dialects import protobuf
from tensorio.tensor import Tensor, end_of

MAX_DENSE_BYTES = 1 << 30
"""How large the sparse tensors of one model may be in all, once they are dense."""
MAX_SHARED_BYTES = 1 << 28
"""How large a model's external tensors may be in all, if that is over `MAX_SHARING` times the size of their files."""
MAX_SHARING = 32

_CODECS = {code: codecs.storage(name) for code, (_, name, _) in onnx.DATA_TYPES.items() if name != "object"}
_SPARSE_PARTS = {"values", "indices"}
_NO_TEXT = (0, 0)
_varints = cache(Varints)

_Form = tuple[int, tuple[int, ...], codecs.Codec | None, int]
"""A data type, a shape, the codec for raw values (strings have none), and their size in bytes."""


class Link(NamedTuple):
    """A tensor in an external file. `location` is that file's name as the model spells it."""

    tensor: Tensor
    location: str
    checksum: str | None


class SparseSite(NamedTuple):
    """The `site` of a sparse tensor. That of a dense one is where its message starts."""

    values: Tensor
    indices: Tensor | None


class Reader:
    """Lists the tensors under a parsed message."""

    def __init__(self, source: Source, record: protobuf.Record, strict: bool, header_only: bool = False) -> None:
        self._source = source
        self._record = record
        self._data = protobuf.origin_of(record).data
        self._entry = source.entry
        self._forms: dict[tuple[int, ...], _Form] = {}
        self._strict = strict
        self._header_only = header_only
        self.links: list[Link] = []

    def tensors(self, sparse_limit: int = MAX_DENSE_BYTES, shared_limit: int = MAX_SHARED_BYTES) -> list[Tensor]:
        size, tensors = len(self._data), list[Tensor]()
        sparse: dict[int, tuple[int, protobuf.Outline, int, dict[str, Tensor]]] = {}
        for outline, trail, start, stop in onnx.TENSORS.find(self._record, self._strict and not self._header_only):
            place = trail[0]
            if stop <= size:
                tensor = self._dense(self._name(outline, trail), outline, start)
            elif cut := self._cut_off(outline, trail, start):
                tensor = cut
            else:
                continue
            if place in _SPARSE_PARTS:
                parts = sparse.setdefault(id(trail[1]), (len(tensors), trail[1], start, {}))[3]
                parts[place] = tensor
                if len(parts) > 1:
                    continue
            tensors.append(tensor)
        if not self._header_only:
            self._attach(shared_limit)
        for index, outline, start, parts in reversed(sparse.values()):
            if self._header_only and not ("dims" in outline and "values" in parts):
                del tensors[index]
                continue
            tensors[index] = tensor = self._sparse(outline, start, **parts)
            sparse_limit -= tensor.size * codecs.plain(tensor.codec.dtype_name).size(1)
            if sparse_limit < 0 and not self._header_only:
                cause = "makes the model's sparse tensors larger than the limit; to allow that, raise `sparse_limit`"
                raise self._fault(tensor.name, f"has the dense shape {list(tensor.shape)}, which {cause}", start)
        return tensors

    def _cut_off(self, outline: protobuf.Outline, trail: protobuf.Trail, start: int) -> Tensor | None:
        """The tensor in which a truncated file ends, if the cut came after its name, shape and size."""
        try:
            tensor = self._dense(self._name(outline, trail), outline, start)
        except FormatError:
            return None
        named = trail[0] == "t" or ("name" in outline and outline["name"][1] <= len(self._data))
        return tensor if tensor.nbytes and named else None

    def _name(self, outline: protobuf.Outline, trail: protobuf.Trail) -> str:
        """What the graph calls a tensor. One that has no name there is called after its node and attribute."""
        data = self._data
        place, holder, above = trail
        if place in _SPARSE_PARTS:
            place, holder, above = above
        if place in {"initializer", "sparse_initializer", ""}:
            start, stop = outline.get("name", _NO_TEXT)
            return data[start:stop].tobytes().decode("utf-8", "surrogateescape") or place
        owner = above[1]
        start, stop = owner["output"][0] if "output" in owner else owner.get("name", _NO_TEXT)
        name = data[start:stop].tobytes().decode("utf-8", "surrogateescape")
        start, stop = owner.get("op_type", _NO_TEXT)
        if name and data[start:stop].tobytes() == b"Constant":
            return name
        return f"{name or self._text(owner, 'op_type')}.{self._text(holder, 'name')}"

    def _text(self, outline: protobuf.Outline, field: str) -> str:
        return protobuf.text(self._data[slice(*outline.get(field, _NO_TEXT))])

    def _form(self, name: str, key: tuple[int, ...], start: int) -> _Form:
        """Checks a data type and dimensions. A model has few different ones."""
        code, shape = key[0] & 0xFFFFFFFF, self._shape(name, key[1:], start)
        if code not in onnx.DATA_TYPES:
            raise self._fault(name, f"has the unknown data type {code}", start)
        codec = _CODECS.get(code)
        self._forms[key] = form = code, shape, codec, codec.size(prod(shape)) if codec else 0
        return form

    def _dense(self, name: str, outline: protobuf.Outline, start: int) -> Tensor:
        key = (outline.get("data_type", 0), *outline.get("dims", ()))
        code, shape, codec, size = self._forms.get(key) or self._form(name, key, start)
        if "segment" in outline:
            raise self._fault(name, "is a segment of a tensor, which is not supported", start)
        if "data_location" in outline and outline["data_location"] == onnx.EXTERNAL:
            if not codec:
                raise self._fault(name, "holds strings, which cannot be external", start)
            return self._external(Tensor(name, shape, codec, None, None, None, start, size), outline)
        if not codec:
            return self._strings(name, shape, outline.get("string_data", []), start)
        if "raw_data" in outline:
            first, last = outline["raw_data"]
            if last - first != size and (self._strict or last - first < size):
                raise self._wrong_size(name, shape, code, last - first, start)
            return Tensor(name, shape, codec, self._data[first : first + size], self._entry, first, start, size)
        _, dtype_name, field = onnx.DATA_TYPES[code]
        runs = outline.get(field, [])
        if field in ("float_data", "double_data"):
            tensor = self._typed(name, shape, codec, runs, start)
            least = most = size
        else:
            varints = _varints(dtype_name)
            tensor = self._typed(name, shape, varints, runs, start)
            least = varints.entries(prod(shape))
            most = least * protobuf.MAX_VARINT_BYTES
        if not least <= tensor.nbytes <= most:
            raise self._wrong_size(name, shape, code, tensor.nbytes, start)
        return tensor

    def _typed(self, name: str, shape: tuple[int, ...], codec: codecs.Codec, runs: Any, start: int) -> Tensor:
        data, entry = self._data, self._entry
        if len(runs) > 1:
            rope = fields.Rope([data[first:last] for first, last in runs])
            return Tensor(name, shape, codec, rope, entry, runs[0][0], start)
        first, last = runs[0] if runs else (start, start)
        return Tensor(name, shape, codec, data[first:last], entry, first, start, last - first)

    def _strings(self, name: str, shape: tuple[int, ...], runs: Any, start: int) -> Tensor:
        if len(runs) != prod(shape):
            raise self._fault(name, f"has {len(runs):,} strings, which is not the shape {list(shape)}", start)
        return self._typed(name, shape, Pieces([last - first for first, last in runs]), runs, start)

    def _external(self, tensor: Tensor, outline: protobuf.Outline) -> Tensor:
        pairs = {self._text(pair, "key"): self._text(pair, "value") for pair in outline.get("external_data", ())}
        location, offset, length = pairs.get("location"), pairs.get("offset", "0"), pairs.get("length", "0")
        if not location:
            raise self._fault(tensor.name, "is external but has no location", tensor.site)
        for number in offset, length:
            if not (number.isascii() and number.isdigit() and len(number) <= 20):
                raise self._fault(tensor.name, f"has the external offset or length {number!r:.40}", tensor.site)
        if int(length) not in (0, tensor.nbytes):
            cause = f"has the external length {int(length):,}, but its shape and type need {tensor.nbytes:,} bytes"
            raise self._fault(tensor.name, cause, tensor.site)
        tensor.file, tensor.offset = paths.normal(location), int(offset)
        self.links.append(Link(tensor, location, pairs.get("checksum")))
        return tensor

    def _attach(self, shared_limit: int) -> None:
        """Give the external tensors their bytes. They may share these, but not so often that copies fill the memory."""
        files: dict[Any, memoryview] = {}
        for tensor, location, _ in self.links:
            if tensor.file not in files:
                try:
                    files[tensor.file] = self._source.read(location)
                except FormatError as error:
                    if error.kind != "malformed":
                        raise
                    raise self._fault(tensor.name, error.cause, tensor.site) from None
            data = files[tensor.file]
            if end_of(tensor) > len(data):
                raise self._cut_short(tensor.file, len(data))
            tensor.payload = data[tensor.offset : end_of(tensor)]
        named, stored = sum(link.tensor.nbytes for link in self.links), sum(map(len, files.values()))
        if named > max(shared_limit, MAX_SHARING * stored):
            cause = (
                f"and others name {named:,} bytes in external files of {stored:,}; to allow that, raise `shared_limit`"
            )
            raise self._fault(tensor.name, cause, tensor.site)

    def _cut_short(self, file: str | None, size: int) -> FormatError:
        lost = [tensor for tensor, _, _ in self.links if tensor.file == file and end_of(tensor) > size]
        first, needed = min(lost, key=end_of), max(map(end_of, lost))
        cause = f"has {size:,} bytes but its tensors need {needed:,} ({needed - size:,} short)"
        return self._source.error(cause, file, first.offset, first.name, kind="truncated", missing=needed - size)

    def _sparse(
        self, outline: protobuf.Outline, start: int, values: Tensor | None = None, indices: Tensor | None = None
    ) -> Tensor:
        if values is None:
            raise self._fault(indices.name if indices else "", "is sparse but has no values", start)
        name, shape = values.name, self._shape(values.name, tuple(outline.get("dims", ())), start)
        fits = indices.shape in ((values.size,), (values.size, len(shape))) if indices else not values.size
        if len(values.shape) != 1 or not (fits or self._header_only):
            raise self._fault(name, "is sparse, but its values are not a list with an index for each", start)
        if indices and codecs.kind_of(indices.codec.dtype_name) != "int":
            raise self._fault(name, f"has sparse indices of the type {indices.codec.dtype_name}", start)
        return sparse_tensor(shape, values, indices)

    def _shape(self, name: str, dims: tuple[int, ...], start: int) -> tuple[int, ...]:
        if len(dims) > fields.MAX_RANK:
            raise self._fault(name, f"has {len(dims):,} dimensions; the limit is {fields.MAX_RANK}", start)
        if prod(filter(None, dims)) >> 63:
            signed = [length - (length >> 63 << 64) for length in dims]
            raise self._fault(name, f"has the shape {signed}, which is negative or overflows", start)
        return dims

    def _wrong_size(self, name: str, shape: tuple[int, ...], code: int, size: int, start: int) -> FormatError:
        cause = f"has {size:,} bytes of values, which is not {onnx.DATA_TYPES[code][1]} {list(shape)}"
        return self._fault(name, cause, start)

    def _fault(self, name: str, cause: str, start: int) -> FormatError:
        field = protobuf.origin_of(self._record).path_to(start - 1).removeprefix(".")
        return self._source.error(f"tensor {name!r} {cause}", None, start, field)


def sparse_tensor(shape: tuple[int, ...], values: Tensor, indices: Tensor | None) -> Tensor:
    codec = Sparse(values.codec, values.size, (indices or values).array)
    site = SparseSite(values, indices)
    return Tensor(values.name, shape, codec, values.payload, values.file, values.offset, site, values.nbytes)


def parts_of(tensor: Tensor) -> list[Tensor]:
    """A tensor for each `TensorProto` that makes up this one."""
    return list(filter(None, tensor.site)) if isinstance(tensor.site, SparseSite) else [tensor]
