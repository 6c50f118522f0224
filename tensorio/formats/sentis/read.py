"""From a description to its layers and constants."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from construct import ConstructError

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.formats.flatbuffer_files import FlatBuffer, refuse_expansion
from tensorio.formats.sentis import layers
from tensorio.schemas import fields, flatbuffers, sentis
from tensorio.tensor import Storage, Tensor

LEGACY = rb".\0\0\0.{4}\0\x01\0\0\0\xff\xff\xff\xff"
"""A version, a count, and the header of a stream of .NET's BinaryFormatter."""
KIND_NUMBERS = {table: number for number, table in sentis.KINDS.items()}
KERNEL_CALL = 1
"""Its number in the union of instructions."""
_CODECS = [codecs.plain(name) for name in sentis.DTYPES]
_DECODED_DTYPES = {layers.CAST: "float16", layers.DEQUANTIZE: "uint8"}
_LAST_LIKELY_VERSION = 100


class SentisLayer(NamedTuple):
    name: str
    """Its type, and how many of that type come before it. One that only decodes a constant is not counted."""
    type: str
    chain: flatbuffers.Record
    call: flatbuffers.Record
    weights: dict[int, int]
    """The constants that it reads, directly or decoded: their indexes in `values`, by the number of the input."""
    is_decoder: bool


class ValueId(NamedTuple):
    """Which value a constant is and, if it is quantized, what its integers stand for."""

    number: int
    scale: float | None = None
    zero_point: int = 0


class Sentis(Parsed):
    def __init__(
        self, container: Any, tensors: Sequence[Tensor], description: FlatBuffer, graph: list[SentisLayer]
    ) -> None:
        super().__init__(container, tensors)
        self.description = description
        self.plan: flatbuffers.Record = description.root["execution_plan"]
        self.layers = graph

    def names(self) -> dict[int, str]:
        """The name of each constant, by its index in `values`."""
        return {tensor.site.number: name for name, tensor in self.named.items()}


def starts_with_program(head: bytes) -> bool:
    """There is no signature, so this looks for a root table with a likely version and a graph."""
    try:
        program = sentis.Description.read(memoryview(head), 0, True)[0]
        return 0 < program["version"] < _LAST_LIKELY_VERSION and "execution_plan" in program and "segments" in program
    except ConstructError:
        return False


def read(reader: Reader, options: object) -> Sentis:
    source = reader.source
    if re.match(LEGACY, source.head(), re.DOTALL):
        cause = "is a model of Sentis 1.3 or earlier, which Unity refuses since 1.4; import its ONNX file again"
        raise source.error(cause, offset=0, kind="unsupported-version")
    container = reader.parse(sentis.File)
    description = FlatBuffer(source, container["description"], within=("description",))
    chunks = [_storage(reader, number, chunk) for number, chunk in enumerate(container["chunks"])]
    fields.window_of(description.root.wire.data, 0, description.root.wire.size)  # nearly all of it is needed
    with description.reading():
        root = description.root
        if not root["version"]:
            raise root.fault("version", "is 0, but the first is 1", kind="unsupported-version")
        if (plan := root["execution_plan"]) is None:
            raise root.fault("execution_plan", "is missing")
        forms = _forms(reader, plan, chunks, len(root["segments"]))
        graph = _layers(plan, {index: form[1].dtype_name for index, form in forms.items()})
        names, sites = _names(plan, graph), _quantized_sites(plan, graph)
    tensors = [Tensor(names.get(i, f"constant_{i}"), *form, sites.get(i) or ValueId(i)) for i, form in forms.items()]
    if not reader.header_only:
        refuse_expansion(source, sum(tensor.nbytes for tensor in tensors))
    return Sentis(container, tensors, description, graph)


def _storage(reader: Reader, number: int, chunk: flatbuffers.Record) -> Storage:
    with FlatBuffer(reader.source, chunk, within=("chunks", number)).reading():
        return reader.storage(None, *chunk.extent("storage"))


Form = tuple[tuple[int, ...], codecs.Codec, Storage, int, int]
"""The arguments of a `Tensor`, without its name and site."""


