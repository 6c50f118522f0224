"""A layers model's topology, a Keras configuration: its layers, and the weights that TensorFlow.js gives each."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorio.tensor import Role

Config: TypeAlias = dict[str, Any]
Weights: TypeAlias = dict[str, tuple[Role | None, Sequence[object] | None]]
"""The role and the shape of each weight of a layer, by the last step of its name."""

_SPACE = {1: ("kw",), 2: ("kh", "kw"), 3: ("kd", "kh", "kw")}
CONV = {rank: Role("conv", (*axes, "in", "out")) for rank, axes in _SPACE.items()}
TRANSPOSED = {rank: Role("transposed", (*axes, "out", "in")) for rank, axes in _SPACE.items()}
DEPTHWISE = {rank: Role("depthwise", (*axes, "in", "multiplier")) for rank, axes in _SPACE.items()}
DENSE, BIAS, CHANNELS = Role("dense", ("in", "out")), Role("other", ("out",)), Role("other", ("channel",))
_EMBEDDING = Role("other", ("token", "feature"))
_GATES = {"LSTM": "ifgo", "GRU": "zrn", "SimpleRNN": "h"}

MODELS = ("Sequential", "Functional", "Model")
_PLAIN_LAYERS = """Activation Add AlphaDropout Average AveragePooling1D AveragePooling2D AveragePooling3D CenterCrop
    CategoryEncoding Concatenate Cropping2D Dot Dropout ELU Flatten GaussianDropout GaussianNoise GlobalAveragePooling1D
    GlobalAveragePooling2D GlobalMaxPooling1D GlobalMaxPooling2D InputLayer LeakyReLU Masking MaxPooling1D MaxPooling2D
    MaxPooling3D Maximum Minimum Multiply Permute RandomWidth ReLU RepeatVector Rescaling Reshape Resizing Softmax
    SpatialDropout1D ThresholdedReLU UpSampling2D ZeroPadding2D"""
WITHOUT_WEIGHTS = frozenset(_PLAIN_LAYERS.split())
"""The classes of layer in TensorFlow.js 4.22 that have no weights."""
_MOST_NESTED = 32
_KEEP_CHANNELS = re.compile(
    r"InputLayer|Activation|\w*Dropout\w*|\w*(ELU|ReLU)|Softmax|(Batch|Layer)Normalization|\w+Pooling\dD"
    r"|(ZeroPadding|UpSampling|Cropping)\dD|Rescaling"
)


class KerasLayer(NamedTuple):
    name: str
    kind: str
    config: Config
    inputs: list[str]
    """The layers that it reads. A nested model comes after its own layers, and reads the last of them."""
    stated: Config
    """The object that holds `class_name` and `config`."""


class Need(NamedTuple):
    """A weight that a layer needs."""

    layer: KerasLayer
    role: Role | None
    shape: Sequence[object] | None
    """A dimension is None if the topology does not plainly state it, and the whole shape if not even the rank."""


def model_in(topology: object) -> Config | None:
    """The Keras model of a topology, if it is one that lists its layers."""
    match topology:
        case {"model_config": dict(inner)}:
            topology = inner
    return topology if isinstance(topology, dict) and listed_in(topology) is not None else None


def listed_in(model: object) -> list[object] | None:
    match model:
        case {"class_name": str(), "config": {"layers": list(layers)} | list(layers)}:
            return layers
    return None


def layers_of(model: Config, inputs: Sequence[str] = (), depth: int = 0) -> list[KerasLayer]:
    """The layers in the order that they are listed, those of nested models included. Anything else is passed over."""
    found: list[KerasLayer] = []
    for item in listed_in(model) or ():
        match item:
            case dict({"class_name": str(kind), "config": dict() | list() as config}) as stated:
                config = config if isinstance(config, dict) else {}
                if model["class_name"] == "Sequential":
                    read = [found[-1].name] if found else list(inputs)
                else:
                    read = [name for name, _ in references(stated.get("inbound_nodes"))] or list(inputs)
                if depth < _MOST_NESTED and (inner := layers_of(stated, read, depth + 1)):
                    found += inner
                    read = [name for name, _ in references(config.get("output_layers"))] or [inner[-1].name]
                found.append(KerasLayer(str(config.get("name", "")), kind, config, read, stated))
    return found


def references(nodes: object) -> Iterator[tuple[str, int]]:
    """Each `[layer, call, output]` in `inbound_nodes` or the like, as Keras 2 or 3 nests it, less the output."""
    pending = [nodes]
    while pending:
        match pending.pop():
            case [str(name), int(call), int(), *_]:
                yield name, call
            case list(items):
                pending += reversed(items)
            case dict(members):
                pending += reversed(members.values())


def slots_of(layers: list[KerasLayer]) -> Iterator[tuple[str, Need]]:
    """The weights of the layers that `has_known_weights`, under the names that TensorFlow.js looks for."""
    channels: dict[str, object] = {}
    for layer in layers:
        given = _input_channels(layer, channels)
        for scope, kind, config in _parts(layer):
            for part, (role, shape) in (_weights(kind, config, given) or {}).items():
                yield f"{scope}/{part}", Need(layer, role, shape)
        is_kept = _KEEP_CHANNELS.fullmatch(layer.kind) or layer.kind in MODELS
        produced = layer.config.get("units", layer.config.get("filters")) if _weights(*layer[1:3], None) else None
        channels[layer.name] = (given if is_kept else produced) if _channels_last(layer.config) else None


def has_known_weights(layer: KerasLayer) -> bool:
    return all(_weights(kind, config, None) is not None for _, kind, config in _parts(layer))


def _channels_last(config: Config) -> bool:
    return config.get("data_format") != "channels_first"


def _input_channels(layer: KerasLayer, channels: dict[str, object]) -> object:
    """The size of the last axis of a layer's input, if that follows from the layers before it."""
    if not _channels_last(layer.config):
        return None
    match layer.config:
        case {"batch_input_shape": [_, *_, last]} if layer.kind == "InputLayer" or not layer.inputs:
            return last
    return channels.get(layer.inputs[0]) if len(layer.inputs) == 1 else None


