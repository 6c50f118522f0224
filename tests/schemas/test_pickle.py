"""The declared opcodes, against Python's own table and disassembler."""

import collections
import pickle
import pickletools

import pytest
from tensorio.schemas.pickle.opcodes import OPCODES

import tensorio
from tensorio.formats.torch import pickles
from tensorio.schemas import fields
from tensorio.schemas import pickle as schema


def sample():
    shared, cycle = [1], ([],)
    cycle[0].append(cycle)
    numbers = [0, 255, 256, 65536, -1, 1 << 31, -(1 << 63), 1 << 63, 1 << 3000, 0.1, None, True, False]
    texts = ["", "größe\n\ud800", "x" * 300, b"", b"\xff" * 300, bytearray(b"ab"), 1j]
    containers = [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {1}, frozenset([2]), {(1, 2): {"k": shared}}, shared]
    objects = [collections.OrderedDict(a=1), collections.deque([1]), collections.Counter("aab"), ValueError("e")]
    return [numbers, texts, containers, objects, [str(n) for n in range(3000)], cycle]


def test_every_opcode_is_declared_as_python_has_it():
    def fixed_size(opcode):
        layout = opcode.argument
        return None if layout.counts_bytes or layout.lines else layout.number.sizeof() if layout.number else 0

    expected = {
        op.name: (ord(op.code), op.proto, 0 if op.arg is None else op.arg.n if op.arg.n >= 0 else None)
        for op in pickletools.opcodes
    }
    assert {op.name: (op.code, op.protocol, fixed_size(op)) for op in OPCODES} == expected


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_is_split_as_python_splits_it_and_rebuilt(protocol):
    data = pickle.dumps([sample(), "y" * (70_000 if protocol else 9)], protocol)
    expected = [(opcode.name, position) for opcode, _, position in pickletools.genops(data)]
    for source in data, fields.Rope([data[:5000], data[5000:]]):
        value = tensorio.compile(schema.File).parse(source)
        program = value["opcodes"]
        assert [(name, offset) for (name, _), offset in zip(program, program.offsets, strict=False)] == expected
        assert schema.File.build(value) == data


@pytest.mark.parametrize("protocol", range(6))
def test_python_gets_the_same_value_from_what_the_machine_and_the_emitter_make_of_it(protocol):
    program = schema.File.parse(pickle.dumps(sample(), protocol))["opcodes"]
    loaded = pickles.run(program)
    found = pickle.loads(bytes(pickles.emit(loaded.root, loaded.protocol, program).program.encoded()))
    assert repr(found) == repr(sample())
    assert found[2][-1] is found[2][-2][1, 2]["k"] and found[-1][0][0] is found[-1]


def test_a_cut_anywhere_is_truncation():
    data = pickle.dumps([1, 300, 0.5, "text", collections.OrderedDict()], 2)
    for size in range(len(data)):
        with pytest.raises(tensorio.FormatError) as error:
            tensorio.compile(schema.File).parse(data[:size])
        assert error.value.kind == "truncated"
