"""The ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorio import codecs
from tensorio.adapter import registry
from tensorio.codecs import Array, sparse
from tensorio.errors import BuildError, Error, FormatError
from tensorio.files.source import Source
from tensorio.formats.onnx import external
from tensorio.formats.onnx.reading import MAX_DENSE_BYTES, MAX_SHARED_BYTES, Reader, SparseSite, parts_of, sparse_tensor
from tensorio.model import Example, Files, Model
from tensorio.schemas import fields, onnx
from tensorio.schemas.dialects import protobuf
from tensorio.tensor import Role, Tensor

if TYPE_CHECKING:
    from tensorio.formats.onnx.writing import Saved, Writer


@registry.register
class OnnxModel(Model):
    """`container` is the `ModelProto`. `metadata` has the producer, operator sets, inputs, outputs and properties."""

    format = "onnx"
    schema = onnx.File
    # `ir_version`, then the key of a field that writers put next. It is only a habit, but it outlasts truncation.
    signature = rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]"

    @classmethod
    def recognises(cls, source: Source) -> bool:
        try:
            return super().recognises(source) or "ir_version" in onnx.File.read(source.data, 0, True, False)[0]
        except fields.Malformed:
            return False

    def _read(self, *, sparse_limit: int = MAX_DENSE_BYTES, shared_limit: int = MAX_SHARED_BYTES) -> list[Tensor]:
        source = self.source
        self.container = source.parse(onnx.File, strict=self.strict, partial=self.header_only)
        self._parsed: Any = protobuf.copied(onnx.File, self.container)  # which edits of `container` do not reach
        protobuf.origin_of(self.container).translate = partial(_located, source)
        reader = Reader(source, self.container, self.strict, self.header_only)
        tensors = reader.tensors(sparse_limit, shared_limit)
        cut = self._lacking_opsets() if self.strict and not self.header_only else None
        if cut and any(node.domain for node in self._parsed.graph.node):  # which may call a function that was lost
            raise cut
        self._links = reader.links
        self.files = [source.entry, *(link.tensor.file or "" for link in reader.links)]
        return tensors

    def close(self) -> None:
        super().close()
        self._links, self._parsed = [], None

    @property
    def locations(self) -> list[str]:
        """The names of the external files as the model spells them, in order of first use."""
        return list(dict.fromkeys(link.location for link in self._links))

    @property
    def external_files(self) -> dict[str, external.ExternalFile]:
        """Each file of external data, with its size and the ranges of it that no tensor uses."""
        tensors: dict[str, list[Tensor]] = {}
        for link in self._links:
            tensors.setdefault(link.tensor.file or "", []).append(link.tensor)
        return {name: external.usage(len(self.source.read(name)), tensors[name]) for name in tensors}

    def _describe(self) -> dict[str, Any]:
        from tensorio.formats.onnx import graph

        metadata = graph.described(self._parsed)
        if self._links and not self.header_only:
            metadata["external_data"] = [
                {"file": name, "bytes": file.size, "unused_bytes": sum(map(len, file.unused))}
                for name, file in self.external_files.items()
            ]
        return metadata

    def _roles(self) -> Mapping[str, Role]:
        from tensorio.formats.onnx import graph

        return graph.roles(self._parsed, self._tensors)

    def _verify(self) -> Iterator[FormatError]:
        yield from external.wrong_checksums(self.source, self._links)
        try:
            onnx.TENSORS.verify(self._parsed)
        except FormatError as error:
            yield error
        if cut := self._lacking_opsets():
            yield cut

    def _lacking_opsets(self) -> FormatError | None:
        if "opset_import" in self._parsed or self._parsed.ir_version < 3:
            return None
        cause = "names no operator set; that comes after the graph, so the end of the file may be lost"
        return self.source.error(cause, None, len(self.source.data), "opset_import", kind="truncated", missing=1)

    def _encode(self, old: Tensor, array: Array) -> Tensor:
        if not isinstance(old.site, SparseSite):
            return _holding(old, array)
        values, indices = old.site
        kept, places = sparse.split(array, coordinates=indices is not None and len(indices.shape) == 2)
        new_indices = Tensor.of(old.name, places) if indices is None else _holding(indices, places)
        new = sparse_tensor(old.shape, _holding(values, kept), new_indices)
        new.name, new.role = old.name, old.role
        return new

    def _write(
        self,
        name: str,
        *,
        external: str | None = None,
        shard_size: int | None = None,
        alignment: int | None = None,
        threshold: int | None = None,
        dtype: Any = None,
    ) -> Files:
        if dtype is not None:
            raise Error(
                "the dtype of an ONNX model cannot be changed: its nodes, inputs and outputs expect the stored types, "
                "and a runtime would refuse it. To cast the weights alone, convert to .safetensors or .npz"
            )
        options = {"external": external, "shard_size": shard_size, "alignment": alignment, "threshold": threshold}
        given = {option: value for option, value in options.items() if value is not None}
        return (self._laid_out(name, **given) if given else self.as_it_stands(name)).files

    def as_it_stands(self, name: str) -> Saved:
        """The files with every tensor where it is, unless the entry would then be too large for protobuf."""
        from tensorio.formats.onnx.writing import Saved

        edits, keep_names = self._edits(), self._keeps_names(name)
        entry = self.source.entry
        # The usual edit, of raw values in the entry, changes no length: so no message has to be opened.
        patches = [(old.offset or 0, new.payload) for old, new in edits if old.is_view and old.file == entry]
        relinked = self._links and (not keep_names or (edits and any(t.file == entry for t, _, _ in self._links)))
        if self._container_changed() or len(patches) < len(edits) or relinked:
            parts = [link.tensor for link in self._links] + [part for old, _ in edits for part in parts_of(old)]
            saved = self._saved(parts, lambda writer: writer.in_place(name, keep_names))
        else:
            companions = {file: self.source.read(file) for file in self.files[1:]}
            saved = Saved({name: fields.patched(self.source.data, patches)[:], **companions}, self.locations)
        return saved if len(saved.files[name]) <= onnx.MAX_FILE_BYTES else self._laid_out(name)

    def _container_changed(self) -> bool:
        """It also refuses values that no field can hold."""
        try:
            if protobuf.position(self.container, self._parsed) is None:
                onnx.File.write(self.container)
                return True
            return protobuf.is_changed(self.container)
        except fields.Malformed as error:
            raise BuildError(f"cannot build the model: {error}") from None

    def _laid_out(self, name: str, **options: Any) -> Saved:
        """Move the values as the options of a `Layout` say, and further out if the entry would be too large."""
        from tensorio.formats.onnx.writing import Layout, Writer

        wished = Layout(**options)
        wished.check()
        self._container_changed()
        parts = [part for tensor in self._stored for part in parts_of(tensor)]
        outside = wished._replace(external="one") if wished.external == "inline" else wished
        for layout, must in dict.fromkeys([(wished, False), (outside, False), (outside, True)]):
            saved = self._saved(parts, partial(Writer.laid_out, name=name, layout=layout, must=must))
            if len(saved.files[name]) <= onnx.MAX_FILE_BYTES:
                return saved
        raise Error(f"{name!r} would pass protobuf's limit of {onnx.MAX_FILE_BYTES:,} bytes even with external data")

    def _saved(self, parts: list[Tensor], job: Callable[[Writer], Saved]) -> Saved:
        from tensorio.formats.onnx.writing import Writer

        edits = {parts_of(old)[0].site: parts_of(new) for old, new in self._edits()}
        writer = Writer(self.source, self.container, self._parsed, {part.site: part for part in parts}, edits)
        saved = job(writer)
        if self.strict:  # a new checksum must not vouch for bytes that were damaged already
            links = [link for link in self._links if link.tensor.file in writer.rewritten]
            for error in external.wrong_checksums(self.source, links):
                raise error
        return saved

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        from tensorio.formats.onnx.examples import example

        return example(draw)


def _holding(old: Tensor, array: Array) -> Tensor:
    """What takes the place of one `TensorProto`'s tensor."""
    codec = old.codec.refit(array) if array.dtype.hasobject else codecs.storage(codecs.name_of(array.dtype))
    new = old.replaced(codec, codec.encode(array))
    new.shape = array.shape
    return new


def _located(source: Source, error: fields.Malformed) -> FormatError:
    return source.error(str(error), None, error.offset, error.field.removeprefix("."), kind=error.kind)
