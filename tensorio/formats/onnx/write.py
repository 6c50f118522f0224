"""Saving an ONNX model: as patches on its old bytes where that is enough, and otherwise through its messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tensorio import codecs
from tensorio.adapter.format import Files, needs_graph
from tensorio.adapter.parsed import Changes
from tensorio.codecs import Array, sparse
from tensorio.errors import BuildError, Error
from tensorio.formats.onnx import external, graph, precision
from tensorio.formats.onnx.moving import Edits, ExternalOptions, Mover, Saved
from tensorio.formats.onnx.options import WriteOptions
from tensorio.formats.onnx.read import Onnx, SparseSite, parts_of, sparse_tensor
from tensorio.schemas import fields, onnx, protobuf
from tensorio.tensor import Tensor


def stored(tensor: Tensor, old: Tensor) -> Tensor:
    """Assigned values in the dtype of `old`, and sparse if that is."""
    array = codecs.cast(tensor.array(), old.dtype, old.name)
    if not isinstance(old.site, SparseSite):
        return _holding(old, array)
    values, indices = old.site
    kept, places = sparse.split(array, coordinates=indices is not None and len(indices.shape) == 2)
    new_indices = Tensor.of(old.name, places) if indices is None else _holding(indices, places)
    new = sparse_tensor(old.shape, _holding(values, kept), new_indices)
    new.name, new.role = old.name, old.role
    return new


def _holding(old: Tensor, array: Array) -> Tensor:
    """What takes the place of one `TensorProto`'s tensor."""
    codec = old.codec.refit(array) if array.dtype.hasobject else codecs.storage(codecs.name_of(array.dtype))
    new = old.replaced(codec, codec.encode(array))
    new.shape = array.shape
    return new


def write(name: str, changes: Changes, base: Onnx | None, options: WriteOptions) -> Files:
    if base is None:
        raise needs_graph("onnx")
    layout = ExternalOptions.of(options)
    if options.dtype is not None or options.dequantize or options.quantize:
        return _recast(name, changes, base, options, layout).files
    if layout:
        return Save(name, base, base.container, changes.edits).laid_out(layout).files
    return as_it_stands(name, changes, base).files


def _recast(name: str, changes: Changes, base: Onnx, options: WriteOptions, layout: ExternalOptions | None) -> Saved:
    if is_container_changed(base):
        raise Error("changes to `container` cannot be saved along with a change of dtype; save them first")
    model, edits = precision.recast(base, changes.tensors, options)
    save = Save(name, base, model, edits)
    return save.laid_out(layout) if layout else save.in_place(changes.keeps_names(name), compact=True)


def as_it_stands(name: str, changes: Changes, base: Onnx) -> Saved:
    """The files with every tensor where it is, unless the entry would then be too large for protobuf."""
    source, edits, keep_names = base.reader.source, changes.edits, changes.keeps_names(name)
    # The usual edit, of raw values in the entry, changes no length: so no message has to be opened.
    patches = [(old.offset or 0, new.payload) for old, new in edits if old.is_view and old.file == source.entry]
    links_into_entry = bool(edits) and any(link.file == source.entry for link in base.links)
    relinked = base.links and (links_into_entry or not keep_names)
    if is_container_changed(base) or len(patches) < len(edits) or relinked or len(source.data) > onnx.MAX_FILE_BYTES:
        return Save(name, base, base.container, edits).in_place(keep_names)
    companions = {file: source.read(file) for file in base.files[1:]}
    return Saved({name: fields.patched(source.data, patches)[:], **companions}, base.locations)


def is_container_changed(base: Onnx) -> bool:
    """It also refuses values that no field can hold."""
    try:
        if protobuf.position(base.container, base.as_read) is None:
            onnx.File.write(base.container)
            return True
        return protobuf.is_changed(base.container)
    except fields.Malformed as error:
        raise BuildError(f"cannot build the model: {error}") from None


class Save:
    """One save of `container`, a `ModelProto` that stems from `base`, as the entry `name`."""

    def __init__(self, name: str, base: Onnx, container: Any, edits: Edits) -> None:
        self._name = name
        self._base = base
        self._container = container
        self._edits = edits

    def in_place(self, keep_names: bool, compact: bool = False) -> Saved:
        """As `Mover.in_place`, unless the entry would be too large."""
        linked = {link.site for link in self._base.links}
        parts = [part for part in self._parts() if part.site in linked] if linked else []
        parts += [part for old, _ in self._edits for part in parts_of(old)]
        saved = self._moved(parts, lambda mover: mover.in_place(self._name, keep_names, compact))
        return saved if len(saved.files[self._name]) <= onnx.MAX_FILE_BYTES else self.laid_out(ExternalOptions())

    def laid_out(self, wished: ExternalOptions) -> Saved:
        """Move the values as a layout says, and further out if the entry would be too large."""
        is_container_changed(self._base)
        if wished.threshold < (usual := ExternalOptions().threshold):
            # onnxruntime also computes shapes of small constants before it reads external data.
            whole = self._base.graph
            small = (
                it for name in whole.constants() if (it := whole.tensors[name]).nbytes < usual and whole.uses(name)
            )
            wished = wished._replace(staying=frozenset((*graph.needed_for_shapes(whole), *small)))
        for must in (False,) if wished.external == "inline" else (False, True):
            saved = self._moved(self._parts(), partial(Mover.laid_out, name=self._name, layout=wished, must=must))
            if len(saved.files[self._name]) <= onnx.MAX_FILE_BYTES:
                return saved
        way = (
            "with its weights inline; give `external='one'`"
            if wished.external == "inline"
            else "even with external data"
        )
        raise Error(f"{self._name!r} would pass protobuf's limit of {onnx.MAX_FILE_BYTES:,} bytes {way}")

    def _parts(self) -> list[Tensor]:
        return [part for tensor in self._base.tensors for part in parts_of(tensor)]

    def _moved(self, parts: Iterable[Tensor], job: Callable[[Mover], Saved]) -> Saved:
        reader = self._base.reader
        mover = Mover(self._base, self._container, parts, self._edits)
        saved = job(mover)
        # A new checksum must not vouch for bytes that were damaged already.
        links = [link for link in self._base.links if link.file in mover.rewritten] if reader.strict else []
        if error := next(external.wrong_checksums(reader.source, links), None):
            raise error
        return saved
