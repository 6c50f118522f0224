"""Whole models for the fuzzer: layers from the table of layouts, and all else from the schemas."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensorio import codecs
from tensorio.adapter.format import Example, build
from tensorio.codecs import Array
from tensorio.compiler import compile
from tensorio.formats.ncnn import names, samples, write
from tensorio.formats.ncnn.layers import Layer, Record, Value, binary_file, text_file
from tensorio.formats.ncnn.plan import Plan, Planned, Slot
from tensorio.schemas import fields, ncnn

_ALPHABET = "abdeghlmptz01_./:=<é"
_LEAKY_RELU = 2
_MOST = ncnn.params.MAX_TEXT
# Once per row, so that the layers with the most cases come up the most.
_TYPES = [type for type, layout in ncnn.LAYOUTS.items() for _ in layout.blobs]
_RUNNABLE = [type for type in _TYPES if type not in samples.CANNOT_RUN and type != "MemoryData"]

_Unnamed = tuple[str, dict[int, Value]]
"""A layer's type and params."""


def example(draw: fields.Draw) -> Example:
    suffix = draw.variant("entry", [names.TEXT, names.BINARY])
    unnamed = list(_runnable(draw) if draw.runnable else _loadable(draw))
    # The last layer with weights is a plain one, so its values show whether a loader found all the blobs before it.
    if not draw.runnable and draw.integer(0, 7) == 7:  # only a model without raw blobs can do without float32
        unnamed = [layer for layer in unnamed if _is_all_tagged(*layer)] + [("MemoryData", {0: draw.size(), 21: 0})]
    else:
        unnamed.append(("Bias", {0: 1 if draw.runnable else draw.size()}))
    spelling = None
    if not draw.runnable and draw.boolean():  # a layer that takes any params
        spelling = draw.value(ncnn.Layer)["params"]
        type = draw.choice(["Noop", "my.Custom"] if draw.unusual else ["Noop"])
        unnamed.append((type, dict(ncnn.params.PairParser().pairs(spelling))))
    layers: list[Layer] = []
    for (type, params), edge in zip(unnamed, draw.names(len(unnamed), _ALPHABET, _MOST), strict=True):
        inputs = layers[-1].outputs if layers and type != "MemoryData" else ()
        layers.append(Layer(type, draw.text(_ALPHABET, 1, _MOST), inputs, [edge], params))
    if suffix == names.BINARY:
        schema, file = (
            ncnn.BinaryFile,
            _drawn_around(draw, ncnn.BinaryFile, ncnn.BinaryLayer, binary_file(layers)),
        )
    else:
        schema, file = ncnn.File, text_file(layers)
        if spelling is not None:
            file["layers"][-1]["params"] = spelling
        file = _respaced(draw, file) if draw.boolean() else file
    data = bytes(build(schema, file))
    plan = Plan.of(compile(schema).parse(data), ncnn.LAYOUTS)
    drawn = [_blob(draw, slot, layer) for layer in plan.layers for slot in layer.step.slots]
    weights = build(ncnn.Weights, {"blobs": [blob for blob, _ in drawn]}, slots=plan.slots)
    tensors = {key: array for key, (_, array) in zip(plan.names, drawn, strict=True)}
    return Example({"model" + suffix: data, "model.bin": bytes(weights)}, tensors)


def _loadable(draw: fields.Draw) -> Iterator[_Unnamed]:
    yield "Input", {}
    for _ in range(draw.count(least=1)):
        type = draw.choice(_TYPES)
        yield type, _params(draw, type)


def _is_all_tagged(type: str, params: ncnn.notation.Values) -> bool:
    return type not in ncnn.LAYOUTS or all(slot.tagged for slot in ncnn.LAYOUTS[type].slots(params))


def _runnable(draw: fields.Draw) -> Iterator[_Unnamed]:
    """A chain in which each drawn layer is handed the shape that it needs. The `Input` states its own."""
    yield "Input", _sizes([2, 3, 4])
    for _ in range(draw.count(least=1)):
        type = draw.choice(_RUNNABLE)
        params = _params(draw, type)
        yield from _resized(ncnn.LAYOUTS[type].value(f"({samples.SAMPLES[type].input},)", params))
        yield type, params
    yield from _resized([1, 2, 2])


