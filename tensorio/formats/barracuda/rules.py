"""What Barracuda 3.0 refuses or misreads in a file that parses, and mending it. The source is its `ModelLoader.cs`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from tensorio.adapter.format import Repaired, build
from tensorio.adapter.options import CastOptions
from tensorio.errors import Error, Finding
from tensorio.formats.barracuda import graph, write
from tensorio.formats.barracuda.read import HALF, SINGLE, Barracuda, Record, dataset_of
from tensorio.schemas import barracuda, fields

_MOST_BYTES = 2**31 - 1
"""The loader counts the bytes of the weights in an int32."""


def findings(parsed: Barracuda) -> Iterator[Finding]:
    file, reader = parsed.container, parsed.reader

    def finding(message: str, path: fields.Path, tensor: str | None = None) -> Finding:
        return Finding("runtime-rule", message, reader.source.label(reader.entry), reader.offset_of(path), tensor)

    if file["version"] not in barracuda.LOADED_VERSIONS:
        message = f"Barracuda 2.3 and later refuse version {file['version']}, but load the same model as version 20"
        yield finding(message, ("magic",))
    if len(file["weights"]) > _MOST_BYTES:
        yield finding("Barracuda refuses 2 GiB of weights or more; float16 would halve them", ("weights",))
    if halves := _misread_halves(parsed):
        message = f"Unity misreads {halves[0]!r} as float32: it knows float16 only as the type of all the weights"
        yield finding(message, ("weights",), halves[0])
    shapes = [(tensor.name, dataset_of(tensor)["shape"]) for tensor in parsed.tensors]
    shapes += [(memory["input"], memory["shape"]) for memory in file["memories"]]
    if odd := [(name, len(shape)) for name, shape in shapes if len(shape) not in graph.LOADED_RANKS]:
        message = f"the shape of {odd[0][0]!r} has {odd[0][1]} entries, and Unity loads only 0 to 5, or 8"
        yield finding(
            f"{message}; export the model again", ("layers",), odd[0][0] if odd[0][0] in parsed.rows else None
        )
    properties = _properties(file)
    if repeated := [key for key, count in Counter(item["key"] for item in properties).items() if count > 1]:
        yield finding(f"Unity refuses metadata that repeats the key {repeated[0]!r}", ("trailer", "metadata"))


def _misread_halves(parsed: Barracuda) -> list[str]:
    """The datasets that only `item_size` marks as float16. The loader ignores that field."""
    return [tensor.name for tensor in parsed.tensors if tensor.codec is HALF and parsed.container["unit"] == 4]


def _properties(file: Record) -> list[Record]:
    return (file["trailer"] and file["trailer"]["metadata"]) or []


def _distinct_keys(properties: list[Record]) -> list[Record] | None:
    """Each key once, if all its values agree."""
    first: dict[str, Record] = {}
    agree = all(first.setdefault(item["key"], item)["value"] == item["value"] for item in properties)
    return list(first.values()) if agree else None


def repaired(name: str, parsed: Barracuda) -> Repaired:
    file, actions = parsed.container, []
    if surplus := len(file["surplus"]):
        _require_unshifted(file)
        file = {**file, "surplus": b""}
        actions.append(f"dropped the last {surplus:,} bytes, which are neither weights nor a whole trailer")
    if (distinct := _distinct_keys(_properties(file))) and distinct != _properties(file):
        file = {**file, "trailer": {**file["trailer"], "metadata": distinct}}
        actions.append("kept one of each repeated metadata key")
    if halves := _misread_halves(parsed):
        file = write.recoded(file, parsed.tensors, SINGLE, CastOptions())
        actions.append(f"widened {len(halves):,} float16 tensors to float32")
    if file["version"] not in barracuda.LOADED_VERSIONS:
        actions.append(f"rewrote version {file['version']} as version 20")
        file = write.as_newest(file)
    return Repaired({name: build(barracuda.File, file)}, actions)


def _require_unshifted(file: Record) -> None:
    """A trailer that starts late shows that the surplus was put in before it, where it has shifted the weights."""
    if file["trailer"] is None:
        late = re.search(rb"\x06\0\0\0Script|\x04\0\0\0ONNX", fields.joined(file["surplus"]))
        if late and late.start() and not re.match(barracuda.TRAILER_START, bytes(file["surplus"][:8])):
            raise Error(f"{late.start():,} bytes were put in before the trailer, so the weights are not intact")
