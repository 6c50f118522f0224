"""What `metadata` says of a model."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorio.formats.sentis.read import Sentis
from tensorio.schemas import flatbuffers, sentis


def describe(parsed: Sentis) -> dict[str, Any]:
    with parsed.description.reading():
        plan = parsed.plan
        return {
            "version": parsed.description.root["version"],
            "read_by": _releases(parsed.description.root["version"]),
            "producer": plan["name"],
            "inputs": [_port(plan, *port) for port in zip(plan["inputs_name"], plan["inputs"], strict=False)],
            "outputs": [_port(plan, *port) for port in zip(plan["outputs_name"], plan["outputs"], strict=False)],
            "operators": dict(sorted(Counter(layer.type for layer in parsed.layers).items())),
            "chunks": len(parsed.description.root["segments"]),
        }


def _releases(version: int) -> str:
    """Sentis upgrades a file of an earlier version as it loads it."""
    if version in sentis.RELEASES:
        return f"Sentis {sentis.RELEASES[version]} and later"
    return f"releases after Sentis {sentis.RELEASES[max(sentis.RELEASES)]}" if version else "no release"


def tensor_at(plan: flatbuffers.Record, index: int) -> flatbuffers.Record | None:
    value: flatbuffers.Record | None = plan["values"][index]["val"] if 0 <= index < len(plan["values"]) else None
    return value if value is not None and value.table is sentis.Tensor else None


def _port(plan: flatbuffers.Record, name: str, index: int) -> dict[str, Any]:
    """An input or output, with its type and shape if they are stated. A size that may change is a name or -1."""
    tensor = tensor_at(plan, index)
    if tensor is None or not (tensor["shape_dynamism"] or "fixed_sizes" in tensor):
        return {"name": name}
    port: dict[str, Any] = {"name": name, "dtype": dict(enumerate(sentis.DTYPES)).get(tensor["scalar_type"])}
    if not tensor["shape_dynamism"]:
        port["shape"] = tensor["fixed_sizes"]
    elif not tensor["has_dynamic_rank"]:
        port["shape"] = tuple(_size(plan, dimension["val"]) for dimension in tensor["dynamic_sizes"])
    return port


def _size(plan: flatbuffers.Record, size: flatbuffers.Record | None) -> int | str:
    if size is None or size.table not in (sentis.Int, sentis.Byte):
        return -1
    number: int = size["value"]
    symbols = plan["symbolic_dim_names"]
    return number if size.table is sentis.Int else symbols[number] if number < len(symbols) else f"d{number}"