def _resized(shape: Sequence[int]) -> Iterator[_Unnamed]:
    """Layers that make any result into one of this shape, by averaging it as a single row."""
    yield "Reshape", {0: -1, 1: 1}
    yield "Pooling1D", {0: 1, 7: 1, 8: math.prod(shape)}
    yield "Reshape", _sizes(shape)


def _sizes(shape: Sequence[int]) -> dict[int, Value]:
    """The params `w`, `h`, `d` and `c`."""
    return dict(zip([0, 1, 11, 2] if len(shape) == 4 else [0, 1, 2], reversed(shape), strict=False))


def _params(draw: fields.Draw, type: str) -> dict[int, Value]:
    """Sizes from 1 to 3 and flags of 0 or 1, unless the type has samples. Defaults are sometimes left out."""
    layout, sample = ncnn.LAYOUTS[type], samples.SAMPLES[type]
    ids = {param.name: id for id, param in ncnn.types.params_of(type).items()}
    sizes = ncnn.notation.names_in(" ".join([layout.terms, *(blob.shape + " " + blob.groups for blob in layout.blobs)]))
    flags = ncnn.notation.names_in(" ".join(blob.when for blob in layout.blobs))
    used = {name: id for name, id in ids.items() if name in sizes or name in flags}
    params: dict[int, Value] = {
        id: draw.integer(1, 3) if name in sizes else draw.integer(0, 1) for name, id in used.items()
    }
    choices = ncnn.notation.definitions(sample.choices)
    if draw.runnable:
        choices |= ncnn.notation.definitions(sample.to_run)
    for name, options in choices.items():
        if name in ids:
            params[ids[name]] = int(draw.choice(layout.value(f"({options},)", params)))
    for name, id in used.items():
        others = {key: value for key, value in params.items() if key != id}
        if id and layout.value(name, others) == params[id] and draw.boolean():
            params = others
    return params | _floats(draw, type) if draw.boolean() else params


def _floats(draw: fields.Draw, type: str) -> dict[int, Value]:
    """Params that no blob depends on: an epsilon or the like, and a leaky ReLU with its slope."""
    params: dict[int, Value] = {}
    for id, param in ncnn.types.params_of(type).items():
        if param.name == "activation_type":
            params[id] = _LEAKY_RELU
        elif param.kind in ("float", "floats"):
            value = draw.real(finite=True)
            params[id] = value if param.kind == "float" else (value,)
    return params


def _drawn_around(draw: fields.Draw, schema: fields.Schema, layer_schema: fields.Schema, file: Record) -> Record:
    """A graph with these fields, and drawn ones wherever it has none."""
    layers = [draw.value(layer_schema, layer) for layer in file["layers"]]
    drawn: Record = draw.value(schema, file | {"layers": layers})
    return drawn


def _respaced(draw: fields.Draw, file: Record) -> Record:
    """The same text graph with drawn white space."""
    layers = [{key: value for key, value in it.items() if not key.startswith("after_")} for it in file["layers"]]
    counts = {key: file[key] for key in ("layer_count", "edge_count")}
    lead = {} if draw.unusual else {"lead": b""}
    return _drawn_around(draw, ncnn.File, ncnn.Layer, counts | lead | {"layers": layers})


def _blob(draw: fields.Draw, slot: Slot, layer: Planned) -> tuple[Record, Array]:
    dtypes = write.storable(slot, layer)
    dtype = draw.variant("dtype", [*dtypes, "codebook"] if slot.tagged else dtypes)
    tag = codebook = None
    if dtype == "codebook":
        table, stored = draw.array("float32", [256], finite=draw.runnable), draw.array("uint8", slot.shape)
        tag, codebook, array = ncnn.weights.CODEBOOK_TAG, codecs.bytes_of(table), table[stored]
    else:
        is_scale = slot.blob.scales_results or slot.blob.member.endswith(("_scale", "_scales"))
        stored = array = draw.array(dtype, slot.shape, finite=draw.runnable or is_scale)
        if slot.tagged:
            tag = draw.choice([tag for tag, name in ncnn.weights.DTYPES.items() if name == dtype])
    given = {"tag": tag, "codebook": codebook, "data": codecs.bytes_of(stored)}
    blobs = {f"blobs.{key}": value for key, value in given.items()} | {"blobs.padding": draw.binary(-stored.nbytes % 4)}
    return draw.value(ncnn.Weights, blobs, slots=[slot])["blobs"][0], array
