"""An archive for the fuzzer: drawn .npy files under drawn headers."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.adapter.format import Example, Inner
from tensorio.codecs import zipped
from tensorio.formats.archive.example import style
from tensorio.formats.archive.write import Item, laid_out, with_last_member
from tensorio.formats.npy.example import file_and_array
from tensorio.formats.npz.read import Npz
from tensorio.schemas import fields, npy, npz
from tensorio.schemas import zip as pkzip

_MOST_REPACKED = 1 << 22
"""The largest member that is deflated again for each fault."""


def example(draw: fields.Draw) -> Example:
    count = draw.count(least=min(draw.integer(0, 7), 1))
    drawn = {name: file_and_array(draw) for name in draw.names(count, "ab_./ é重<", most=60_000)}
    methods = [draw.variant("compression", ["stored", "deflate"]) for _ in drawn]
    packed = zipped.pack(
        [(data, method == "deflate") for (data, _), method in zip(drawn.values(), methods, strict=True)]
    )
    items = [Item(name + npz.SUFFIX, member) for name, member in zip(drawn, packed, strict=True)]
    data = bytes(laid_out(items, style=style(draw)))
    return Example({"model.npz": data}, {name: array for name, (_, array) in drawn.items()})


def inner_files(parsed: Npz) -> Iterator[Inner]:
    """The last member, if it is deflated. Another size for any other would move all that follows it."""
    archive = parsed.archive

    def repacked(data: bytes) -> fields.Payload:
        return with_last_member(archive, zipped.pack([(data, True)])[0])

    for last in archive.in_order[-1:]:
        if last in parsed.heads and last.packed.method == pkzip.DEFLATED and last.packed.size <= _MOST_REPACKED:
            yield Inner(last.path, npy.Preamble, bytes(archive.contents(last)), last.offset, repacked)