def _forms(reader: Reader, plan: flatbuffers.Record, chunks: list[Storage], announced: int) -> dict[int, Form]:
    """The constants, by their indexes in `values`."""
    forms = {}
    for index, value in enumerate(plan["values"]):
        if value["val_type"] != KIND_NUMBERS[sentis.Tensor]:
            continue
        table = _present(value, "val")
        if not (chunk := table["constant_buffer_idx"]):
            continue
        type, shape, fault = table["scalar_type"], table["fixed_sizes"], table.fault
        start, length = table["storage_offset"], table["length_byte"]
        if not 0 <= type < len(_CODECS):
            raise fault("scalar_type", f"is {type}, which is no type of Sentis")
        if len(shape) > sentis.MAX_RANK or min(shape, default=0) < 0:
            raise fault("fixed_sizes", f"is {list(shape)!s:.80}, but a shape has up to 8 sizes, none negative")
        size = _CODECS[type].size(math.prod(shape))
        if length < size or (reader.strict and length > placing.aligned(size, sentis.WORD)):
            cause = f"is {length:,}, but {sentis.DTYPES[type]} {list(shape)} takes {size:,} bytes"
            raise fault("length_byte", cause, kind="malformed" if length < size else "surplus-bytes")
        if chunk > announced:
            raise fault("constant_buffer_idx", f"is {chunk:,}, but there are {announced:,} chunks")
        # Of a file that is cut, only the header may be wanted.
        storage = chunks[chunk - 1] if chunk <= len(chunks) else Storage(None, size=max(start, 0) + length)
        if not 0 <= start <= storage.size - length:
            raise fault(
                "storage_offset", f"is {start:,}, so {length:,} bytes are not within the chunk's {storage.size:,}"
            )
        forms[index] = shape, _CODECS[type], storage, start, size
    return forms


def _present(record: flatbuffers.Record, member: str) -> Any:
    if record[member] is None:
        raise record.fault(member, "is missing")
    return record[member]


def _layers(plan: flatbuffers.Record, dtypes: dict[int, str]) -> list[SentisLayer]:
    types = [operator["name"] for operator in plan["operators"]]
    sources, counts, found = {index: index for index in dtypes}, Counter[str](), []
    for chain in plan["chains"]:
        if not chain["instructions"]:
            raise chain.fault("instructions", "is empty")
        instruction = chain["instructions"][0]
        if instruction["instr_args_type"] != KERNEL_CALL:
            continue
        call = _present(instruction, "instr_args")
        if not 0 <= call["op_index"] < len(types):
            raise call.fault("op_index", f"is {call['op_index']:,}, but there are {len(types):,} operators")
        type, inputs, outputs = types[call["op_index"]], chain["inputs"], chain["outputs"]
        weights = {number: sources[index] for number, index in enumerate(inputs) if index in sources}
        is_decoder = type in _DECODED_DTYPES and len(inputs) == len(outputs) == 1
        if is_decoder := is_decoder and dtypes.get(inputs[0]) == _DECODED_DTYPES[type]:
            sources[outputs[0]] = inputs[0]
        found.append(SentisLayer(f"{type:.64}_{counts[type]}", type, chain, call, weights, is_decoder))
        counts[type] += not is_decoder
    return found


def _names(plan: flatbuffers.Record, graph: list[SentisLayer]) -> dict[int, str]:
    """A constant is named for the first layer that computes with it, or else for the output that it is."""
    names = dict(zip(plan["outputs"], plan["outputs_name"], strict=False))
    for layer in reversed(graph):
        if not layer.is_decoder:
            for number, index in reversed(layer.weights.items()):
                names[index] = f"{layer.name}.{layers.input_name(layer.type, number)}"
    return {index: name for index, name in names.items() if name}


def argument(plan: flatbuffers.Record, call: flatbuffers.Record, number: int, kind: flatbuffers.Table) -> Any:
    """The value of a layer's attribute."""
    args, values = call["args"], plan["values"]
    value = values[args[number]]["val"] if number < len(args) and 0 <= args[number] < len(values) else None
    if value is None or value.table is not kind:
        raise call.fault("args", f"has no {kind.title} as its item {number}")
    return value["value"]


def _quantized_sites(plan: flatbuffers.Record, graph: list[SentisLayer]) -> dict[int, ValueId]:
    stated: dict[int, set[ValueId]] = defaultdict(set)
    for layer in graph:
        if layer.is_decoder and layer.type == layers.DEQUANTIZE:
            scale, zero_point = argument(plan, layer.call, 0, sentis.Float), argument(plan, layer.call, 1, sentis.Int)
            stated[layer.weights[0]].add(ValueId(layer.weights[0], scale, zero_point % 256))  # the loader takes a byte
    return {index: sites.pop() for index, sites in stated.items() if len(sites) == 1}
