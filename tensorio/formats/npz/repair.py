"""Repairing an .npz archive."""

from __future__ import annotations

from tensorio.adapter.format import Repaired, build
from tensorio.codecs import zipped
from tensorio.formats.archive import repair as archive_repair
from tensorio.formats.archive.write import Item
from tensorio.formats.npy import repair as npy_repair
from tensorio.formats.npz.read import Npz
from tensorio.schemas import npy
from tensorio.schemas import zip as pkzip


def repaired(name: str, parsed: Npz) -> Repaired:
    items, actions = [], []
    for member in parsed.archive.members:
        item, head = Item.of(member), parsed.heads.get(member)
        if head and not head.codec.dtype.hasobject:
            contents, stop = parsed.archive.contents(member), head.data_start + head.data_size
            file = {**head.preamble, "data": contents[head.data_start : stop], "surplus": contents[stop:]}
            file, done = npy_repair.repaired(file, member.name)
            if done:
                (packed,) = zipped.pack([(build(npy.File, file), member.packed.method != pkzip.STORED)])
                item = item._replace(packed=packed)
                actions += done
        items.append(item)
    data, done = archive_repair.repaired(items, parsed.archive)
    return Repaired({name: data}, actions + done)
