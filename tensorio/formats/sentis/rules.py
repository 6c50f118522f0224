"""What makes Unity's loader refuse or misread a file that parses. These are read from its source; Unity was not run."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.errors import Finding, Note
from tensorio.formats.flatbuffer_files import FlatBuffer
from tensorio.formats.sentis import layers
from tensorio.formats.sentis.metadata import tensor_at
from tensorio.formats.sentis.read import Sentis, SentisLayer
from tensorio.schemas import flatbuffers, sentis

_EXPORT_AGAIN = "export the model from Unity again"
_LATEST = max(sentis.RELEASES)
_LEAST_INPUTS = {
    "Conv": 2,
    "ConvTranspose": 2,
    "Dense": 3,
    "DenseBatched": 3,
    "MatMul": 2,
    "MatMul2D": 2,
    "ScaleBias": 3,
}


def findings(parsed: Sentis) -> Iterator[Finding]:
    description = parsed.description
    if unreadable := description.unreadable(flatbuffers.Survey(description.root)):
        yield unreadable
        return
    with description.reading():
        version = description.root["version"]
        if version > _LATEST:
            cause = f"is {version}, newer than Sentis {sentis.RELEASES[_LATEST]}, so its layers were not checked"
            yield Note(*description.finding(description.root, "version", cause, "not-checked"))
        yield from _ports(description, parsed.plan)
        yield from _dangling(parsed)
        for layer in parsed.layers if version <= _LATEST else ():
            yield from _layer(parsed, layer, version)


def _ports(description: FlatBuffer, plan: flatbuffers.Record) -> Iterator[Finding]:
    for side in ("inputs", "outputs"):
        if len(plan[f"{side}_name"]) < len(plan[side]):
            cause = f"has {len(plan[f'{side}_name'])} names for {len(plan[side])} {side}; {_EXPORT_AGAIN}"
            yield description.finding(plan, f"{side}_name", cause)
        for index in plan[side]:
            if tensor_at(plan, index) is None:
                yield description.finding(plan, side, f"has the index {index}, which is no tensor; {_EXPORT_AGAIN}")


def _dangling(parsed: Sentis) -> Iterator[Finding]:
    description, plan = parsed.description, parsed.plan
    first_reads: dict[int, flatbuffers.Record] = {}
    for operator, slot in parsed.graph.dangling(in_order=True):
        first_reads.setdefault(operator.site.chain["inputs"][slot], operator.site.chain)
    for index, chain in first_reads.items():
        what = "is no tensor" if tensor_at(plan, index) is None else "no earlier layer writes"
        yield description.finding(chain, "inputs", f"has the value {index}, which {what}; {_EXPORT_AGAIN}")
    # The loader finds a constant only as the input of a chain.
    known = {index for table in (plan, *plan["chains"]) for index in table["inputs"]}
    known.update(index for chain in plan["chains"] for index in chain["outputs"])
    for index in plan["outputs"]:
        if index not in known and tensor_at(plan, index) is not None:
            yield description.finding(plan, "outputs", f"has the value {index}, which no layer writes; {_EXPORT_AGAIN}")


def _layer(parsed: Sentis, layer: SentisLayer, version: int) -> Iterator[Finding]:
    description, count = parsed.description, len(parsed.plan["values"])
    if layer.type not in layers.KNOWN and not (version == 1 and layer.type in layers.ONLY_IN_VERSION_1):
        cause = f"is the layer {layer.type!r:.80}, which Sentis {sentis.RELEASES[_LATEST]} lacks; {_EXPORT_AGAIN}"
        yield description.finding(layer.call, "op_index", cause)
    if wrong := [index for index in layer.call["args"] if not 0 <= index < count]:
        yield description.finding(
            layer.call, "args", f"has the index {wrong[0]}, but there are {count} values; {_EXPORT_AGAIN}"
        )
    needed = _LEAST_INPUTS.get(layer.type, 0)
    if len(layer.chain["inputs"]) < needed or -1 in layer.chain["inputs"][:needed]:
        yield description.finding(
            layer.chain, "inputs", f"lacks one of the {needed} that {layer.type} needs; {_EXPORT_AGAIN}"
        )
    if not layer.chain["outputs"]:
        yield description.finding(layer.chain, "outputs", f"is empty, but a layer has a result; {_EXPORT_AGAIN}")
