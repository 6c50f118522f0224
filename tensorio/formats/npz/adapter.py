"""From the members of an archive to tensors, and back."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tensorio.adapter import registry
from tensorio.adapter.casting import with_dtype
from tensorio.codecs import Array, Codec, zipped
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.formats import npy as single
from tensorio.formats.npz import archive
from tensorio.formats.npz.archive import Item
from tensorio.model import Example, Files, Model, build
from tensorio.schemas import fields, npy, npz
from tensorio.tensor import Tensor

_USUAL_HEADER = 128


class _Head(NamedTuple):
    """What the start of a member's .npy file says."""

    preamble: Any
    shape: tuple[int, ...]
    codec: Codec
    data_start: int
    data_size: int


class _Pickled(Codec):
    """An object array is listed and kept, so that its neighbours can be used, but is never read."""

    name = "pickle"
    dtype_name = "object"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        raise fields.Malformed(npy.PICKLED, kind="unsupported-format")


@registry.register
class NpzModel(Model):
    """Tensors are the members' names less `.npy`. `metadata` has the `comment` and the `other_members`, if any."""

    format = "npz"
    schema = npz.File
    signature = rb"PK\x03\x04|PK\x05\x06"
    weights_only = True

    def _read(self) -> list[Tensor]:
        self.container, self._items = archive.read(self.source, self.strict, self.header_only)
        self._arrays: dict[int, Any] = {}
        """The npy header of each item that has one."""
        tensors, entry = [], self.source.entry
        known: dict[bytes, _Head] = {}
        for number, item in enumerate(self._items):
            try:
                if head := _head_of(item, known):
                    tensors.append(self._tensor(number, item, head, entry))
                    self._arrays[number] = head.preamble
            except (fields.Malformed, FormatError) as error:
                if item.entry:  # else the archive is cut short within this header
                    raise self._fault(item, error) from None
        if self._items and not tensors and not entry.lower().endswith(".npz") and item.entry:
            raise self.source.error("is a ZIP archive with no .npy member", offset=0, kind="unknown-format")
        return tensors

    def _tensor(self, number: int, item: Item, head: _Head, file: str) -> Tensor:
        contents, method, crc, size = item.packed
        _, shape, codec, skip, needed = head
        offset, nbytes = item.member["contents_start"], None
        if codec.dtype.hasobject:
            codec = _Pickled()
        elif needed > size - skip:
            raise fields.short(needed, size - skip)
        elif needed < size - skip and self.strict:
            raise fields.Malformed(f"{size - skip - needed:,} bytes follow the end of the data", kind="surplus-bytes")
        elif method == npz.STORED:
            codec = zipped.Stored(codec, crc, fields.joined(contents))
            contents, offset, nbytes = contents[skip : skip + needed], offset + skip, needed
        else:
            codec = zipped.Compressed(codec, method, crc, size, skip)
        return Tensor(item.name.removesuffix(".npy"), shape, codec, contents, file, offset, number, nbytes)

    def _fault(self, item: Item, error: fields.Malformed | FormatError) -> FormatError:
        """An error within a member, or the damage that explains it."""
        if error.kind != "checksum" and archive.is_readable(item.member):
            try:
                _check_crc(item.packed)
            except fields.Malformed as damage:
                error = damage
        cause = f"{error.field}: {error.cause}".lstrip(": ") if isinstance(error, FormatError) else str(error)
        offset = item.member["contents_start"] + (error.offset or 0 if item.packed.method == npz.STORED else 0)
        return self.source.error(cause, None, offset, item.name, kind=error.kind, missing=error.missing)

    def _describe(self) -> dict[str, Any]:
        comment = self.container["end"]["comment"] if "end" in self.container else b""
        others = [item.name for number, item in enumerate(self._items) if number not in self._arrays]
        facts = {"comment": comment.decode("utf-8", "replace"), "other_members": others}
        return {key: value for key, value in facts.items() if value}

    def _verify(self) -> Iterator[FormatError]:
        """Tensors are checked when they are read; this covers the other members."""
        yield from archive.unlisted(self.source, self.container, self._items)
        for number, item in enumerate(self._items):
            try:
                if number not in self._arrays and archive.is_readable(item.member):
                    _check_crc(item.packed)
            except fields.Malformed as error:
                yield self._fault(item, error)

    def _write(self, name: str, *, dtype: Any = None, compress: bool | None = None) -> Files:
        tensors, stored = with_dtype(list(self._tensors.values()), dtype), {t.site: t for t in self._stored}
        restructured = self._restructured()
        all_compressed = bool(stored) and all(self._items[site].packed.method != npz.STORED for site in stored)
        unwritten = zipped.Packed(b"", npz.DEFLATED if all_compressed else npz.STORED, 0, 0)
        items, files = [], {}
        for place, tensor in enumerate(tensors):
            item = Item(f"{tensor.name}.npy", unwritten) if tensor.site is None else self._items[tensor.site]
            if restructured and item.name.removesuffix(".npy") != tensor.name:  # a repeated name
                item = item._replace(name=f"{tensor.name}.npy")
            items.append(item)
            compressed = item.packed.method != npz.STORED
            deflate = compressed if compress is None else compress
            if tensor is not stored.get(tensor.site):
                files[place] = single.file_of(tensor, self._arrays.get(tensor.site)), deflate
            elif deflate != compressed:
                files[place] = fields.Rope([fields.Deferred(item.packed.size, partial(self._whole, item))]), deflate
        if not (files or restructured):
            return {name: self._built()}
        for place, packed in zip(files, zipped.pack(list(files.values())), strict=True):
            items[place] = items[place]._replace(packed=packed)
        for number, item in enumerate(self._items):
            if number not in self._arrays:
                items.insert(number, item)
        file = archive.laid_out(items, self.container["end"]["comment"])
        return {name: self._built(file | {"surplus": self.container["surplus"]})}

    def _whole(self, item: Item) -> fields.Rope:
        try:
            return fields.Rope(zipped.checked(*item.packed))
        except fields.Malformed as error:
            raise self._fault(item, error) from None

    @classmethod
    def _create(cls, name: str, tensors: list[Tensor], metadata: Any, *, compress: bool = False) -> Files:
        single.refuse_metadata(metadata)
        packed = zipped.pack([(single.file_of(tensor), compress) for tensor in tensors])
        items = [Item(f"{tensor.name}.npy", member) for tensor, member in zip(tensors, packed, strict=True)]
        return {name: build(npz.File, archive.laid_out(items))}

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        examples = {name: single.example(draw) for name in draw.names(draw.count(), "ab_./ é重<")}
        packed = zipped.pack([(fields.Rope([data]), draw.boolean()) for data, _ in examples.values()])
        items = [Item(f"{name}.npy", member) for name, member in zip(examples, packed, strict=True)]
        comment, wide = draw.choice([b"", b"a comment"]), draw.choice([npz.IN_ZIP64, 0])
        file = archive.laid_out(items, comment, wide)
        if items and draw.boolean():  # the last member as written to a pipe
            member, entry, last = file["members"][-1], file["directory"][-1], items[-1].packed
            sizes = {"crc": last.crc, "compressed_size": len(last.contents), "size": last.size}
            member |= {"flags": member["flags"] | npz.STREAMED, "descriptor": sizes, **dict.fromkeys(sizes, 0)}
            entry["flags"] |= npz.STREAMED
            kept = zip(items, file["members"], file["directory"], strict=True)
            file = archive.laid_out([Item(item.name, item.packed, *headers) for item, *headers in kept], comment, wide)
        return Example({"model.npz": bytes(build(npz.File, file))}, {name: pair[1] for name, pair in examples.items()})


