"""A TensorFlow Lite model for the fuzzer: drawn tables, with indexes and offsets that agree with them."""

from __future__ import annotations

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Example
from tensorio.codecs import Array, zipped
from tensorio.codecs.sparse import Levels
from tensorio.codecs.strings import OffsetStrings
from tensorio.formats.archive import write as archives
from tensorio.formats.tflite import draft, sparsity
from tensorio.formats.tflite.scales import BLOCKWISE, MULTI_AXIS
from tensorio.schemas import fields, flatbuffers, tflite

drawn, model, options = flatbuffers.drawn, tflite.model, tflite.options

_STORED_TYPES = [name for name in tflite.DTYPES if name not in ("resource", "variant")]
_MOST_CHANNELS = 70
_PLAIN_TENSOR = dict.fromkeys(["is_variable", "sparsity", "shape_signature", "variant_tensors", "external_buffer"])
_NO_SCALE = dict.fromkeys(["scale", "zero_point", "details"])
_COMPANION = "weights.data"
_STYLE = archives.Style(alignment=16)


def example(draw: fields.Draw) -> Example:
    # LiteRT's interpreter loads neither a bundle nor weights in another file: MediaPipe and delegates do.
    is_beyond = draw.unusual and not draw.runnable
    if draw.variant("entry", [".tflite"] * 5 + [".task"] * is_beyond) == ".tflite":
        companion = is_beyond and draw.feature("companion", 8)
        return _model(draw, companion)
    members, arrays = {"labels.txt": b"yes\nno\n"}, dict[str, Array]()
    for number in range(draw.count(3, least=1)):
        files, tensors = _model(draw, False)
        members[f"part{number}.tflite"] = files["model.tflite"]
        arrays |= {f"part{number}.tflite/{name}": array for name, array in tensors.items()}
    return Example({"model.task": bytes(_archive(members, 0))}, arrays)


def _archive(members: dict[str, bytes], start: int) -> fields.Rope:
    packed = zipped.pack([(data, False) for data in members.values()])
    return archives.laid_out(list(map(archives.Item, members, packed)), start=start, style=_STYLE)


def _model(draw: fields.Draw, has_companion: bool) -> Example:
    version = draw.variant("version", [tflite.VERSION])
    shared, is_empty = _Shared(draw), not draw.runnable and draw.integer(0, 9) == 9
    count = draw.count(3, least=2) if draw.feature("subgraphs") else 1
    subgraphs = [_Subgraph(shared).subgraph(is_empty) for _ in range(count)]
    given: flatbuffers.Values = {"external_buffer_groups": None, "external_buffers": None}
    companions = _companion(shared, subgraphs[-1], given) if has_companion else {}
    metadata = []
    for _ in range(draw.count(2)):
        metadata.append(drawn(draw, model.Metadata, buffer=len(shared.payloads)))
        shared.payloads.append(draw.binary(draw.size()))
    buffers, outside = _buffers(draw, shared.payloads)
    root = drawn(
        draw,
        model.Model,
        version=version,
        operator_codes=list(shared.codes.values()),
        subgraphs=subgraphs,
        buffers=buffers,
        metadata=metadata,
        metadata_buffer=draw.choice([None, [entry["buffer"] for entry in metadata]]),
        signature_defs=[_signature(draw, *numbered) for numbered in enumerate(subgraphs[: draw.count(2)])],
        **given,
    )
    data = bytes(draft.laid_out(root, outside))
    if draw.feature("labels", 4):
        data += bytes(_archive({"labels.txt": draw.text().encode()}, len(data)))
    return Example({"model.tflite": data, **companions}, shared.arrays)


