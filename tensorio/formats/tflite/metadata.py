"""What `metadata` says of a model."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorio.formats.tflite import graph
from tensorio.formats.tflite.constants import Part, unnamed
from tensorio.formats.tflite.read import TaskBundle, TFLite
from tensorio.schemas import flatbuffers, tflite

_LONGEST_TEXT = 256


def describe(parsed: TFLite) -> dict[str, Any]:
    return _item(parsed.whole)


def _item(item: Part | TaskBundle) -> dict[str, Any]:
    members = item.archive.members if item.archive else []
    if isinstance(item, Part):
        return _described(item) | {"associated_files": [member.name for member in members]}
    return {
        "models": {member.name: _item(inner) for member, inner in item.models.items()},
        "associated_files": [member.name for member in members if member not in item.models],
    }


def _described(part: Part) -> dict[str, Any]:
    with part.reading():
        root = part.root
        main = root["subgraphs"][0]
        has_metadata = any(entry["name"] == "TFLITE_METADATA" for entry in root["metadata"])
        return {
            "version": root["version"],
            "description": root["description"],
            "subgraphs": len(root["subgraphs"]),
            "inputs": [port(main, "inputs", index) for index in main["inputs"]],
            "outputs": [port(main, "outputs", index) for index in main["outputs"]],
            "signatures": {table["signature_key"]: _signature(table) for table in root["signature_defs"]},
            "operators": dict(sorted(Counter(type for type, _ in graph.types_in(part)).items())),
            "operator_versions": tuple(
                sorted({f"{graph.type_of(code)} v{code['version']}" for code in root["operator_codes"]})
            ),
            "tflite_metadata": "present" if has_metadata else "none (MediaPipe's tasks need it)",
            "entries": {entry["name"]: _entry(part, entry["buffer"]) for entry in root["metadata"]},
        }


def port(subgraph: flatbuffers.Record, member: str, index: int) -> dict[str, Any]:
    """An input or output. A size that may change is -1."""
    if not 0 <= index < len(subgraph["tensors"]):
        raise subgraph.fault(member, f"has the index {index:,}, but there are {len(subgraph['tensors']):,} tensors")
    tensor = subgraph["tensors"][index]
    type = tflite.DTYPES[tensor["type"]] if 0 <= tensor["type"] < len(tflite.DTYPES) else f"type {tensor['type']}"
    shape = tensor["shape_signature"] or tensor["shape"]
    facts = {"name": tensor["name"] or unnamed(0, index), "dtype": type, "shape": shape}
    quantization = tensor["quantization"]
    if quantization is not None and len(quantization["scale"]) == len(quantization["zero_point"]) == 1:
        facts |= {"scale": quantization["scale"][0], "zero_point": quantization["zero_point"][0]}
    return facts


def _signature(table: flatbuffers.Record) -> dict[str, Any]:
    """Its subgraph, and the index of the tensor for each of its names."""
    ports = {side: {port["name"]: port["tensor_index"] for port in table[side]} for side in ("inputs", "outputs")}
    return {"subgraph": table["subgraph_index"], **ports}


def _entry(part: Part, buffer: int) -> str:
    """A named buffer: its text, or else its size."""
    start, size = (part.extents[buffer] if buffer < len(part.extents) else None) or (0, 0)
    if size <= _LONGEST_TEXT:
        text = str(bytes(part.root.wire.data[start : start + size]).rstrip(b"\0"), "latin-1")
        if text.isascii() and text.isprintable():
            return text
    return f"{size:,} bytes"
