"""Repairing a TensorFlow.js model."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired, build, parse
from tensorio.adapter.parsed import Changes
from tensorio.adapter.registry import AnyFormat
from tensorio.formats.tfjs import encoding, entries, graph, groups, layers, misfits, rules, shards, write
from tensorio.formats.tfjs.entries import Entry
from tensorio.formats.tfjs.layers import Config
from tensorio.formats.tfjs.read import Tfjs
from tensorio.model import counted
from tensorio.schemas import tfjs


def repaired(format: AnyFormat, name: str, original: Tfjs) -> Repaired:
    # The repairs are made in a second reading, which leaves the caller's as it is.
    parsed = _read_again(format, original, {})
    actions = list(_order_shards(parsed))
    if actions:
        parsed = _read_again(format, parsed, {parsed.files[0]: bytes(build(tfjs.File, parsed.container))})
    actions += [*_repair_topology(parsed), *_surplus_dropped(parsed)]
    if shards.first_misread([size for group in parsed.groups for size in group.sizes], parsed.tensors):
        actions.append("cut the last shards anew, so that TensorFlow.js finds every tensor")
    if foreign := list(filter(entries.is_foreign, parsed.entries)):
        actions.append(f"gave {counted(len(foreign), 'tensor')} a type that TensorFlow.js loads, with the same values")
    for entry in foreign:
        entry.pop("quantization", None)
    tensors, trimmed = encoding.stored(parsed.tensors), [group.without_surplus() for group in parsed.groups]
    taken = set() if Changes(tensors, base=parsed).keeps_names(name) else set(parsed.files)
    return Repaired(write.rewritten(name, parsed, parsed.keys, trimmed, tensors, None, taken), actions)


def _read_again(format: AnyFormat, parsed: Tfjs, changed: dict[str, bytes]) -> Tfjs:
    options = {"name": parsed.prefix.removeprefix(tfjs.STORAGE_PREFIX)[:-1] or None}
    again: Tfjs = parse(format, parsed.reader.source.variant(changed), strict=False, options=options)
    return again


def _order_shards(parsed: Tfjs) -> Iterator[str]:
    for group in parsed.groups:
        if misfits.disorder(group.files):
            group.stated["paths"].sort(key=misfits.numbers_in)
            yield f"listed the shards of group {group.number + 1} in the order of their numbers"


def _surplus_dropped(parsed: Tfjs) -> Iterator[str]:
    """What dropping each group's surplus amounts to. Surplus that discredits the weights is refused."""
    for group in parsed.groups:
        extra = len(group.surplus)
        if group.copies > 1 and misfits.repeats_throughout(parsed.reader.source.joined(group.files), group.copies):
            yield f"kept one of {group.copies} copies of the weights"
        elif extra and extra <= group.sizes[-1] and misfits.odd_shard(group.sizes, True) is None:
            own = [tensor for tensor in parsed.tensors if tensor.file in group.files]
            yield padding.dropped(group.surplus, f"after the last tensor of group {group.number + 1}", own)
        elif extra:
            raise groups.too_long(parsed.reader, group)


def _repair_topology(parsed: Tfjs) -> Iterator[str]:
    topology = parsed.topology
    if graph.is_graph(topology) and topology.get("versions") is None:
        topology["versions"] = {}
        yield "gave the graph an empty 'versions'"
    if model := layers.model_in(topology):
        before, listed = json.dumps(model), layers.layers_of(model)
        for layer in listed:
            _respell_settings(layer.kind, layer.config)
        for stated in (model, *(layer.stated for layer in listed)):
            _respell_wiring(stated)
        if json.dumps(model) != before:
            yield "spelled the topology as TensorFlow.js reads it"
        if renamed := _rename_weights(layers.layers_of(model), rules.of_the_model(parsed.entries)):
            yield f"gave {counted(renamed, 'tensor')} the name that TensorFlow.js looks for"


def _respell_settings(kind: str, config: Config) -> None:
    """Settings that mean the same to Keras and to TensorFlow.js under other names."""
    match kind, config:
        case "InputLayer", {"batch_shape": _}:
            config.setdefault("batch_input_shape", config.pop("batch_shape"))
        case "LeakyReLU", {"negative_slope": _}:
            config["alpha"] = config.pop("negative_slope")
    for key, value in config.items():
        match key.rpartition("_")[2], value:
            case "activation", "silu":
                config[key] = "swish"
            case "initializer", {"class_name": "LecunNormal" | "LecunUniform" as name}:
                value["class_name"] = name.replace("Lecun", "LeCun")
            case "regularizer", {"class_name": "L1" | "L2", "config": dict(factors)}:
                config[key] = {"class_name": "L1L2", "config": {"l1": 0, "l2": 0} | factors}
            case "layer" | "cell" | "activation", {"class_name": str(inner), "config": dict(settings)}:
                _respell_settings(inner, settings)


def _respell_wiring(stated: Config) -> None:
    """Keras 3 notes the arguments of each call, and leaves a list of one input or output unnested."""
    if isinstance(nodes := stated.get("inbound_nodes"), list):
        nodes[:] = map(_listed_inputs, nodes)
    for key in ("input_layers", "output_layers") if isinstance(stated["config"], dict) else ():
        match stated["config"].get(key):
            case [str(), int(), int()] as only:
                stated["config"][key] = [only]


def _listed_inputs(node: object) -> object:
    """A call as Keras 2 has it, if its arguments are only tensors and switches that are off. Any other is left."""
    match node:
        case {"args": [tensors], "kwargs": dict(keywords)} if not any(keywords.values()):
            inputs: list[list[object]] = []
            for tensor in tensors if isinstance(tensors, list) else [tensors]:
                match tensor:
                    case {"config": {"keras_history": list(origin)}}:
                        inputs.append([*origin, {}])
                    case _:
                        return node
            return inputs
    return node


def _rename_weights(listed: list[layers.KerasLayer], weights: list[Entry]) -> int:
    """Rename the weights that TensorFlow.js finds no layer for, where their names tell of one that has no other."""
    slots = dict(layers.slots_of(listed))
    meant = {weight: name for weight, (name, _) in layers.owners(listed, [entry["name"] for entry in weights]).items()}
    claims = Counter(meant.values())
    strays = [entry for entry in weights if rules.slot_name(entry["name"], slots) not in slots]
    unambiguous = [entry for entry in strays if claims[meant.get(entry["name"], "")] == 1]
    for entry in unambiguous:
        entry["name"] = meant[entry["name"]]
    return len(unambiguous)