def _parts(layer: KerasLayer) -> list[tuple[str, str, Config]]:
    """The scope, class and configuration of what holds a layer's weights: the layer itself, or what it wraps."""
    match layer.kind, layer.config.get("layer", layer.config.get("cell")):
        case "Bidirectional", {"class_name": str(kind), "config": {"name": str(name)} as config}:
            return [(f"{layer.name}/{way}_{name}", kind, config) for way in ("forward", "backward")]
        case "TimeDistributed" | "RNN", {"class_name": str(kind), "config": dict(config)}:
            return [(layer.name, kind.removesuffix("Cell"), config)]
    return [(layer.name, layer.kind, layer.config)]


def _weights(kind: str, config: Config, channels: object) -> Weights | None:
    """None for a class whose weights are not known. `channels` is the size of its input's last axis."""
    out = config.get("units", config.get("filters"))
    weights: Weights
    bias: tuple[Role, Sequence[object]] = BIAS, [out]
    if kind == "Dense":
        weights = {"kernel": (DENSE, [channels, out])}
    elif match := re.fullmatch(r"(|Depthwise|Separable)Conv([123])D(|Transpose)", kind):
        weights = _kernels(match[1] or match[3], int(match[2]), config, channels)
    elif gates := _GATES.get(kind):
        width = out * len(gates) if isinstance(out, int) else None
        matrix = Role("recurrent", ("in", "gates"), gates=gates)
        weights = {"kernel": (matrix, [channels, width]), "recurrent_kernel": (matrix, [out, width])}
        bias = Role("recurrent", ("gates",), gates=gates), [width]
        if config.get("reset_after"):
            bias = Role("recurrent", ("gates", "out"), gates=gates * 2), [2, width]
    elif kind == "Embedding":
        return {"embeddings": (_EMBEDDING, [config.get("input_dim"), config.get("output_dim")])}
    elif kind in ("BatchNormalization", "LayerNormalization"):
        parts = [part for part, key in (("gamma", "scale"), ("beta", "center")) if config.get(key) is not False]
        parts += ["moving_mean", "moving_variance"] if kind == "BatchNormalization" else []
        return dict.fromkeys(parts, (CHANNELS, [channels] if config.get("axis", -1) in (-1, [-1]) else None))
    elif kind == "PReLU":
        return {"alpha": (None, None)}
    else:
        return {} if kind in WITHOUT_WEIGHTS or kind in MODELS else None
    return weights if config.get("use_bias") is False else weights | {"bias": bias}


def _kernels(variant: str, rank: int, config: Config, channels: object) -> Weights:
    size, out, groups = config.get("kernel_size"), config.get("filters"), config.get("groups")
    window = size if isinstance(size, list) and len(size) == rank else [None] * rank
    depthwise = DEPTHWISE[rank], [*window, channels, config.get("depth_multiplier")]
    if variant == "Depthwise":
        return {"depthwise_kernel": depthwise}
    if variant == "Separable":
        return {"depthwise_kernel": depthwise, "pointwise_kernel": (CONV[rank], [*[1] * rank, None, out])}
    if variant == "Transpose":
        return {"kernel": (TRANSPOSED[rank], [*window, out, channels])}
    if type(groups) is int and groups > 1:
        return {"kernel": (CONV[rank]._replace(groups=groups), [*window, None, out])}
    return {"kernel": (CONV[rank], [*window, channels, out])}


def owners(layers: list[KerasLayer], weights: Collection[str]) -> dict[str, tuple[str, Need]]:
    """The slot that each weight is meant for, and its name, where the weight's own name tells of exactly one.

    Keras may put the names of models before the layer's, and that of a cell or a wrapped layer after it.
    """
    slots, uses = defaultdict(list), Counter(layer.name for layer in layers)
    for name, slot in slots_of(layers):
        slots[name].append((name, slot))
        # Keras 3 calls a depthwise kernel `kernel`, and has the direction in the name of a wrapped layer already.
        other = re.sub(r"/(forward|backward)_forward_", r"/\1_", name)
        other = other.replace("/depthwise_kernel", "/kernel") if slot.layer.kind.startswith("Depthwise") else other
        if other != name:
            slots[other].append((name, slot))
    most_steps = max((name.count("/") for name in slots), default=0) + 1
    found = {}
    for weight in weights:
        *path, part = weight.removesuffix(":0").split("/")[-most_steps - 1 :]
        scopes = [steps[start:] for steps in (path, path[:-1]) for start in range(len(steps))]
        matches = next(filter(None, (slots.get("/".join([*scope, part])) for scope in scopes)), [])
        if len(matches) == 1 and uses[matches[0][1].layer.name] == 1:
            found[weight] = matches[0]
    return found
