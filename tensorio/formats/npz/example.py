"""An archive for the fuzzer: drawn .npy files under drawn headers."""

from __future__ import annotations

from tensorio.adapter.format import Example
from tensorio.codecs import zipped
from tensorio.formats.archive.example import style
from tensorio.formats.archive.write import Item, laid_out
from tensorio.formats.npy.example import file_and_array
from tensorio.schemas import fields, npz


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
