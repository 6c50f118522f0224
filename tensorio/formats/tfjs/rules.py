"""What makes TensorFlow.js 4.22 refuse or misread a model that parses."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator

from tensorio.errors import Finding, Note
from tensorio.formats.tfjs import entries, graph, layer_rules, layers, misfits, shards
from tensorio.formats.tfjs.groups import Group
from tensorio.formats.tfjs.layer_rules import Fault
from tensorio.formats.tfjs.read import Tfjs

_KIND = "runtime-rule"


def findings(parsed: Tfjs) -> Iterator[Finding]:
    label = parsed.reader.source.label
    # A browser drops UTF-8's byte order mark. The items of local storage are no file that it fetches.
    if not parsed.items and not (encoding := json.detect_encoding(parsed.reader.source.head())).startswith("utf-8"):
        yield Finding(_KIND, f"is in {encoding.upper()}, but TensorFlow.js reads only UTF-8", label(parsed.files[0]), 0)
    for fault in (*_entry_faults(parsed), *_topology_faults(parsed)):
        kind = Finding if fault.is_certain else Note
        yield kind(_KIND, fault.cause, label(parsed.files[0]), tensor=fault.tensor)
    sizes = [size for group in parsed.groups for size in group.sizes]
    if tensor := shards.first_misread(sizes, parsed.tensors):
        cause = (
            f"TensorFlow.js reads zeros for tensor {tensor.name!r} and those after it, because the last shard is "
            f"larger than the equal-sized ones before it ({sizes[-1]:,} bytes against {sizes[0]:,}). Reshard the model"
        )
        yield Finding("shard-size", cause, label(parsed.files[-1]), tensor=tensor.name)
    for group in parsed.groups:
        if group.copies > 1:
            yield _repetition(parsed, group)


def _entry_faults(parsed: Tfjs) -> Iterator[Fault]:
    listed = parsed.entries
    for entry in filter(entries.is_foreign, listed):  # which only `strict=False` has let through
        yield Fault(str(entries.refusal(entry)), entry["name"])
    for name, count in Counter(entry["name"] for entry in listed).items():
        if count > 1:
            yield Fault(f"{count} tensors are named {name!r}, and TensorFlow.js keeps the last", name, is_certain=False)


def _topology_faults(parsed: Tfjs) -> Iterator[Fault]:
    topology = parsed.topology
    if graph.is_graph(topology):
        yield from _graph_faults(topology, {entry["name"] for entry in parsed.entries})
    elif model := layers.model_in(topology):
        version = topology.get("keras_version") if isinstance(topology, dict) else None
        yield from layer_rules.faults(model, parsed.entries, str(version))
    elif topology is not None:
        cause = "the topology lists neither layers nor nodes, so only the weights can be loaded"
        yield Fault(cause, is_certain=False)


def _graph_faults(topology: layers.Config, weights: set[str]) -> Iterator[Fault]:
    if topology.get("versions") is None:
        yield Fault("the topology has no 'versions', which TensorFlow.js needs. Add it as an empty object")
    nodes = list(graph.nodes_of(topology))
    ops = {node.name: node.op for node in nodes}
    readers = {given.removeprefix("^").partition(":")[0]: node.name for node in nodes for given in node.inputs}
    for name, reader in readers.items():
        if name not in ops:
            yield Fault(f"node {reader!r} reads {name!r}, which the graph does not have. Export the model again")
        elif ops[name] == "Const" and name not in weights:
            cause = f"node {reader!r} reads the constant {name!r}, which the manifest lacks"
            yield Fault(f"{cause}. Check that topology and weights are of one export", name)


def _repetition(parsed: Tfjs, group: Group) -> Finding:
    """Opening has compared only the ends of the copies."""
    source = parsed.reader.source
    file = source.label(group.files[-1])
    if not misfits.repeats_throughout(source.joined(group.files), group.copies):
        cause = f"group {group.number + 1} holds its weights {group.copies} times over, but the copies differ"
        return Finding("surplus-bytes", f"{cause}. Export the model again", file)
    cause = f"holds the weights {group.copies} times over, as early versions of TensorFlow.js saved them"
    return Note("repeated-weights", f"{cause}. They load; `tensorio repair` writes a copy with them once", file)
