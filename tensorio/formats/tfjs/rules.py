"""What makes TensorFlow.js 4.22 refuse or misread a model that parses."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

from tensorio.errors import Finding, Note
from tensorio.formats.tfjs import entries, graph, layers, misfits, shards
from tensorio.formats.tfjs.entries import Entry
from tensorio.formats.tfjs.groups import ShardSet
from tensorio.formats.tfjs.layers import Config, KerasLayer, Need
from tensorio.formats.tfjs.read import Tfjs

_KIND = "runtime-rule"
_WITH_WEIGHTS = """BatchNormalization Bidirectional Conv1D Conv2D Conv2DTranspose Conv3D Conv3DTranspose ConvLSTM2D
    ConvLSTM2DCell Dense DepthwiseConv2D Embedding GRU GRUCell LSTM LSTMCell LayerNormalization PReLU RNN
    SeparableConv2D SimpleRNN SimpleRNNCell StackedRNNCells TimeDistributed"""
_LAYERS = {*layers.WITHOUT_WEIGHTS, *layers.MODELS, *_WITH_WEIGHTS.split()}
_ONLY_IN_KERAS = (
    r"Lambda|TFOpLambda|SlicingOpLambda|TensorFlowOpLayer|KerasLayer|Normalization|GroupNormalization|UnitNormalization"
    r"|\w*Attention|EinsumDense|Subtract|Identity|TextVectorization|\w+Lookup|Random[A-Z]\w+|ActivityRegularization"
    r"|(?:\w*Conv\w*|Cropping|UpSampling|ZeroPadding|SpatialDropout|Global\w+Pooling)[123]D(?:Transpose)?"
)
_SETTINGS = {
    "activation": """elu gelu hardSigmoid linear logSoftmax mish relu relu6 selu sigmoid softmax softplus softsign
        swish tanh ELU LeakyReLU ReLU Softmax ThresholdedReLU""",
    "initializer": """Constant GlorotNormal GlorotUniform HeNormal HeUniform Identity LeCunNormal LeCunUniform Ones
        Orthogonal RandomNormal RandomUniform TruncatedNormal VarianceScaling Zeros""",
    "regularizer": "L1L2",
    "constraint": "MaxNorm MinMaxNorm NonNeg UnitNorm",
    "data_format": "channelsFirst channelsLast",
}
"""What TensorFlow.js has for each kind of setting, which is the end of its key."""
_DEFAULT_ALPHA = 0.3
"""The slope of a `LeakyReLU` that has no `alpha`."""
_AS_GRAPH = "Export the model as a graph model"
_KERAS_3 = "as Keras 3 writes it. Export with tf_keras, or as a graph model"


class _Breach(NamedTuple):
    cause: str
    tensor: str | None = None
    is_certain: bool = True
    """False if the application may have made up for it, as by registering a class."""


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


def _entry_faults(parsed: Tfjs) -> Iterator[_Breach]:
    listed = parsed.entries
    for entry in filter(entries.is_foreign, listed):  # which only `strict=False` has let through
        yield _Breach(str(entries.refusal(entry)), entry["name"])
    for name, count in Counter(entry["name"] for entry in listed).items():
        if count > 1:
            yield _Breach(
                f"{count} tensors are named {name!r}, and TensorFlow.js keeps the last", name, is_certain=False
            )


def _topology_faults(parsed: Tfjs) -> Iterator[_Breach]:
    topology = parsed.topology
    if graph.is_graph(topology):
        yield from _graph_faults(topology, {entry["name"] for entry in parsed.entries})
    elif model := layers.model_in(topology):
        version = topology.get("keras_version") if isinstance(topology, dict) else None
        yield from _keras_faults(model, parsed.entries, str(version))
    elif topology is not None:
        cause = "the topology lists neither layers nor nodes, so only the weights can be loaded"
        yield _Breach(cause, is_certain=False)


def _graph_faults(topology: Config, weights: set[str]) -> Iterator[_Breach]:
    if topology.get("versions") is None:
        yield _Breach("the topology has no 'versions', which TensorFlow.js needs. Add it as an empty object")
    nodes = list(graph.nodes_of(topology))
    ops = {node.name: node.op for node in nodes}
    consumers = {given.removeprefix("^").partition(":")[0]: node.name for node in nodes for given in node.inputs}
    for name, consumer in consumers.items():
        if name not in ops:
            yield _Breach(f"node {consumer!r} reads {name!r}, which the graph does not have. Export the model again")
        elif ops[name] == "Const" and name not in weights:
            cause = f"node {consumer!r} reads the constant {name!r}, which the manifest lacks"
            yield _Breach(f"{cause}. Check that topology and weights are of one export", name)


def _repetition(parsed: Tfjs, group: ShardSet) -> Finding:
    """Opening has compared only the ends of the copies."""
    source = parsed.reader.source
    file = source.label(group.files[-1])
    if not misfits.repeats_throughout(source.joined(group.files), group.copies):
        cause = f"group {group.number + 1} holds its weights {group.copies} times over, but the copies differ"
        return Finding("surplus-bytes", f"{cause}. Export the model again", file)
    cause = f"holds the weights {group.copies} times over, as early versions of TensorFlow.js saved them"
    return Note("repeated-weights", f"{cause}. They load; `tensorio repair` writes a copy with them once", file)


def _keras_faults(model: Config, entries: list[Entry], keras_version: str) -> Iterator[_Breach]:
    """What `tf.loadLayersModel` refuses or misreads in a topology, and in the weights that it is given for one."""
    listed = layers.layers_of(model)
    for layer in listed:
        for cause, is_certain in _layer_faults(layer, layer.kind, layer.config, keras_version.startswith("3.")):
            yield _Breach(f"layer {layer.name!r} {cause}", is_certain=is_certain)
    for stated in (model, *(layer.stated for layer in listed if layer.kind in layers.MODELS)):
        yield from map(_Breach, _wiring_faults(stated))
    if entries:  # without any, the layers get random weights, as for training
        yield from _weight_faults(listed, of_the_model(entries))


def of_the_model(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.get("group") != "optimizer"]


def _layer_faults(layer: KerasLayer, kind: str, config: Config, is_keras_3: bool) -> Iterator[tuple[str, bool]]:
    module = str(layer.stated.get("module"))
    if module.startswith("keras.src.ops") and kind in _LAYERS and config is layer.config:
        yield f"is an operation of `keras.ops`, which TensorFlow.js takes for the layer {kind}. {_AS_GRAPH}", True
        return
    if kind not in _LAYERS:
        is_keras = re.fullmatch(_ONLY_IN_KERAS, kind) or module.startswith("keras")
        advice = _AS_GRAPH if is_keras else "The application must register it"
        yield f"is of the class {kind!r}, which TensorFlow.js lacks. {advice}", bool(is_keras)
        return
    if kind == "InputLayer" and not _has_input_shape(config):
        stated = f"has 'batch_shape', {_KERAS_3}" if "batch_shape" in config else "has no shape"
        yield f"needs 'batch_input_shape' for TensorFlow.js, but {stated}", True
    for key, value in config.items():
        if _is_unknown(key, value) and not (key == "activity_regularizer" and "recurrent_initializer" in config):
            name = value.get("class_name") if isinstance(value, dict) else value
            yield f"has the {key} {name!r:.60}, which TensorFlow.js lacks. {_AS_GRAPH}", True
        if _is_misread(kind, config, key, is_keras_3):
            yield f"has {key} {value!r}, which TensorFlow.js does not follow. {_AS_GRAPH}", True
    if kind == "Resizing" or (kind == "UpSampling2D" and config.get("interpolation") == "bilinear"):
        yield "samples other points in TensorFlow.js than in Keras, so a model trained there computes otherwise", False
    match config.get("layer") or config.get("cell") or config.get("activation"):
        case {"class_name": str(inner), "config": dict(settings)} if config is layer.config:
            yield from _layer_faults(layer, inner, settings, is_keras_3)


def _has_input_shape(config: Config) -> bool:
    keys = ("batch_input_shape", "input_shape", "batchInputShape", "inputShape")
    return any(config.get(key) is not None for key in keys)


def _is_unknown(key: str, value: object) -> bool:
    """Whether a setting is one of a fixed choice, and TensorFlow.js lacks what it names."""
    kind = key if key in _SETTINGS else key.rpartition("_")[2]
    if kind not in _SETTINGS or value is None:
        return False
    match value:
        case {"class_name": str(name), "config": dict()}:
            return name not in _SETTINGS[kind].split()
        case str() if kind == "activation":
            return re.sub(r"_+(\w|$)", lambda match: match[1].upper(), value) not in _SETTINGS[kind].split()
        case str():  # a short form, such as `glorot_uniform`
            return value.replace("_", "").lower() not in _SETTINGS[kind].lower().split()
    return True


def _is_misread(kind: str, config: Config, key: str, is_keras_3: bool) -> bool:
    """Whether TensorFlow.js refuses a setting, or ignores it and so computes something else than Keras."""
    match key, config[key]:
        case "reset_after" | "keepdims", True:
            return True
        case "padding", str(mode):
            return mode not in ("same", "valid")
        case "interpolation", str(mode):
            return mode not in ("nearest", "bilinear")
        case "alpha", int() | float() as alpha if kind == "ELU":
            return alpha != 1
        case "axis", int(axis) if kind == "Softmax":
            return axis < -1
        case "groups", int(groups):
            return groups > 1
        case "dilation_rate", list(rates) if kind.startswith("Depthwise") or kind.endswith("Transpose"):
            return any(rate != 1 for rate in rates)
        case "output_padding", int() | list() as extra if config.get("padding") == "valid":
            return any(extra) if isinstance(extra, list) else extra != 0
        case "negative_slope" | "threshold", value if kind == "ReLU":
            return bool(value)
        case "negative_slope", slope if kind == "LeakyReLU":
            return bool(slope != _DEFAULT_ALPHA)
        case "activation" | "recurrent_activation", "hard_sigmoid":  # Keras 3 changed its slope
            return is_keras_3
    return False


def _wiring_faults(model: Config) -> Iterator[str]:
    """Of one model, without those nested in it."""
    config = model["config"]
    listed = layers.listed_in(model) or []
    own = list(filter(_is_layer, listed))
    if len(own) < len(listed):
        yield "a layer of the topology lacks its 'class_name' or its 'config'. Export the model again"
    if model["class_name"] == "Sequential":
        kind, first = (own[0]["class_name"], own[0]["config"]) if own else ("", {})
        needs_shape = kind in _LAYERS - {"InputLayer", "Embedding", *layers.MODELS} and isinstance(first, dict)
        if needs_shape and not _has_input_shape(first):
            yield f"the first layer, {first.get('name')!r}, has no 'batch_input_shape', which TensorFlow.js needs"
        return
    if not isinstance(config, dict):
        return
    kinds = {str(stated.get("name")): stated["class_name"] for stated in own}
    nodes = [stated.get("inbound_nodes") for stated in own]
    ends = [config.get("input_layers"), config.get("output_layers")]
    if any(isinstance(node, dict) for listed in nodes if isinstance(listed, list) for node in listed):
        yield f"TensorFlow.js needs 'inbound_nodes' as lists, not with 'args' {_KERAS_3}"
    if not all(isinstance(end, list) and all(isinstance(item, list) for item in end) for end in ends):
        yield "TensorFlow.js needs 'input_layers' and 'output_layers' as lists of lists. Export with tf_keras"
    for name, call in dict.fromkeys(layers.references([nodes, ends])):
        if name not in kinds:
            yield f"the topology reads the layer {name!r}, which it does not have. Export the model again"
        elif kinds[name] in layers.MODELS and call == 0:
            yield f"the nested model {name!r} is not connected for TensorFlow.js, {_KERAS_3}"


def _is_layer(stated: object) -> TypeGuard[Config]:
    match stated:
        case {"class_name": str(), "config": dict() | list()}:
            return True
    return False


def slot_name(name: str, slots: dict[str, Need]) -> str:
    """The name under which TensorFlow.js looks a weight up: its own, or else that less its last step but one."""
    steps = name.split("/")
    return name if name in slots else "/".join([*steps[:-2], steps[-1]])


def _weight_faults(listed: list[KerasLayer], entries: list[Entry]) -> Iterator[_Breach]:
    named = list(layers.slots_of(listed))
    slots = dict(named)
    if entries and re.match(r"\d", entries[0]["name"].rpartition("/")[2]):
        return  # such weights are matched by their order within each layer
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            yield _Breach(
                f"{count} layers have a weight {name!r}, which TensorFlow.js refuses. Give them distinct names"
            )
    # A class that we do not know may have any weights.
    unknown = tuple(f"{layer.name}/" for layer in listed if not layers.has_known_weights(layer))
    unset, strays = dict(slots), []
    for name, entry in {entry["name"]: entry for entry in entries}.items():
        if slot := unset.pop(slot_name(name, slots), None):
            yield from _misfits(entry, slot)
        elif not name.startswith(unknown):
            strays.append(name)
    if strays:
        cause = f"TensorFlow.js finds no layer for the {_listing('tensor', strays)}"
        wanted = f", and no tensor for the {_listing('weight', list(unset))}" if unset else ""
        yield _Breach(
            f"{cause}{wanted}. Check that topology and weights are of one export", strays[0], not unknown or bool(unset)
        )
    elif unset:
        cause = f"the manifest lacks the {_listing('weight', list(unset))}, which TensorFlow.js needs"
        yield _Breach(f"{cause}. Export the model again", next(iter(unset)))


def _misfits(entry: Entry, slot: Need) -> Iterator[_Breach]:
    name, shape, needed = entry["name"], entry["shape"], slot.shape
    if entry["dtype"] in ("int32", "bool", "complex64", "string"):
        yield _Breach(f"tensor {name!r} is {entry['dtype']}, but layer {slot.layer.name!r} needs float32", name)
    if needed is None:
        return
    if len(shape) != len(needed) or any(type(b) is int and a != b for a, b in zip(shape, needed, strict=True)):
        spelled = ", ".join(str(size) if type(size) is int else "?" for size in needed)
        cause = f"tensor {name!r} has the shape {shape}, but layer {slot.layer.name!r} needs [{spelled}]"
        yield _Breach(f"{cause}. Check that topology and weights are of one export", name)


def _listing(noun: str, names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"{noun}{'s' if len(names) > 1 else ''} {', '.join(map(repr, names[:3]))}{more}"
