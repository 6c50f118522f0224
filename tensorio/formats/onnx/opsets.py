"""Raising a model's standard operator set, where every node can keep its meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorio.errors import Error
from tensorio.formats.onnx import signatures
from tensorio.formats.onnx.read import Onnx
from tensorio.formats.onnx.scopes import Node
from tensorio.schemas import onnx, protobuf

_IR_VERSIONS = {13: 7, 14: 7, 19: 9, 21: 10}
"""The IR version that came with each operator set that is raised to."""
_NUMPY_BROADCASTING = 7
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_NOW_INPUTS = {
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ["axes"])),
    **{f"Reduce{name}": (18, ["axes"]) for name in _REDUCTIONS},
    "Dropout": (12, ["ratio"]),
    "Pad": (11, ["pads"]),
    "Slice": (10, ["starts", "ends", "axes"]),
    "Split": (13, ["split"]),
}
"""The version from which an operator takes these attributes as its further inputs, with the same meaning."""
_CHANGED = {
    "DFT": 20,
    "GridSample": 20,
    "GroupNormalization": 21,
    "OneHot": 11,
    "Resize": 11,
    "RoiAlign": 16,
    "Scan": 9,
}
"""The version from which the same node computes something else. The signatures show all other changes."""
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_SOFTMAX_ON_ONE_AXIS = 13
_RESHAPE_TO_ZERO = 14
_COUNTED_SPLIT = 18

AddBefore: TypeAlias = Callable[[Node, str, list[str], list[object]], str]
"""Puts a node of a type, with inputs and attributes, before another. Returns the name of its result."""


def version_of(record: protobuf.Record) -> int:
    """The standard operator set of a model or a function, or 0 if it names none."""
    return next((int(entry.version) for entry in record.opset_import if entry.domain in ("", "ai.onnx")), 0)


def integer(name: str, value: int) -> protobuf.Record:
    """An attribute."""
    return protobuf.copied(onnx.AttributeProto, {"name": name, "i": value, "type": onnx.ATTRIBUTE_TYPES["i"]})


def raise_to(
    version: int,
    parsed: Onnx,
    model: protobuf.Record,
    nodes: Sequence[tuple[Node, protobuf.Record]],
    add: AddBefore,
) -> None:
    """Change `model`, in which each node has the given record."""
    advice = f"Export the model for set {version}, or raise it with `onnx.version_converter`"
    if (own := version_of(parsed.as_read)) < _NUMPY_BROADCASTING:
        raise Error(f"this needs operator set {version}, and set {own} has other rules for broadcasting. {advice}")
    if own < _SOFTMAX_ON_ONE_AXIS and any(_is_flattening(node) for node, _ in nodes):
        version = max(version, _RESHAPE_TO_ZERO)
    for node, record in nodes:
        path = parsed.scopes.scopes[node.scope].path
        old = (path[0] == "functions" and version_of(parsed.as_read.functions[path[1]])) or own
        if node.domain or node.op == "Constant" or old >= version:
            continue
        if _changes_meaning(parsed, node, old, version) or not _respelled(node, record, old, version, add):
            raise Error(
                f"this needs operator set {version}, where node {node.name!r} ({node.op}) would not mean what it does "
                f"in set {old}. {advice}"
            )
    for entry in (entry for holder in (model, *model.functions) for entry in holder.opset_import):
        if entry.domain in ("", "ai.onnx"):
            entry.version = max(entry.version, version)
    if model.ir_version < 4:  # from then on, an initializer that is listed as an input can be set by the caller
        stored = {tensor.name for tensor in parsed.as_read.graph.initializer}
        model.graph.input = [info for info in model.graph.input if info.name not in stored]
    model.ir_version = max(model.ir_version, _IR_VERSIONS[version])


def _is_flattening(node: Node) -> bool:
    """Whether it is a softmax that, in an old set, may take several axes as one."""
    return node.op in _SOFTMAXES and node.integer("axis") != -1


def _changes_meaning(parsed: Onnx, node: Node, old: int, new: int) -> bool:
    if node.op == "Dropout":  # its mask had the type of its input, and onnxruntime left it all zeros
        return old < 12 and any(mask and (mask.is_output or parsed.graph.uses(mask.edge)) for mask in node.outputs[1:])
    if node.op == "BatchNormalization" and len(node.outputs) > 1:  # which asked for training
        return old < 14 <= new
    return old < _CHANGED.get(node.op, 0) <= new


def _respelled(node: Node, record: protobuf.Record, old: int, new: int, add: AddBefore) -> bool:
    """Spell a node as the new set does. Returns whether it then fits its signature there."""
    since, names = _NOW_INPUTS.get(node.op, (0, []))
    for name in names if old < since <= new else ():
        if (attribute := node.attribute(name)) is not None and not attribute.ref_attr_name:
            field, constant = ("f", "value_float") if name == "ratio" else ("ints", "value_ints")
            value = {"name": constant, field: attribute[field], "type": onnx.ATTRIBUTE_TYPES[field]}
            record.input.append(add(node, "Constant", [], [value]))
            record.attribute = [other for other in record.attribute if other.name != name]
    if node.op == "Split" and old < _COUNTED_SPLIT <= new and not any(record.input[1:]):
        record.attribute.append(integer("num_outputs", len(node.outputs)))
    if old < _SOFTMAX_ON_ONE_AXIS and _is_flattening(node):
        # The input's rank need not be stated anywhere, and it may be empty, as when a detector finds nothing.
        flat = add(node, "Flatten", record.input, record.attribute)
        rows = add(node, node.op, [flat], [integer("axis", -1)])
        record.op_type, record.input = "Reshape", [rows, add(node, "Shape", record.input, [])]
        record.attribute = [integer("allowzero", 1)]
    return not any(signatures.faults(Node(record, node.scope, node.index, node.number), new, {}))