def _buffers(
    draw: fields.Draw, payloads: list[fields.Payload | None]
) -> tuple[list[flatbuffers.Values], list[tuple[draft.Pointer, fields.Payload]]]:
    """The tables, and the payloads that are to follow the FlatBuffer."""
    place = draw.variant("buffers", ["inside", "inside", "outside"])
    buffers, outside = [], []
    for payload in payloads:
        is_outside = payload is not None and place == "outside" and draw.boolean()
        buffers.append(drawn(draw, model.Buffer, data=None if is_outside else payload, offset=None, size=None))
        if payload is not None and is_outside:
            outside.append((draft.Pointer(buffers[-1], "offset", "size"), payload))
    return buffers, outside


def _signature(draw: fields.Draw, number: int, subgraph: flatbuffers.Values) -> flatbuffers.Values:
    ports = {
        side: [drawn(draw, model.TensorMap, name=side[:-1], tensor_index=subgraph[side][0])]
        for side in ("inputs", "outputs")
    }
    return drawn(draw, model.SignatureDef, **ports, signature_key=f"call_{number}", subgraph_index=number)


def _companion(shared: _Shared, subgraph: flatbuffers.Values, given: flatbuffers.Values) -> dict[str, bytes]:
    """Add a constant that lies in another file to the last subgraph, and the tables for that to `given`."""
    draw, name = shared.draw, shared.name()
    array = shared.arrays[name] = draw.array(draw.variant("dtype", ["float32"]), draw.shape(least=1))
    subgraph["tensors"].append({"name": name, "shape": array.shape, "external_buffer": 7})
    place = {"id": 7, "group": 1, "offset": 16, "length": array.nbytes, "packing": "unpacked"}
    given["external_buffers"] = [drawn(draw, model.ExternalBuffer, **place)]
    groups = [drawn(draw, model.ExternalBufferGroup), drawn(draw, model.ExternalBufferGroup, name=_COMPANION)]
    given["external_buffer_groups"] = groups
    return {_COMPANION: bytes(16) + bytes(codecs.bytes_of(array))}


class _Shared:
    """What the subgraphs of a model have in common."""

    def __init__(self, draw: fields.Draw) -> None:
        self.draw = draw
        self.payloads: list[fields.Payload | None] = [None]
        """For each buffer."""
        self.codes: dict[str, flatbuffers.Values] = {}
        self.arrays: dict[str, Array] = {}

    def code(self, type: str) -> int:
        if type not in self.codes:
            number = tflite.OPERATORS.index(type)
            version = 5 if type == "DEQUANTIZE" else 1  # for float16, and for a scale per channel
            given = {"deprecated_builtin_code": number, "builtin_code": self.draw.choice([number, None])}
            self.codes[type] = drawn(self.draw, model.OperatorCode, **given, version=version)
        return list(self.codes).index(type)

    def name(self) -> str:
        (name,) = self.draw.names(1)
        return name if name not in self.arrays else f"{name}_{len(self.arrays)}_"


