"""What Barracuda 3.0 refuses or misreads in a file that parses. The source is its `ModelLoader.cs`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tensorio.adapter.graph import Graph
from tensorio.errors import Finding, Note
from tensorio.formats.barracuda import layers
from tensorio.formats.barracuda.read import HALF, Barracuda, Record, dataset_of
from tensorio.schemas import barracuda
from tensorio.tensor import Tensor

_MOST_BYTES = 2**31 - 1
"""The loader counts the bytes of the weights in an int32."""


def findings(parsed: Barracuda) -> Iterator[Finding]:
    file, reader = parsed.container, parsed.reader
    label = reader.source.label(reader.entry)

    def finding(message: str, offset: int | None, tensor: str | None = None) -> Finding:
        return Finding("runtime-rule", message, label, offset, tensor)

    if file["version"] not in barracuda.LOADED_VERSIONS:
        yield finding(f"Barracuda 2.3 and later refuse version {file['version']}, but would load it as version 20", 0)
    if len(file["weights"]) > _MOST_BYTES:
        yield finding("Barracuda refuses 2 GiB of weights or more; float16 would halve them", file["weights_start"])
    if halves := misread_halves(parsed):
        message = f"Unity misreads {halves[0].name!r} as float32: it knows float16 only as the type of all the weights"
        yield finding(message, halves[0].offset, halves[0].name)
    shaped = [(tensor.name, dataset_of(tensor)["shape"]) for tensor in parsed.tensors]
    shaped += [(memory["input"], memory["shape"]) for memory in file["memories"]]
    if odd := [(name, len(shape)) for name, shape in shaped if len(shape) not in layers.LOADED_RANKS]:
        name, rank = odd[0]
        message = f"the shape of {name!r} has {rank} entries, and Unity loads only 0 to 5, or 8; export the model again"
        yield finding(message, None, name if name in parsed.named else None)
    uses = Counter(item["key"] for item in properties(file))
    if repeated := [key for key, count in uses.items() if count > 1]:
        message = f"Unity refuses metadata that repeats the key {repeated[0]!r}; keep one of its values"
        yield finding(message, reader.offset_of(("trailer", "metadata")))
    if links := _broken_links(parsed.graph):
        message = (
            f"nothing makes {links[0]!r}, which a layer or the list of outputs names. Unity warns of a broken link"
        )
        yield Note("dangling-edge", message, label)


def misread_halves(parsed: Barracuda) -> list[Tensor]:
    """The datasets that only `item_size` marks as float16. The loader ignores that field."""
    return [tensor for tensor in parsed.tensors if tensor.codec is HALF and parsed.container["unit"] == 4]


def _broken_links(graph: Graph) -> list[str | None]:
    unset = sorted(edge for edge in graph.outputs - graph.inputs if not (graph.producer(edge) or graph.source(edge)))
    return [*(operator.operands[slot] for operator, slot in graph.dangling()), *unset]


def properties(file: Record) -> list[Record]:
    return (file["trailer"] and file["trailer"]["metadata"]) or []
