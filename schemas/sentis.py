"""Unity Sentis (`.sentis`)

The format of Sentis 1.4 and later, also called Inference Engine: a FlatBuffer for the graph, then one for each chunk of
weights. Each follows its size. There is no signature. The page on TensorFlow Lite says how a FlatBuffer is laid out.

## Source

`Runtime/Core/Serialization/` of Unity's packages `com.unity.sentis` and `com.unity.ai.inference`, up to release 2.4.0,
as mirrored at <https://github.com/needle-mirror/com.unity.ai.inference>.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from construct import Struct, this

from . import fields
from .dialects.flatbuffers import (
    BOOL,
    EXPANSION,
    FLOAT32,
    INT8,
    INT32,
    STRING,
    UINT8,
    UINT32,
    UINT64,
    Bytes,
    Root,
    Table,
    Union,
    Vector,
    field,
)

RELEASES = {1: "1.4", 2: "1.6", 3: "2.1.0", 4: "2.1.2", 5: "2.2", 6: "2.3", 7: "2.4"}
"""The first release of Sentis that wrote each version."""
DTYPES = ("float32", "int32", "float16", "uint8")
"""By `scalar_type`. Unity's own schema names the last two the other way round, but its code does not."""
MAX_RANK = 8
WORD = 4
"""Each constant is padded to a multiple of this many bytes."""

Null = Table("Null", "An argument that is left out.")
Int = Table("Int", "An integer, or a member of an enumeration.", "value" / field(0, INT32) * "The number.")
Float = Table("Float", "A real number.", "value" / field(0, FLOAT32) * "The number.")
Bool = Table("Bool", "A switch.", "value" / field(0, BOOL) * "Whether it is on.")
Byte = Table("Byte", "A small number.", "value" / field(0, UINT8) * "The number.")
String = Table("String", "Text, such as an einsum's equation.", "value" / field(0, STRING) * "The text.")
IntList = Table("IntList", "Integers, such as strides.", "value" / field(0, Vector(INT32)) * "The numbers.")
FloatList = Table("FloatList", "Real numbers.", "value" / field(0, Vector(FLOAT32)) * "The numbers.")
BoolList = Table("BoolList", "Switches.", "value" / field(0, Vector(BOOL)) * "Whether each is on.")

Dimension = Table(
    "Dimension",
    "One axis of a shape that may change.",
    "val" / field(1, Union({1: Int, 2: Byte})) * "A fixed size, or the number of a symbol. With neither it is unknown.",
)

Tensor = Table(
    "Tensor",
    "An input, a result or a constant. It has no name.",
    "scalar_type" / field(0, INT8, mark="tag") * "0 float32, 1 int32, 2 float16, 3 uint8.",
    "length_byte" / field(1, INT32, mark="length") * "A constant's bytes, rounded up to a multiple of 4.",
    "fixed_sizes" / field(2, Vector(INT32), mark="dimension") * "The shape, outermost first; at most 8 axes.",
    "constant_buffer_idx" / field(3, UINT32, mark="offset") * "For a constant, its chunk, counted from 1; else 0.",
    "storage_offset" / field(4, INT32, mark="offset") * "Where in that chunk's `storage` its values start.",
    "shape_dynamism" / field(5, INT8) * "0 if the shape is `fixed_sizes`; 1 if it is `dynamic_sizes`.",
    "dynamic_sizes" / field(6, Vector(Dimension)) * "The shape, if it may change.",
    "has_dynamic_rank" / field(7, BOOL) * "Whether even the number of axes may change. From version 5.",
)

KINDS = dict(enumerate([Null, Int, Float, Bool, Byte, Tensor, String, IntList, FloatList, BoolList], 1))

Value = Table("Value", "A tensor, or an argument of a layer.", "val" / field(1, Union(KINDS)) * "The value.")

KernelCall = Table(
    "KernelCall",
    "What a layer does.",
    "op_index" / field(0, INT32, mark="offset") * "An index into `operators`.",
    "args" / field(1, Vector(INT32), mark="offset") * "Its attributes by position, as indexes into `values`.",
)

Instruction = Table(
    "Instruction",
    "The work of a chain.",
    "instr_args" / field(1, Union({1: KernelCall})) * "None in a chain that only keeps a constant for an output.",
)

Chain = Table(
    "Chain",
    "One layer.",
    "inputs" / field(0, Vector(INT32), mark="offset") * "Indexes into `values`; -1 for one that is left out.",
    "outputs" / field(1, Vector(INT32), mark="offset") * "Indexes into `values`.",
    "instructions" / field(2, Vector(Instruction)) * "Exactly one.",
)

Operator = Table("Operator", "A kind of layer.", "name" / field(0, STRING) * "Such as `Conv` or `Dense`.")

Partitioning = Table(
    "Partitioning",
    "Layers that must run on one backend.",
    "chains" / field(0, Vector(INT32)) * "Indexes into `chains`; usually none.",
    "backend" / field(1, INT8) * "0 for the CPU.",
)

ExecutionPlan = Table(
    "ExecutionPlan",
    "The graph.",
    "name" / field(0, STRING) * "The program that exported the model.",
    "values" / field(1, Vector(Value)) * "All tensors and arguments.",
    "inputs" / field(2, Vector(INT32), mark="offset") * "Indexes into `values`.",
    "inputs_name" / field(3, Vector(STRING)) * "One for each input.",
    "outputs" / field(4, Vector(INT32), mark="offset") * "Indexes into `values`.",
    "outputs_name" / field(5, Vector(STRING)) * "One for each output.",
    "chains" / field(6, Vector(Chain)) * "The layers, in the order that they run.",
    "operators" / field(7, Vector(Operator)) * "The kinds of layer in use.",
    "backend_partitioning" / field(8, Partitioning) * "The loader ignores it.",
    "symbolic_dim_names" / field(9, Vector(STRING)) * "The names of the sizes that may change. From version 5.",
)

Segment = Table(
    "Segment",
    "Announces one chunk. The loader only counts these.",
    "offset" / field(0, UINT64) * "No offset: Unity writes the bytes of all chunks' weights here.",
    "size" / field(1, UINT64) * "The bytes of this chunk's weights.",
)

Program = Table(
    "Program",
    "The root of the description.",
    "version" / field(0, UINT32, mark="tag") * "From 1. All versions store constants alike.",
    "execution_plan" / field(1, ExecutionPlan) * "The graph.",
    "segments_offset" / field(2, UINT32) * "Unused.",
    "segments" / field(3, Vector(Segment)) * "One for each chunk.",
)

Chunk = Table(
    "Chunk",
    "The root of a chunk. No constant lies in two.",
    "storage" / field(0, Bytes()) * "Constants end to end: little-endian, in C order.",
)


def _segments(description: Mapping[str, Any]) -> Any:
    return description.get("segments") or ()


Description = Root(Program, prefixed=True)
Chunks = fields.Each(fields.Call("{0}.segments", _segments, this.description), Root(Chunk, prefixed=True), "segment")

File = Struct(
    "description" / Description * "The graph, and where each constant lies.",
    "chunks" / Chunks * "The weights. Unity starts a new chunk at 256 MiB or, from release 2.1.1, near 2 GiB.",
    "surplus" / fields.Surplus() * "Nothing follows.",
)

FILES = {"The .sentis file": File}
LIMITS = [EXPANSION]


def tables() -> Iterable[fields.Table]:
    rows = [(str(version), release) for version, release in RELEASES.items()]
    text = "Releases up to 1.3 wrote another format under the same suffix, which later ones refuse."
    yield fields.Table("Versions", text, ("Version", "First release"), rows)