class _Subgraph:
    """A chain of layers that LiteRT can run, and further constants that nothing reads."""

    def __init__(self, shared: _Shared) -> None:
        self.shared, self.draw = shared, shared.draw
        self.tensors: list[flatbuffers.Values] = []
        self.operators: list[flatbuffers.Values] = []

    def tensor(self, shape: tuple[int, ...], dtype: str = "float32", **given: object) -> int:
        """An input or a result."""
        if "quantization" not in given:
            ranges = drawn(self.draw, model.Quantization, **_NO_SCALE, quantized_dimension=None)
            given["quantization"] = self.draw.choice([None, ranges])
        if self.draw.ordinary:  # a drawn name could be a constant's too, and converters repeat none
            given.setdefault("name", f"result_{len(self.tensors)}")
        given = _PLAIN_TENSOR | {"buffer": None} | given
        self.tensors.append(drawn(self.draw, model.Tensor, shape=shape, type=tflite.DTYPES.index(dtype), **given))
        return len(self.tensors) - 1

    def constant(self, array: Array, stored: Array | None = None, **given: object) -> int:
        """`stored` are the values that a sparse one keeps."""
        dtype = "string" if array.dtype.hasobject else codecs.name_of(array.dtype)
        codec = OffsetStrings() if dtype == "string" else codecs.storage(dtype)
        name, payloads = self.shared.name(), self.shared.payloads
        self.shared.arrays[name] = array
        payload = bytes(codec.encode(array if stored is None else stored))
        if payload not in payloads[-1:]:  # converters store equal constants once
            payloads.append(payload)
        return self.tensor(array.shape, dtype, name=name, buffer=len(payloads) - 1, **given)

    def operator(self, type: str, inputs: list[int], shape: tuple[int, ...], **given: object) -> int:
        result = self.tensor(shape)
        absent = ["builtin_options", "builtin_options_2", "custom_options", "intermediates", "mutating_variable_inputs"]
        given = dict.fromkeys([*absent, "large_custom_options_offset"]) | given
        code = self.shared.code(type)
        self.operators.append(
            drawn(self.draw, model.Operator, opcode_index=code, inputs=inputs, outputs=[result], **given)
        )
        return result

    def weights(self, shape: tuple[int, ...]) -> int:
        """A float32 operand: a constant, or what one is decoded to."""
        draw = self.draw
        dtype = draw.variant("dtype", ["float32", "float16", "int8"])
        array = draw.array(dtype, shape, finite=True)
        if dtype == "int8":
            index = self.constant(array, quantization=self._scales(shape))
        elif draw.variant("storage", ["dense", "dense", "sparse"]) == "sparse" and dtype == "float32":
            return self.operator("DENSIFY", [self._sparse(array)], shape)
        else:
            index = self.constant(array)
        return index if dtype == "float32" else self.operator("DEQUANTIZE", [index], shape)

    def _scales(self, shape: tuple[int, ...]) -> flatbuffers.Values:
        axis = self.draw.choice(range(len(shape)))
        count = self.draw.choice([1, shape[axis]])
        given = {"scale": [1 / (2 + number) for number in range(count)], "zero_point": [0] * count}
        return drawn(self.draw, model.Quantization, **given, details=None, quantized_dimension=axis)

    def _sparse(self, array: Array) -> int:
        """The last axis is compressed, in blocks of 2 if that divides it."""
        draw, (*outer, last), rank = self.draw, array.shape, array.ndim
        array = np.where(draw.array("bool", array.shape), array, 0)
        array.flat[0] = 1
        levels, block_map = Levels(range(rank), array.shape, [1] * rank), None
        if last % 2 == 0 and draw.boolean():
            levels, block_map = (
                Levels([*range(rank), rank - 1], [*outer, last // 2, 2], [*[1] * len(outer), 2, 1]),
                [rank - 1],
            )
        fitted = levels.fitted(array, [depth == rank - 1 for depth in range(len(levels.sizes))])
        least = draw.choice([1, 1 << 8, 1 << 16])
        tables = [
            drawn(draw, model.Level, format=1, **sparsity.index_members(level, least))
            if level
            else drawn(draw, model.Level, format=0, dense_size=size, array_segments=None, array_indices=None)
            for level, size in zip(fitted, levels.sizes, strict=True)
        ]
        table = drawn(
            draw, model.Sparsity, traversal_order=range(len(tables)), block_map=block_map, dim_metadata=tables
        )
        return self.constant(array, array.ravel()[levels.places(array.shape, fitted)], sparsity=table)

    def layer(self, previous: int, shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """One more step from a result that is batch, height, width, channels. Returns the next, and its shape."""
        draw = self.draw
        type = draw.choice(["FULLY_CONNECTED", "CONV_2D", "ADD", "NEG"])
        if type == "ADD":
            return self.operator(type, [previous, self.weights(shape[-1:])], shape), shape
        if type == "NEG":
            # It has no attributes, so the runtime passes over whatever it is given.
            members = ["builtin_options", "builtin_options_2", "custom_options", "mutating_variable_inputs"]
            spare = drawn(draw, model.Operator)
            given = {name: value for name, value in spare.items() if name.removesuffix("_type") in members}
            return self.operator(
                type, [previous], shape, **given, intermediates=[], large_custom_options_offset=1
            ), shape
        out = draw.size(_MOST_CHANNELS)
        fixed = {"fused_activation_function": draw.choice([0, 1, 3]), "quantized_bias_type": None}
        if type == "CONV_2D":
            window = dict.fromkeys(["stride_w", "stride_h", "dilation_w_factor", "dilation_h_factor"], 1)
            table, settings = options.Conv2DOptions, window | {"padding": 0}
            weights = self.weights((out, draw.choice([1, 3]), draw.choice([1, 2]), shape[-1]))
        else:
            table, settings = options.FullyConnectedOptions, {"keep_num_dims": 1, "weights_format": 0}
            weights = self.weights((out, shape[-1]))
            fixed["quant_spec"] = None
        chosen = drawn(draw, table, **fixed, **settings)
        attributes = {"builtin_options_type": options.Options.number_of(table), "builtin_options": chosen}
        shape = (*shape[:-1], out)
        return self.operator(type, [previous, weights, self.weights((out,))], shape, **attributes), shape

    def unread(self) -> None:
        """A constant of any type and shape."""
        draw = self.draw
        dtype = draw.variant("dtype", _STORED_TYPES, lambda name: "object" if name == "string" else name)
        array = draw.array("object" if dtype == "string" else dtype, draw.shape(least=1))
        if dtype not in ("int4", "int8") or not array.ndim:
            self.constant(array)
        elif (kind := draw.variant("scales", ["axis", "blocks", "axes", "custom"])) == "axis":
            self.constant(array, quantization=self._scales(array.shape))
        else:
            self.constant(
                array, quantization=drawn(draw, model.Quantization, **{**_NO_SCALE, **self._details(kind, array.shape)})
            )

    def _details(self, kind: str, shape: tuple[int, ...]) -> flatbuffers.Values:
        draw = self.draw
        if kind == "custom":
            return {"details_type": 1, "details": drawn(draw, model.CustomQuantization)}
        block = draw.choice([size for size in (32, 4, 2, 1) if shape[-1] % size == 0])
        scales = draw.array(draw.variant("dtype", ["float16"]), (*shape[:-1], shape[-1] // block), finite=True)
        given = {"scales": self.constant(scales), "zero_points": -1, "block_size": block}
        if kind == "axes":
            details = drawn(draw, model.MultiAxisQuantization, **given, quantized_dimensions=range(len(shape)))
            return {"details_type": MULTI_AXIS, "details": details}
        block_shape = draw.choice([None, (*[1] * (len(shape) - 1), block)])
        details = drawn(draw, model.BlockwiseQuantization, **given, block_shape=block_shape)
        return {"details_type": BLOCKWISE, "details": details}

    def unused(self) -> None:
        """A tensor that is no constant and that nothing uses, with any members."""
        spare = drawn(self.draw, model.Tensor, quantization=None, sparsity=None)
        given: flatbuffers.Values = {name: spare.get(name) for name in ("is_variable", "variant_tensors")}
        self.tensor((1, 2), shape_signature=(-1, 2), **given)

    def subgraph(self, is_empty: bool) -> flatbuffers.Values:
        draw = self.draw
        shape: tuple[int, ...] = (1, 2, 3, draw.size(_MOST_CHANNELS))
        first = last = self.tensor(shape)
        for _ in range(0 if is_empty else draw.count(40, least=1)):
            last, shape = self.layer(last, shape)
        if not is_empty and draw.feature("unread_constants"):
            for _ in range(draw.count(least=1)):
                self.unread()
        if draw.feature("unused_tensors"):
            self.unused()
        return drawn(
            draw, model.SubGraph, tensors=self.tensors, inputs=[first], outputs=[last], operators=self.operators
        )
