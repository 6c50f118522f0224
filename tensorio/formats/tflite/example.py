"""A TensorFlow Lite model for the fuzzer: drawn tables, with indexes and offsets that agree with them."""

from __future__ import annotations

from tensorio import codecs
from tensorio.adapter.format import Example
from tensorio.codecs import Array, zipped
from tensorio.formats.archive import write as archives
from tensorio.formats.tflite import draft
from tensorio.formats.tflite.example_graph import Graph, Shared, drawn, model
from tensorio.schemas import fields, flatbuffers, tflite

_COMPANION = "weights.data"
_STYLE = archives.Style(alignment=16)


def example(draw: fields.Draw) -> Example:
    # LiteRT's interpreter loads neither a bundle nor weights in another file: MediaPipe and delegates do.
    is_beyond = draw.unusual and not draw.runnable
    if draw.variant("entry", [".tflite"] * 5 + [".task"] * is_beyond) == ".tflite":
        companion = is_beyond and draw.feature("companion", 8)
        return _model(draw, companion)
    members, arrays = {"labels.txt": b"yes\nno\n"}, dict[str, Array]()
    for number in range(draw.count(3, least=1)):
        files, tensors = _model(draw, False)
        members[f"part{number}.tflite"] = files["model.tflite"]
        arrays |= {f"part{number}.tflite/{name}": array for name, array in tensors.items()}
    return Example({"model.task": bytes(_archive(members, 0))}, arrays)


def _archive(members: dict[str, bytes], start: int) -> fields.Rope:
    packed = zipped.pack([(data, False) for data in members.values()])
    return archives.laid_out(list(map(archives.Item, members, packed)), start=start, style=_STYLE)


def _model(draw: fields.Draw, has_companion: bool) -> Example:
    version = draw.variant("version", [tflite.VERSION])
    shared, is_empty = Shared(draw), not draw.runnable and draw.integer(0, 9) == 9
    count = draw.count(3, least=2) if draw.feature("subgraphs") else 1
    subgraphs = [Graph(shared).subgraph(is_empty) for _ in range(count)]
    given: flatbuffers.Values = {"external_buffer_groups": None, "external_buffers": None}
    companions = _companion(shared, subgraphs[-1], given) if has_companion else {}
    metadata = []
    for _ in range(draw.count(2)):
        metadata.append(drawn(draw, model.Metadata, buffer=len(shared.payloads)))
        shared.payloads.append(draw.binary(draw.size()))
    buffers, outside = _buffers(draw, shared.payloads)
    root = drawn(
        draw,
        model.Model,
        version=version,
        operator_codes=list(shared.codes.values()),
        subgraphs=subgraphs,
        buffers=buffers,
        metadata=metadata,
        metadata_buffer=draw.choice([None, [entry["buffer"] for entry in metadata]]),
        signature_defs=[_signature(draw, *numbered) for numbered in enumerate(subgraphs[: draw.count(2)])],
        **given,
    )
    data = bytes(draft.laid_out(root, outside))
    if draw.feature("labels", 4):
        data += bytes(_archive({"labels.txt": draw.text().encode()}, len(data)))
    return Example({"model.tflite": data, **companions}, shared.arrays)


def _buffers(
    draw: fields.Draw, payloads: list[fields.Payload | None]
) -> tuple[list[flatbuffers.Values], list[tuple[draft.Pointer, fields.Payload]]]:
    """The tables, and the payloads that are to follow the FlatBuffer."""
    place = draw.variant("buffers", ["inside", "inside", "outside"])
    buffers, outside = [], []
    for payload in payloads:
        is_outside = payload is not None and place == "outside" and draw.boolean()
        buffers.append(drawn(draw, model.Buffer, data=None if is_outside else payload, offset=None, size=None))
        if payload is not None and is_outside:
            outside.append((draft.Pointer(buffers[-1], "offset", "size"), payload))
    return buffers, outside


def _signature(draw: fields.Draw, number: int, subgraph: flatbuffers.Values) -> flatbuffers.Values:
    ports = {
        side: [drawn(draw, model.TensorMap, name=side[:-1], tensor_index=subgraph[side][0])]
        for side in ("inputs", "outputs")
    }
    return drawn(draw, model.SignatureDef, **ports, signature_key=f"call_{number}", subgraph_index=number)


def _companion(shared: Shared, subgraph: flatbuffers.Values, given: flatbuffers.Values) -> dict[str, bytes]:
    """Add a constant that lies in another file to the last subgraph, and the tables for that to `given`."""
    draw, name = shared.draw, shared.name()
    array = shared.arrays[name] = draw.array(draw.variant("dtype", ["float32"]), draw.shape(least=1))
    subgraph["tensors"].append({"name": name, "shape": array.shape, "external_buffer": 7})
    place = {"id": 7, "group": 1, "offset": 16, "length": array.nbytes, "packing": "unpacked"}
    given["external_buffers"] = [drawn(draw, model.ExternalBuffer, **place)]
    groups = [drawn(draw, model.ExternalBufferGroup), drawn(draw, model.ExternalBufferGroup, name=_COMPANION)]
    given["external_buffer_groups"] = groups
    return {_COMPANION: bytes(16) + bytes(codecs.bytes_of(array))}