def _head_of(item: Item, known: dict[bytes, _Head]) -> _Head | None:
    """None if a member is no .npy file. Layers repeat a few shapes, so `known` keeps headers of the usual size."""
    if not archive.is_readable(item.member):
        if item.name.endswith(".npy"):
            raise fields.Malformed("is encrypted, or compressed by another method than deflate, bzip2 or LZMA")
        return None
    start = _start(item.packed, _USUAL_HEADER)
    if head := known.get(start):
        return head
    if not start.startswith(npy.MAGIC):
        if item.name.endswith(".npy"):
            _check_crc(item.packed)  # damage must not turn a tensor into some other file
        return None
    try:
        head = known[start] = _parsed_head(start)
    except FormatError as error:
        if error.kind != "truncated":
            raise
        head = _parsed_head(_start(item.packed, len(start) + error.missing))
    return head


def _parsed_head(start: bytes) -> _Head:
    preamble = compile(npy.Preamble).parse(start)
    header = preamble["header"]
    return _Head(preamble, header["shape"], single.codec_of(header), preamble["data_start"], npy.data_size(header))


def _start(packed: zipped.Packed, size: int) -> bytes:
    """The first `size` bytes of a member, or all that it has."""
    if packed.method == npz.STORED:
        return bytes(packed.contents[:size])
    return b"".join(zipped.inflated(fields.joined(packed.contents), packed.method, size, 1024))


def _check_crc(packed: zipped.Packed) -> None:
    for _ in zipped.checked(*packed):
        pass
