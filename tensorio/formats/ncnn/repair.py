"""Repairing an ncnn model."""

from __future__ import annotations

from contextlib import suppress

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired
from tensorio.compiler import compile
from tensorio.errors import Error, FormatError
from tensorio.formats.ncnn import misfits, rules, write
from tensorio.formats.ncnn.layers import Record, layers_of
from tensorio.formats.ncnn.options import WriteOptions
from tensorio.formats.ncnn.plan import BadLayer, Plan
from tensorio.formats.ncnn.read import Ncnn
from tensorio.schemas import ncnn


def repaired(name: str, parsed: Ncnn) -> Repaired:
    file, plan = _with_all_layers(parsed)
    actions = []
    if plan.old_spelling:
        file["layers"] = [{**layer, "params": ncnn.params.respelled(layer["params"])} for layer in file["layers"]]
        actions.append(f"respelled floats such as {plan.old_spelling.decode('ascii', 'replace')!r} without the suffix")
    if file["layer_count"] != len(plan.steps):
        actions.append(f"changed the layer count from {file['layer_count']:,} to {len(plan.steps):,}")
        file["layer_count"] = len(plan.steps)
    if (needed := max(rules.edges_needed(file, layers_of(file)), 1)) > file["edge_count"]:
        actions.append(f"changed the edge count from {file['edge_count']:,} to {needed:,}")
        file["edge_count"] = needed
    if len(surplus := file.pop("surplus", b"")):
        actions.append(padding.dropped(surplus, "after the last layer of the graph"))
    if len(surplus := parsed.weights["surplus"]):
        if doubts := misfits.doubts(plan, parsed.weights["blobs"]):
            raise Error(f"{len(surplus):,} bytes are left over, but they may be weights. {doubts[0]}")
        actions.append(padding.dropped(surplus, "after the last weights", parsed.tensors))
    weights = write.weights_of(plan, parsed.tensors, WriteOptions(), {**parsed.weights, "surplus": b""})
    return Repaired(write.files_of(name, parsed, write.graph_as(name, parsed, file, plan), weights), actions)


def _with_all_layers(parsed: Ncnn) -> tuple[Record, Plan]:
    """A copy of the graph, with any layers that a low count leaves out, if they read no weights."""
    if ncnn.text.starts_with_layer(parsed.container.get("rest", b"")):
        with suppress(FormatError, BadLayer):
            file = compile(ncnn.MiscountedFile).parse(parsed.reader.source.data)
            if (plan := Plan.of(file, parsed.plan.layouts)).outline() == parsed.plan.outline():
                return dict(file), plan
    return dict(parsed.container), parsed.plan
