"""An ONNX model's `metadata`."""

from __future__ import annotations

from typing import Any

from tensorio.formats.onnx import external
from tensorio.formats.onnx.read import Onnx
from tensorio.schemas import onnx, protobuf

_RELEASES = {
    "1.6": (7, 13),
    "1.8": (7, 14),
    "1.9": (8, 15),
    "1.11": (8, 16),
    "1.12": (8, 17),
    "1.14": (8, 18),
    "1.15": (9, 19),
    "1.17": (9, 20),
    "1.18": (10, 21),
    "1.21": (10, 22),
    "1.23": (11, 23),
    "1.24": (13, 25),
    "1.25": (13, 26),
}
"""The highest IR version and operator set that onnxruntime loads, found by trying each release from 1.6 to 1.31."""


def described(parsed: Onnx) -> dict[str, Any]:
    model, graph = parsed.as_read, parsed.as_read.graph
    constants = {tensor.name for tensor in graph.initializer} if model.ir_version < 4 else ()
    plain = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")
    metadata = {
        **{name: model[name] for name in plain},
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        "oldest_onnxruntime": _oldest_release(model),
        "graph_name": graph.name,
        "inputs": [{"name": value.name, **_type(value.type)} for value in graph.input if value.name not in constants],
        "outputs": [{"name": value.name, **_type(value.type)} for value in graph.output],
        "properties": {entry.key: entry.value for entry in model.metadata_props},
    }
    if parsed.links and not parsed.reader.header_only:
        metadata["external_data"] = [
            {"file": name, "bytes": file.size, "unused_bytes": sum(map(len, file.unused))}
            for name, file in external.usage(parsed.reader.source, parsed.links).items()
        ]
    return metadata


def _oldest_release(model: protobuf.Record) -> str:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    for release, (highest_ir, highest_opset) in _RELEASES.items():
        if model.ir_version <= highest_ir and opset <= highest_opset:
            return "1.6 or earlier" if release == "1.6" else release
    return "later than 1.31"


def _type(proto: protobuf.Record | None) -> dict[str, Any]:
    """For a tensor its dtype and shape, where None is an unknown length or rank. For other values, their kind."""
    kinds = [name for name in proto or () if name.endswith("_type")]
    if proto is None or not kinds:
        return {}
    if "tensor" not in kinds[0]:
        return {"type": kinds[0].removesuffix("_type")}
    tensor = proto[kinds[0]]
    shape = tensor.shape and [
        dim.dim_value if "dim_value" in dim else dim.dim_param or None for dim in tensor.shape.dim
    ]
    return {"dtype": onnx.DATA_TYPES.get(tensor.elem_type, (None, None))[1], "shape": shape}
