"""Sentis files from the FlatBuffers reference library, by the field ids in Unity's schema, and a reader for them.

Unity cannot be run in tests, so `run` stands in for it: it follows the loader's steps and computes with numpy.
"""

import numpy as np
import pytest

flatbuffers = pytest.importorskip("flatbuffers")
Table = pytest.importorskip("flatbuffers.table").Table

DTYPES = ["float32", "int32", "float16", "uint8"]
INT, FLOAT, BOOL, TENSOR = 2, 3, 4, 6


def put(builder, value):
    """A table is a dict by field id, and a pair is a number with its type."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [put(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    slots = {
        id: item if isinstance(item, tuple) else ("UOffsetTRelative", put(builder, item)) for id, item in value.items()
    }
    builder.StartObject(10)
    for id, (type, item) in slots.items():
        getattr(builder, f"Prepend{type}Slot")(id, item, 0)
    return builder.EndObject()


def prefixed(root):
    builder = flatbuffers.Builder(0)
    builder.FinishSizePrefixed(put(builder, root))
    return bytes(builder.Output())


class Net:
    def __init__(self, chunks=1):
        self.values, self.chains, self.types, self.chunks = [], [], [], [b""] * chunks
        self.input = self.last = self.value(TENSOR, {})
        self.program, self.plan = {}, {}
        """Members that take the place of the right ones."""

    def value(self, kind, table):
        self.values.append({0: ("Uint8", kind), 1: table})
        return len(self.values) - 1

    def constant(self, array, chunk=0):
        data = array.tobytes() + bytes(-array.nbytes % 4)
        table = {0: ("Int8", DTYPES.index(array.dtype.name)), 1: ("Int32", len(data)), 2: np.int32(array.shape)}
        table |= {3: ("Uint32", chunk + 1), 4: ("Int32", len(self.chunks[chunk]))}
        self.chunks[chunk] += data
        return self.value(TENSOR, table)

    def add(self, type, inputs, *args):
        self.types += [type] * (type not in self.types)
        kinds = {int: (INT, "Int32"), float: (FLOAT, "Float32"), bool: (BOOL, "Bool")}
        args = [self.value(kinds[arg.__class__][0], {0: (kinds[arg.__class__][1], arg)}) for arg in args]
        call = {0: ("Int32", self.types.index(type)), 1: np.int32(args)}
        self.last = self.value(TENSOR, {})
        self.chains.append({0: np.int32(inputs), 1: np.int32([self.last]), 2: [{0: ("Uint8", 1), 1: call}]})
        return self.last

    def packed(self):
        plan = {0: "test", 1: self.values, 2: np.int32([self.input]), 3: ["x"], 4: np.int32([self.last]), 5: ["y"]}
        plan |= {6: self.chains, 7: [{0: type} for type in self.types]}
        segments = [{1: ("Uint64", len(chunk))} for chunk in self.chunks]
        program = {0: ("Uint32", 7), 1: plan | self.plan, 3: segments} | self.program
        description = prefixed({id: member for id, member in program.items() if member is not None})
        return description + b"".join(prefixed({0: np.frombuffer(chunk, np.uint8)}) for chunk in self.chunks)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def dense_net():
    net = Net()
    net.add("Dense", [net.input, net.constant(normal(4, 3)), net.constant(normal(3, seed=1))], 0)
    return net


class Reader(Table):
    def _slot(self, id):
        return self.Offset(4 + 2 * id)

    def number(self, id, dtype="<i4"):
        return np.frombuffer(self.Bytes, dtype, 1, self.Pos + self._slot(id))[0] if self._slot(id) else 0

    def numbers(self, id, dtype="<i4"):
        slot = self._slot(id)
        return np.frombuffer(self.Bytes, dtype, self.VectorLen(slot), self.Vector(slot)) if slot else np.zeros(0, dtype)

    def table(self, id):
        return Reader(self.Bytes, self.Indirect(self.Pos + self._slot(id)))

    def tables(self, id):
        places = [self.Vector(self._slot(id)) + 4 * index for index in range(len(self.numbers(id)))]
        return [Reader(self.Bytes, self.Indirect(place)) for place in places]


def roots(data):
    while data:
        size = 4 + int.from_bytes(data[:4], "little")
        assert size <= len(data)
        part, data = data[:size], data[size:]
        yield Reader(part, Reader(part, 0).Indirect(4))


def run(data, x):
    program, *chunks = roots(data)
    assert len(chunks) == len(program.tables(3))
    plan = program.table(1)
    values, types = plan.tables(1), [bytes(table.numbers(0, "u1")).decode() for table in plan.tables(7)]
    results = {plan.numbers(2)[0]: x}

    def operand(index):
        if index in results:
            return results[index]
        tensor = values[index].table(1)
        stored = chunks[tensor.number(3) - 1].numbers(0, "u1")[tensor.number(4) :][: tensor.number(1)]
        assert tensor.number(3) and len(stored) == tensor.number(1) and tensor.number(4) % 4 == len(stored) % 4 == 0
        return stored.view(DTYPES[tensor.number(0, "i1")])[: np.prod(tensor.numbers(2))].reshape(tensor.numbers(2))

    for chain in plan.tables(6):
        call, inputs = chain.tables(2)[0].table(1), [operand(index) for index in chain.numbers(0)]
        type, args = types[call.number(0)], [values[index].table(1) for index in call.numbers(1)]
        if type == "Cast":
            result = inputs[0].astype(DTYPES[args[0].number(0)])
        elif type == "DequantizeUint8":
            result = (inputs[0].astype(np.float32) - int(args[1].number(0))) * args[0].number(0, "<f4")
        else:
            assert type in ("Dense", "MatMul") and {array.dtype.name for array in inputs} == {"float32"}
            result = inputs[0] @ inputs[1] + sum(inputs[2:])
        results[chain.numbers(1)[0]] = result
    return results[plan.numbers(4)[0]]
