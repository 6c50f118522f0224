"""What Barracuda 3.0 refuses or misreads in a file that parses, and mending it. The source is its `ModelLoader.cs`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from tensorio.adapter.format import Repaired, build
from tensorio.adapter.options import CastOptions
from tensorio.errors import Error, Finding, Note
from tensorio.formats.barracuda import graph, roles, write
from tensorio.formats.barracuda.read import HALF, SINGLE, Barracuda, Record, dataset_of
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Tensor

_MOST_BYTES = 2**31 - 1
"""The loader counts the bytes of the weights in an int32."""
_USUAL_SOURCES = ("Script", "ONNX")
"""What Unity's writer stores as `ir_source`."""


def findings(parsed: Barracuda) -> Iterator[Finding]:
    file, reader = parsed.container, parsed.reader
    label = reader.source.label(reader.entry)

    def finding(message: str, offset: int | None, tensor: str | None = None) -> Finding:
        return Finding("runtime-rule", message, label, offset, tensor)

    if file["version"] not in barracuda.LOADED_VERSIONS:
        yield finding(f"Barracuda 2.3 and later refuse version {file['version']}, but would load it as version 20", 0)
    if len(file["weights"]) > _MOST_BYTES:
        yield finding("Barracuda refuses 2 GiB of weights or more; float16 would halve them", file["weights_start"])
    if halves := _misread_halves(parsed):
        message = f"Unity misreads {halves[0].name!r} as float32: it knows float16 only as the type of all the weights"
        yield finding(message, halves[0].offset, halves[0].name)
    shaped = [(tensor.name, dataset_of(tensor)["shape"]) for tensor in parsed.tensors]
    shaped += [(memory["input"], memory["shape"]) for memory in file["memories"]]
    if odd := [(name, len(shape)) for name, shape in shaped if len(shape) not in graph.LOADED_RANKS]:
        name, rank = odd[0]
        message = f"the shape of {name!r} has {rank} entries, and Unity loads only 0 to 5, or 8; export the model again"
        yield finding(message, None, name if name in parsed.rows else None)
    uses = Counter(item["key"] for item in _properties(file))
    if repeated := [key for key, count in uses.items() if count > 1]:
        message = f"Unity refuses metadata that repeats the key {repeated[0]!r}; keep one of its values"
        yield finding(message, reader.offset_of(("trailer", "metadata")))
    if links := _broken_links(file):
        message = (
            f"nothing makes {links[0]!r}, which a layer or the list of outputs names. Unity warns of a broken link"
        )
        yield Note("dangling-edge", message, label)


def _misread_halves(parsed: Barracuda) -> list[Tensor]:
    """The datasets that only `item_size` marks as float16. The loader ignores that field."""
    return [tensor for tensor in parsed.tensors if tensor.codec is HALF and parsed.container["unit"] == 4]


def _broken_links(file: Record) -> list[str]:
    made = {item["name"] for item in file["inputs"]} | {memory["input"] for memory in file["memories"]}
    for layer in file["layers"]:
        made.update(roles.load_results(layer) if layer["type"] == "Load" else [layer["name"]])
    named = [name for layer in file["layers"] for name in layer["inputs"]] + list(file["outputs"])
    return [name for name in named if name not in made]


def _properties(file: Record) -> list[Record]:
    return (file["trailer"] and file["trailer"]["metadata"]) or []


def repaired(name: str, parsed: Barracuda) -> Repaired:
    file, actions = parsed.container, []
    if surplus := len(file["surplus"]):
        _require_unshifted(file)
        file = {**file, "surplus": b""}
        actions.append(f"dropped the last {surplus:,} bytes, which are neither weights nor a whole trailer")
    # A key with different values stays repeated, so the result is refused.
    distinct = list({(item["key"], item["value"]): item for item in _properties(file)}.values())
    if len(distinct) < len(_properties(file)):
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
    if not any(fields.joined(file["surplus"])) and not any(fields.joined(file["weights"])):
        raise Error("the weights are zeros like the bytes after them, as when a download fails; get the file again")
    if file["trailer"] is None:
        starts = b"|".join(re.escape(barracuda.String.build(source)) for source in _USUAL_SOURCES)
        found = re.search(starts, fields.joined(file["surplus"]))
        if found and found.start():
            raise Error(f"{found.start():,} bytes were put in before the trailer, so the weights are not intact")
