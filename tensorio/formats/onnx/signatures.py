"""What each standard operator takes and gives, and where a node departs from that.

A row of `signatures.txt` is `operator first-version inputs > outputs | attributes`. A parameter is a dtype, `_` for
any type, or a letter that stands for one type throughout the node: a float type for `FGHKLM`, an integer type for
`IJNOPQ`. With `?` it may be left out, and with `*` it may repeat. An attribute is `name:field`, with `!` if needed.
`removed` ends an operator's life, and `any` is for one that onnxruntime adds to the standard.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorio.formats.onnx.scopes import Node, Value
from tensorio.schemas import onnx

LATEST_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The domains in the table, and the last version of each that it knows."""
_KINDS = dict.fromkeys("FGHKLM", "float") | dict.fromkeys("IJNOPQ", "int")

Types = dict[Value, str]
"""The dtype of each value for which it is known."""


class Signature(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, str]


@cache
def _rows() -> dict[str, dict[int, str]]:
    rows: dict[str, dict[int, str]] = defaultdict(dict)
    for line in Path(__file__).with_name("signatures.txt").read_text("utf-8").splitlines()[1:]:
        operator, version, row = line.split(" ", 2)
        rows[operator][int(version)] = row
    return dict(rows)


@cache
def _signature(row: str) -> Signature:
    inputs, outputs, attributes = (part.split() for part in row.replace(">", "|").split("|"))
    return Signature(inputs, outputs, dict(attribute.split(":") for attribute in attributes))


def faults(node: Node, opset: int, types: Types) -> Iterator[str]:
    """How a node breaks its operator's rules, each as the end of a sentence. Adds its results' types to `types`."""
    versions = _rows().get(node.op, {})
    since = max((version for version in versions if version <= opset), default=None)
    if not versions:
        yield "is no ONNX operator"
    elif since is None:
        yield f"needs operator set {min(versions)}, but the model has {opset}"
    elif versions[since] == "removed":
        yield f"was removed in operator set {since}, and the model has {opset}"
    elif versions[since] != "any":
        signature = _signature(versions[since])
        yield from _count_faults("input", node.record.input, signature.inputs)
        yield from _count_faults("output", node.record.output, signature.outputs)
        yield from _attribute_faults(node, signature.attributes, opset)
        yield from _type_faults(node, signature, types)


def _count_faults(what: str, names: list[str], parameters: list[str]) -> Iterator[str]:
    if len(names) > len(parameters) and not (parameters and parameters[-1].endswith("*")):
        yield f"has {len(names)} {what}s, but takes at most {len(parameters)}"
    for slot, parameter in enumerate(parameters):
        is_needed = parameter[-1] not in "?*" or (slot == 0 and parameter.endswith("*"))
        if is_needed and (slot >= len(names) or not (names[slot] or parameter.endswith("*"))):
            yield f"lacks its {what} {slot}"


def _attribute_faults(node: Node, known: dict[str, str], opset: int) -> Iterator[str]:
    seen = set()
    for attribute in node.record.attribute:
        name = attribute.name
        if name in seen:
            yield f"has the attribute {name!r} twice"
        elif name not in known:
            if not name.startswith("__"):  # such names are left to tools
                yield f"has the attribute {name!r}, which it does not take in operator set {opset}"
        elif attribute.type != onnx.ATTRIBUTE_TYPES[known[name].rstrip("!")]:
            yield f"has the attribute {name!r} with the wrong type"
        seen.add(name)
    yield from (f"lacks the attribute {name!r}" for name in known if known[name].endswith("!") and name not in seen)


def _paired(values: list[Value | None], parameters: list[str]) -> Iterator[tuple[Value, str]]:
    for slot, value in enumerate(values):
        if value and parameters:
            yield value, parameters[min(slot, len(parameters) - 1)].rstrip("?*")


def _type_faults(node: Node, signature: Signature, types: Types) -> Iterator[str]:
    bound: dict[str, Value] = {}
    for value, parameter in _paired(node.inputs, signature.inputs):
        if value not in types or parameter == "_":
            continue
        has, first = f"reads {value.name!r}, which is {types[value]}", bound.setdefault(parameter, value)
        if len(parameter) > 1 and types[value] != parameter:
            yield f"{has} but must be {parameter}"
        elif _KINDS.get(parameter, "") not in types[value]:
            yield f"{has} but must be of {'a float' if _KINDS[parameter] == 'float' else 'an integer'} type"
        elif types[first] != types[value]:
            yield f"{has}, with {first.name!r}, which is {types[first]}; they must have one type"
    for value, parameter in _paired(node.outputs, signature.outputs):
        if parameter in bound:
            types[value] = types[bound[parameter]]
        elif len(parameter) > 1:
            types[value] = parameter
        elif node.op == "Cast" and (to := node.attribute("to")) is not None and "i" in to:
            if (code := to.i) in onnx.DATA_TYPES:
                types[value] = onnx.DATA_TYPES[code][1]
            else:
                yield f"casts to the unknown data type {code}"
