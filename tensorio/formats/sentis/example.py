"""A Sentis model for the fuzzer: drawn tables, with a graph and offsets that agree with them."""

from __future__ import annotations

from collections import Counter

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.format import Example, build
from tensorio.codecs import Array
from tensorio.formats.sentis import layers
from tensorio.formats.sentis.read import KERNEL_CALL, KIND_NUMBERS
from tensorio.schemas import fields, flatbuffers, sentis

drawn = flatbuffers.drawn

_NO_CONSTANT = {"constant_buffer_idx": None, "storage_offset": None}


class _Chain:
    """Each constant is combined with the result so far."""

    def __init__(self, draw: fields.Draw, chunks: int) -> None:
        self.draw = draw
        self.values: list[flatbuffers.Values] = []
        self.chains: list[flatbuffers.Values] = []
        self.types: list[str] = []
        self.payloads: list[list[fields.Payload]] = [[] for _ in range(chunks)]
        self.sizes = [0] * chunks
        self.arrays: dict[str, Array] = {}
        self._counts = Counter[str]()

    def value(self, kind: flatbuffers.Table, **given: object) -> int:
        inner = drawn(self.draw, kind, **given)
        self.values.append(drawn(self.draw, sentis.Value, val_type=KIND_NUMBERS[kind], val=inner))
        return len(self.values) - 1

    def result(self) -> int:
        """A float32 tensor of unknown shape, or of one that may change."""
        sizes = [self._dimension() for _ in range(self.draw.count(sentis.MAX_RANK))] or None
        given = {"scalar_type": 0, "fixed_sizes": None, "shape_dynamism": int(bool(sizes)), "dynamic_sizes": sizes}
        return self.value(sentis.Tensor, **given, **_NO_CONSTANT)

    def _dimension(self) -> flatbuffers.Values:
        kind = self.draw.choice([0, 1, 2])
        size = drawn(self.draw, sentis.Byte if kind == 2 else sentis.Int, value=kind % 2) if kind else None
        return drawn(self.draw, sentis.Dimension, val_type=kind, val=size)

    def layer(self, type: str, inputs: list[int], args: list[int]) -> int:
        if type not in self.types:
            self.types.append(type)
        call = drawn(self.draw, sentis.KernelCall, op_index=self.types.index(type), args=args)
        instruction = drawn(self.draw, sentis.Instruction, instr_args_type=KERNEL_CALL, instr_args=call)
        result = self.result()
        self.chains.append(drawn(self.draw, sentis.Chain, inputs=inputs, outputs=[result], instructions=[instruction]))
        return result

    def constant(self, array: Array) -> int:
        chunk, data = self.draw.choice(range(len(self.sizes))), codecs.bytes_of(array)
        length = placing.aligned(len(data), sentis.WORD)
        given = {
            "scalar_type": sentis.DTYPES.index(array.dtype.name),
            "length_byte": length,
            "fixed_sizes": array.shape,
        }
        place = {"constant_buffer_idx": chunk + 1, "storage_offset": self.sizes[chunk]}
        self.payloads[chunk].append(data)
        self.sizes[chunk] += length
        return self.value(sentis.Tensor, **given, **place, shape_dynamism=None, has_dynamic_rank=None)

    def step(self, previous: int) -> int:
        draw = self.draw
        dtype = draw.variant("dtype", sentis.DTYPES)
        array = draw.array(dtype, draw.shape(0, sentis.MAX_RANK))
        operand = self.constant(array)
        if dtype == "uint8":
            scale = self.value(sentis.Float, value=draw.choice([0.5, 0.0078125, 3.0]))
            operand = self.layer(
                layers.DEQUANTIZE, [operand], [scale, self.value(sentis.Int, value=draw.integer(0, 255))]
            )
        elif dtype == "float16":
            operand = self.layer(layers.CAST, [operand], [self.value(sentis.Int, value=0)])
        type = "Gather" if dtype == "int32" else draw.choice(["Add", "Mul", "MatMul"])
        self.arrays[f"{type}_{self._counts[type]}.{layers.input_name(type, 1)}"] = array
        self._counts[type] += 1
        return self.layer(type, [previous, operand], [self.value(sentis.Int, value=0)] if type == "Gather" else [])


def example(draw: fields.Draw) -> Example:
    draw.variant("entry", [".sentis"])
    version = draw.variant("version", list(sentis.RELEASES)[::-1])
    graph = _Chain(draw, draw.variant("chunks", [1, 1, 2, 3]))
    first = last = graph.result()
    for _ in range(draw.count(least=int(draw.integer(0, 7) < 7))):
        last = graph.step(last)
    for _ in range(draw.count(4)):  # arguments that no layer uses
        graph.value(draw.choice([kind for kind in KIND_NUMBERS if kind is not sentis.Tensor]))
    names = draw.names(2)
    ports = {"inputs": [first], "inputs_name": names[:1], "outputs": [last], "outputs_name": names[1:]}
    operators = [drawn(draw, sentis.Operator, name=type) for type in graph.types]
    plan = drawn(draw, sentis.ExecutionPlan, **ports, values=graph.values, chains=graph.chains, operators=operators)
    segments = [drawn(draw, sentis.Segment, offset=sum(graph.sizes), size=size) for size in graph.sizes]
    storages = [placing.end_to_end(payloads, sentis.WORD, pad_last=True).data for payloads in graph.payloads]
    given = {
        "description": drawn(draw, sentis.Program, version=version, execution_plan=plan, segments=segments),
        "chunks": [drawn(draw, sentis.Chunk, storage=storage) for storage in storages],
    }
    return Example({"model.sentis": bytes(build(sentis.File, draw.value(sentis.File, given)))}, graph.arrays)
