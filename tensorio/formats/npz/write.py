"""Tensors as an archive. Members that were not edited are copied as they are."""

from __future__ import annotations

from functools import partial

from tensorio.adapter.casting import with_dtype
from tensorio.adapter.format import build
from tensorio.adapter.parsed import Changes
from tensorio.codecs import zipped
from tensorio.formats.archive.read import Archived
from tensorio.formats.archive.write import Item, laid_out, rewritten
from tensorio.formats.npy.write import file_of, refuse_metadata
from tensorio.formats.npz.options import WriteOptions
from tensorio.formats.npz.read import Npz
from tensorio.schemas import fields, npz
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Tensor


def write(changes: Changes, base: Npz | None, options: WriteOptions) -> fields.Rope:
    tensors = with_dtype(changes.tensors, options)
    if base is not None:
        return _edited(tensors, changes.restructured, base, options.compress)
    refuse_metadata(changes.metadata)
    packed = zipped.pack([(file_of(tensor), bool(options.compress)) for tensor in tensors])
    return laid_out([Item(tensor.name + npz.SUFFIX, member) for tensor, member in zip(tensors, packed, strict=True)])


def _edited(tensors: list[Tensor], restructured: bool, base: Npz, compress: bool | None) -> fields.Rope:
    as_read = set(base.tensors)
    all_compressed = bool(base.heads) and all(member.packed.method != pkzip.STORED for member in base.heads)
    files: dict[Tensor, tuple[fields.Payload, bool]] = {}
    for tensor in tensors:
        old: Archived | None = tensor.site
        compressed = old.packed.method != pkzip.STORED if old else all_compressed
        deflate = compressed if compress is None else compress
        if old is None or tensor not in as_read:
            files[tensor] = file_of(tensor, base.heads[old].preamble if old else None), deflate
        elif deflate != compressed:
            files[tensor] = (
                fields.Rope([fields.Deferred(old.packed.size, partial(base.archive.contents, old))]),
                deflate,
            )
    if not (files or restructured):
        return build(npz.File, base.container)
    packed = dict(zip(files, zipped.pack(list(files.values())), strict=True))
    items = [Item(_name(t), packed.get(t) or t.site.packed, t.site) for t in tensors]
    hidden = base.hidden()  # which would come to light if their tensor were deleted
    for number, member in enumerate(base.archive.members):
        if member not in base.heads and member not in hidden:
            items.insert(number, Item.of(member))
    return rewritten(items, base.archive)


def _name(tensor: Tensor) -> str:
    """A member that was read without the suffix stays so."""
    old: Archived | None = tensor.site
    return old.name if old and old.name == tensor.name else tensor.name + npz.SUFFIX
