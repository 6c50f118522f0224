"""From the `TensorProto`s of a model to tensors: their names, and where their bytes are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from math import prod
from typing import NamedTuple

from tensorio import codecs
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.codecs.sparse import Sparse
from tensorio.codecs.strings import Concatenated
from tensorio.codecs.varints import Varints
from tensorio.errors import FormatError
from tensorio.files.source import Source
from tensorio.formats.onnx.external import Link, Linker
from tensorio.formats.onnx.options import ReadOptions
from tensorio.formats.onnx.scopes import Scopes
from tensorio.host.collector import Paused
from tensorio.schemas import fields, onnx, protobuf
from tensorio.tensor import Storage, Tensor

_CODECS = {code: codecs.storage(name) for code, (_, name, _) in onnx.DATA_TYPES.items() if name != "object"}
_SPARSE_PARTS = {"values", "indices"}
_varints = cache(Varints)


class SparseSite(NamedTuple):
    """The `site` of a sparse tensor. That of a dense one is where its message starts."""

    values: Tensor
    indices: Tensor | None


class _SparseParts(NamedTuple):
    """A sparse tensor while its values and indices are being found."""

    place: int
    record: protobuf.Record
    start: int
    parts: dict[str, Tensor]


class Onnx(Parsed):
    def __init__(
        self, container: protobuf.Record, tensors: Sequence[Tensor], links: list[Link], files: Iterable[str]
    ) -> None:
        super().__init__(container, tensors, files)
        self.as_read = protobuf.as_read(container)
        """The `ModelProto`, which changes to `container` do not reach."""
        self.links = links

    @property
    def locations(self) -> list[str]:
        return list(dict.fromkeys(link.location for link in self.links))

    @cached_property
    def scopes(self) -> Scopes:
        with Paused():
            sites = {t.site.values.site if isinstance(t.site, SparseSite) else t.site: t for t in self.tensors}
            return Scopes(self.as_read, sites)

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        return _fault(self.reader.source, self.as_read, tensor.name, cause, parts_of(tensor)[0].site)


def read(reader: Reader, options: ReadOptions) -> Onnx:
    model = reader.parse(onnx.File)
    origin = protobuf.origin_of(model)
    origin.translate = partial(_located, reader.source)
    # The tensor in which a file is cut off is listed too, and reaches past the end.
    size = origin.root[0][1] if reader.header_only else origin.size
    lister = Lister(reader, model, reader.storage(None, 0, size), options)
    tensors, links = lister.tensors(), lister.linker.links
    parsed = Onnx(model, tensors, links, [reader.entry, *(link.file for link in links)])
    cut = lacking_opsets(reader.source, model) if reader.strict and not reader.header_only else None
    if cut and any(node.domain for node in parsed.as_read.graph.node):  # which may call a function that was lost
        raise cut
    return parsed


def lacking_opsets(source: Source, model: protobuf.Record) -> FormatError | None:
    if "opset_import" in model or model.ir_version < 3:
        return None
    cause = "names no operator set; that comes after the graph, so the end of the file may be lost"
    return source.error(cause, None, len(source.data), "opset_import", kind="truncated", missing=1)


class Lister:
    """Lists the tensors under a parsed message. `storage` has the bytes that it was parsed from."""

    def __init__(self, reader: Reader, record: protobuf.Record, storage: Storage, options: ReadOptions) -> None:
        self._reader = reader
        self._record = record
        self._storage = storage
        self._options = options
        self._fault = partial(_fault, reader.source, record)
        self.linker = Linker(reader, self._fault)

    def tensors(self) -> list[Tensor]:
        header_only, tensors = self._reader.header_only, list[Tensor]()
        sparse: dict[int, _SparseParts] = {}  # by where each sparse tensor's message starts
        for found in onnx.TENSORS.find(self._record, self._reader.strict and not header_only):
            tensor = self._dense(found) if found.is_whole else self._cut_off(found)
            if tensor is None:
                continue
            if found.field in _SPARSE_PARTS:
                entry = _SparseParts(len(tensors), found.parent.record, found.start, {})
                parts = sparse.setdefault(found.parent.start, entry).parts
                parts[found.field] = tensor
                if len(parts) > 1:
                    continue
            tensors.append(tensor)
        self.linker.check_sizes(self._options.shared_limit)
        room = self._options.sparse_limit
        for index, record, start, parts in reversed(sparse.values()):
            if header_only and not ("dims" in record and "values" in parts):
                del tensors[index]
                continue
            tensor = self._sparse(record, start, **parts)
            tensors[index] = tensor
            room -= tensor.size * codecs.plain(tensor.codec.dtype_name).size(1)
            if room < 0 and not header_only:
                cause = "makes the model's sparse tensors larger than the limit; to allow that, raise `sparse_limit=`"
                raise self._fault(tensor.name, f"has the dense shape {list(tensor.shape)}, which {cause}", start)
        return tensors

    def _cut_off(self, found: protobuf.Occurrence) -> Tensor | None:
        """The tensor in which a truncated file ends, if the cut came after its name, shape and size."""
        try:
            tensor = self._dense(found)
        except FormatError:
            return None
        fits = tensor.storage is not self._storage or tensor.start + tensor.nbytes <= self._storage.size
        return tensor if fits and tensor.nbytes and (found.field == "t" or "name" in found.record) else None

    def _dense(self, found: protobuf.Occurrence) -> Tensor:
        record, name, start = found.record, _name(found), found.start
        code, shape = record.data_type, self._shape(name, tuple(record.dims), start)
        if code not in onnx.DATA_TYPES:
            raise self._fault(name, f"has the unknown data type {code}", start)
        codec = _CODECS.get(code)  # strings have none
        size = codec.size(prod(shape)) if codec else 0
        if "segment" in record and (record.segment.begin, record.segment.end) != (0, prod(shape)):
            raise self._fault(name, "is a segment of a tensor, which is not supported", start)
        if "data_location" in record and record.data_location == onnx.EXTERNAL:
            if not codec:
                raise self._fault(name, "holds strings, which cannot be external", start)
            storage, offset = self.linker.linked(name, record.external_data, size, start)
            return Tensor(name, shape, codec, storage, offset, size, start)
        if codec and (raw_data := protobuf.located(record, "raw_data")):
            first, last = raw_data[-1]
            if last - first != size and (self._reader.strict or last - first < size):
                raise self._wrong_size(name, shape, code, last - first, start)
            return Tensor(name, shape, codec, self._storage, first, size, start)
        return self._typed(name, record, shape, size, start)

    def _typed(self, name: str, record: protobuf.Record, shape: tuple[int, ...], raw_size: int, start: int) -> Tensor:
        """A tensor whose values are in the repeated field for its type, in any number of runs."""
        code, codec = record.data_type, _CODECS.get(record.data_type)
        _, dtype_name, field = onnx.DATA_TYPES[code]
        runs = protobuf.located(record, field)
        lengths = [last - first for first, last in runs]
        size, least, most = sum(lengths), raw_size, raw_size
        if not codec:
            if len(runs) != prod(shape):
                raise self._fault(name, f"has {len(runs):,} strings, which is not the shape {list(shape)}", start)
            codec, least, most = Concatenated(lengths), size, size
        elif field not in ("float_data", "double_data"):
            codec = _varints(dtype_name)
            least = codec.entries(prod(shape))
            most = least * protobuf.MAX_VARINT_BYTES
        if not least <= size <= most:
            raise self._wrong_size(name, shape, code, size, start)
        if len(runs) < 2:
            return Tensor(name, shape, codec, self._storage, runs[0][0] if runs else start, size, start)
        data = self._storage.data
        pieces = None if data is None else fields.Rope([data[first:last] for first, last in runs])
        return Tensor(name, shape, codec, Storage(pieces, self._storage.file, runs[0][0], size=size), 0, size, start)

    def _sparse(
        self, record: protobuf.Record, start: int, values: Tensor | None = None, indices: Tensor | None = None
    ) -> Tensor:
        if values is None:
            raise self._fault(indices.name if indices else "", "is sparse but has no values", start)
        name, shape = values.name, self._shape(values.name, tuple(record.dims), start)
        fits = indices.shape in ((values.size,), (values.size, len(shape))) if indices else not values.size
        if len(values.shape) != 1 or not (fits or self._reader.header_only):
            raise self._fault(name, "is sparse, but its values are not a list with an index for each", start)
        if indices and codecs.kind_of(indices.codec.dtype_name) != "int":
            raise self._fault(name, f"has sparse indices of the type {indices.codec.dtype_name}", start)
        return sparse_tensor(shape, values, indices)

    def _shape(self, name: str, dims: tuple[int, ...], start: int) -> tuple[int, ...]:
        if len(dims) > fields.MAX_RANK:
            raise self._fault(name, f"has {len(dims):,} dimensions; the limit is {fields.MAX_RANK}", start)
        if min(dims, default=0) < 0 or prod(filter(None, dims)) >> 63:
            raise self._fault(name, f"has the shape {list(dims)}, which is negative or overflows", start)
        return dims

    def _wrong_size(self, name: str, shape: tuple[int, ...], code: int, size: int, start: int) -> FormatError:
        cause = f"has {size:,} bytes of values, which is not {onnx.DATA_TYPES[code][1]} {list(shape)}"
        return self._fault(name, cause, start)


def _name(found: protobuf.Occurrence) -> str:
    """What the graph calls a tensor. One that has no name there is called after its node and attribute."""
    whole = found.parent if found.field in _SPARSE_PARTS else found
    if whole.field in {"initializer", "sparse_initializer", ""}:
        return str(found.record.name or whole.field)
    attribute, owner = whole.parent.record, whole.parent.parent.record
    if whole.parent.field == "attribute_proto":  # the default of a function's attribute
        return f"{owner.name}.{attribute.name}"
    name: str = owner.output[0] if "output" in owner else owner.name
    if name and owner.op_type == "Constant":
        return name
    return f"{name or owner.op_type}.{attribute.name}"


def sparse_tensor(shape: tuple[int, ...], values: Tensor, indices: Tensor | None) -> Tensor:
    codec = Sparse(values.codec, values.size, (indices or values).array)
    return Tensor(values.name, shape, codec, values.storage, values.start, values.nbytes, SparseSite(values, indices))


def parts_of(tensor: Tensor) -> list[Tensor]:
    """A tensor for each `TensorProto` that makes up this one."""
    return list(filter(None, tensor.site)) if isinstance(tensor.site, SparseSite) else [tensor]


def _fault(source: Source, record: protobuf.Record, name: str, cause: str, start: int) -> FormatError:
    """The error for the tensor whose message begins at `start`."""
    field = protobuf.origin_of(record).path_to(start - 1).removeprefix(".")
    return source.error(f"tensor {name!r} {cause}", None, start, field)


def _located(source: Source, error: fields.Malformed) -> FormatError:
    return source.error(str(error), None, error.offset, error.field.removeprefix("."), kind=error.kind)
