"""Whole models for the fuzzer: layers from the table of layouts, spelling from the schemas."""

from __future__ import annotations

from typing import Any

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.formats.ncnn import blobs, graph
from tensorio.formats.ncnn.graph import Layer
from tensorio.formats.ncnn.plan import Plan
from tensorio.model import Example, build
from tensorio.schemas import fields, ncnn

_ALPHABET = "abdeghlmptz01_./:=<é"
# Once per row, so that the layers with the most cases come up the most.
_TYPES = [type for type, layout in ncnn.LAYOUTS.items() for _ in layout.blobs]


def example(draw: fields.Draw) -> Example:
    types = ["Input", *[draw.choice(_TYPES) for _ in range(draw.integer(1, 6))], "Bias"]
    if draw.boolean():
        types.append(draw.choice(["Noop", "my.Custom"] if draw.unusual else ["Noop"]))
    layers: list[Layer] = []
    spelling = draw.value(ncnn.Layer)["params"]  # for the last layer, which takes any params
    for type, edge in zip(types, draw.names(len(types), _ALPHABET), strict=True):
        params: dict[int, Any] = _params(draw, ncnn.LAYOUTS[type]) if type in ncnn.LAYOUTS else {}
        if layers and type not in ncnn.LAYOUTS:
            params = dict(ncnn.params.Reader().pairs(spelling))
        inputs = layers[-1].outputs if layers and type != "MemoryData" else ()
        layers.append(Layer(type, draw.text(_ALPHABET, 1, 6), inputs, [edge], params))
    if draw.boolean():
        name, schema, file = "model.param.bin", ncnn.BinaryFile, graph.binary_file(layers)
    else:
        name, schema, file = "model.param", ncnn.File, graph.text_file(layers)
        if types[-1] not in ncnn.LAYOUTS:
            file["layers"][-1]["params"] = spelling
        file = _respaced(draw, file) if draw.boolean() else file
    data = bytes(build(schema, file))
    plan = Plan(schema.parse(data), ncnn.LAYOUTS)
    drawn = [_blob(draw, slot, it.members) for it in plan.layers() for _, slot in it.members.values()]
    weights = build(ncnn.Weights, {"blobs": [stored for stored, _ in drawn]}, slots=plan.slots)
    tensors = {key: array for key, (_, array) in zip(plan.names, drawn, strict=True)}
    return Example({name: data, "model.bin": bytes(weights)}, tensors)


def _params(draw: fields.Draw, layout: ncnn.notation.Layout) -> dict[int, int]:
    """Sizes from 1 to 3 and flags of 0 or 1, unless the layout has samples. Defaults are sometimes left out."""
    sizes = ncnn.notation.ids_in(" ".join([layout.terms, *(blob.shape for blob in layout.blobs)]))
    flags = ncnn.notation.ids_in(" ".join(blob.when for blob in layout.blobs))
    shaping = ncnn.notation.ids_in(" ".join(blob.shape for blob in layout.blobs))
    params = {
        id: draw.integer(0, 1) if id in flags and id not in shaping else draw.integer(1, 3) for id in sizes + flags
    }
    for name, options in ncnn.notation.definitions(layout.samples).items():
        params[int(name[1:])] = int(draw.choice(layout.value(f"({options},)", params)))
    for id in list(params):
        others = {key: value for key, value in params.items() if key != id}
        if id and layout.value(f"p{id}", others) == params[id] and draw.boolean():
            params = others
    return params


def _respaced(draw: fields.Draw, file: dict[str, Any]) -> Any:
    """The same graph with drawn white space."""
    kept = ("type", "name", "input_count", "output_count", "edges", "params")
    layers = [draw.value(ncnn.Layer, {key: layer[key] for key in kept}) for layer in file["layers"]]
    lead = {} if draw.unusual else {"lead": b""}
    return draw.value(ncnn.File, {key: file[key] for key in ("layer_count", "edge_count")} | {"layers": layers} | lead)


def _blob(draw: fields.Draw, slot: ncnn.notation.Slot, members: Any) -> tuple[dict[str, Any], Array]:
    dtypes = blobs.storable(slot, members)
    tags = [tag for tag, dtype in ncnn.weights.DTYPES.items() if dtype in dtypes] + [ncnn.weights.CODEBOOK_TAG]
    tag = draw.choice(tags) if slot.tagged else None
    if ncnn.weights.has_codebook(tag):
        table, stored = draw.array("float32", [256]), draw.array("uint8", slot.shape)
        codebook, array = codecs.bytes_of(table), table[stored]
    else:
        codebook, array = None, draw.array(dtypes[0] if tag is None else ncnn.weights.DTYPES[tag], slot.shape)
        stored = array
    padding = draw.binary(-stored.nbytes % 4)
    return {"tag": tag, "codebook": codebook, "data": codecs.bytes_of(stored), "padding": padding}, array
