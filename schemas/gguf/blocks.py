"""ggml's tensor types, and the layout of one block of each. Field names are ggml's own."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from construct import Float16l, Float32l, Float64l, Int8sl, Int8ul, Int16sl, Int16ul, Int32sl, Int32ul, Int64sl, Struct

from ..fields import Schema, Table


class GgmlType:
    """A `block` holds `values` values. A plain type has one, whose `dtype` is a numpy or ml_dtypes name."""

    def __init__(self, code: int, values: int, block: Any, rule: str = "", dtype: str = "") -> None:
        self.code = code
        self.values = values
        self.block = block
        self.rule = rule
        self.dtype = dtype

    @cached_property
    def size(self) -> int:
        return int(self.block.sizeof())

    def members(self) -> list[tuple[Any, str, int]]:
        """Each field of a quantized block, with the `struct` format of its numbers and how many there are."""
        found = []
        for field in self.block.subcons:
            number = field
            while hasattr(number, "subcon"):
                number = number.subcon
            found.append((field, number.fmtstr, field.sizeof() // number.length))
        return found


def _plain(code: int, dtype: str, number: Schema) -> GgmlType:
    return GgmlType(code, 1, number, f"A plain {dtype}.", dtype)


def _blocks(code: int, values: int, rule: str, *members: Schema) -> GgmlType:
    return GgmlType(code, values, Struct(*members), rule)


def _packed(name: str, size: int, what: str, bits: int, run: int) -> Schema:
    return name / Int8ul[size] * f"{what}: {bits}-bit numbers in runs of {run}."


def _grid(code: int, *members: Schema) -> GgmlType:
    return _blocks(code, 256, "Needs a grid of `ggml-common.h`, which is not in the file.", *members)


def _indexes(number: Schema, count: int) -> Schema:
    return "qs" / number[count] * "Grid indexes, in some types with signs and scales."


def _high_indexes(number: Schema, count: int) -> Schema:
    return "qh" / number[count] * "High bits of the grid indexes."


def _grid_scales(size: int) -> Schema:
    return "scales" / Int8ul[size] * "Packed scales of the groups."


_D = "d" / Float16l * "The scale."
_M = "m" / Float16l * "The minimum."
_DMIN = "dmin" / Float16l * "The scale of the groups' minimums."
_Q4 = _packed("qs", 16, "`q`", 4, 16)
_Q5 = "qh" / Int32ul * "Bit `i` is bit 4 of value `i`'s `q`.", _packed("qs", 16, "Low bits of `q`", 4, 16)
_Q8 = "qs" / Int8sl[32] * "`q`."
_K_SCALES = ("scales" / Int8ul[12]) * (
    "`s` and `m` of 8 groups. With these bytes as `b`, group `j` < 4 has `s = b[j] & 63` and `m = b[j+4] & 63`; the "
    "others have `s = (b[j+4] & 15) + 16 * (b[j-4] >> 6)` and `m = (b[j+4] >> 4) + 16 * (b[j] >> 6)`."
)
_K_RULE = "`(d * s) * q - dmin * m`, in groups of {}."
_IQ4 = "`T` is -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113."
_FP4 = "`T` is 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12."

TYPES = {
    "F32": _plain(0, "float32", Float32l),
    "F16": _plain(1, "float16", Float16l),
    "Q4_0": _blocks(2, 32, "`d * (q - 8)`.", _D, _Q4),
    "Q4_1": _blocks(3, 32, "`d * q + m`.", _D, _M, _Q4),
    "Q5_0": _blocks(6, 32, "`d * (q - 16)`.", _D, *_Q5),
    "Q5_1": _blocks(7, 32, "`d * q + m`.", _D, _M, *_Q5),
    "Q8_0": _blocks(8, 32, "`d * q`.", _D, _Q8),
    "Q8_1": _blocks(9, 32, "`d * q`.", _D, "s" / Float16l * "The sum of the values, for dot products.", _Q8),
    "Q2_K": _blocks(
        10,
        256,
        _K_RULE.format(16),
        "scales" / Int8ul[16] * "For each group, `s` in the low 4 bits and `m` in the high 4.",
        _packed("qs", 64, "`q`", 2, 32),
        _D,
        _DMIN,
    ),
    "Q3_K": _blocks(
        11,
        256,
        "`(d * (s - 32)) * (q - 4)`, in groups of 16.",
        _packed("hmask", 32, "Bit 2 of `q`", 1, 32),
        _packed("qs", 64, "Low bits of `q`", 2, 32),
        _packed("scales_l", 8, "Low bits of `s`", 4, 8),
        _packed("scales_h", 4, "High bits of `s`", 2, 4),
        _D,
    ),
    "Q4_K": _blocks(12, 256, _K_RULE.format(32), _D, _DMIN, _K_SCALES, _packed("qs", 128, "`q`", 4, 32)),
    "Q5_K": _blocks(
        13,
        256,
        _K_RULE.format(32),
        _D,
        _DMIN,
        _K_SCALES,
        _packed("qh", 32, "Bit 4 of `q`", 1, 32),
        _packed("qs", 128, "Low bits of `q`", 4, 32),
    ),
    "Q6_K": _blocks(
        14,
        256,
        "`(d * s) * (q - 32)`, in groups of 16.",
        _packed("ql", 128, "Low bits of `q`", 4, 64),
        _packed("qh", 64, "High bits of `q`", 2, 32),
        "scales" / Int8sl[16] * "`s` of each group.",
        _D,
    ),
    "Q8_K": _blocks(
        15,
        256,
        "`d * q`.",
        "d" / Float32l * "The scale.",
        "qs" / Int8sl[256] * "`q`.",
        "bsums" / Int16sl[16] * "The sum of each 16 `q`, for dot products.",
    ),
    "IQ2_XXS": _grid(16, _D, _indexes(Int16ul, 32)),
    "IQ2_XS": _grid(17, _D, _indexes(Int16ul, 32), _grid_scales(8)),
    "IQ3_XXS": _grid(18, _D, _indexes(Int8ul, 96)),
    "IQ1_S": _grid(19, _D, _indexes(Int8ul, 32), _high_indexes(Int16ul, 8)),
    "IQ4_NL": _blocks(20, 32, f"`d * T[q]`. {_IQ4}", _D, _Q4),
    "IQ3_S": _grid(
        21, _D, _indexes(Int8ul, 64), _high_indexes(Int8ul, 8), "signs" / Int8ul[32] * "A bit a value.", _grid_scales(4)
    ),
    "IQ2_S": _grid(22, _D, _indexes(Int8ul, 64), _high_indexes(Int8ul, 8), _grid_scales(8)),
    "IQ4_XS": _blocks(
        23,
        256,
        f"`(d * (s - 32)) * T[q]`, in groups of 32. {_IQ4}",
        _D,
        "scales_h" / Int16ul * "High 2 bits of each `s`, the first group's lowest.",
        _packed("scales_l", 4, "Low bits of `s`", 4, 1),
        _packed("qs", 128, "`q`", 4, 16),
    ),
    "I8": _plain(24, "int8", Int8sl),
    "I16": _plain(25, "int16", Int16sl),
    "I32": _plain(26, "int32", Int32sl),
    "I64": _plain(27, "int64", Int64sl),
    "F64": _plain(28, "float64", Float64l),
    "IQ1_M": _grid(29, _indexes(Int8ul, 32), _high_indexes(Int8ul, 16), "scales" / Int16ul[4] * "All scales, packed."),
    "BF16": _plain(30, "bfloat16", Int16ul),
    "TQ1_0": _blocks(
        34,
        256,
        "`d * (q - 1)`. Digit `k` of a byte `b` is `(b * 3**k & 255) * 3 >> 8`.",
        "qs" / Int8ul[48] * "240 `q` as base-3 digits, 5 a byte: a run of 32, then a run of 16.",
        "qh" / Int8ul[4] * "The last 16 `q`, 4 a byte: a run of 4.",
        _D,
    ),
    "TQ2_0": _blocks(35, 256, "`d * (q - 1)`.", _packed("qs", 64, "`q`", 2, 32), _D),
    "MXFP4": _blocks(39, 32, f"`2**(e - 128) * T[q]`. {_FP4}", "e" / Int8ul * "The scale's exponent.", _Q4),
    "NVFP4": _blocks(
        40,
        64,
        f"`(d / 2) * T[q]`, in groups of 16. {_FP4}",
        "d" / Int8ul[4] * "Each group's scale, an E4M3 float whose sign bit is ignored. The byte 127 is 0.",
        _packed("qs", 32, "`q`", 4, 8),
    ),
    "Q1_0": _blocks(41, 128, "`d * (2 * q - 1)`.", _D, _packed("qs", 16, "`q`", 1, 1)),
    "Q2_0": _blocks(42, 64, "`d * (q - 1)`.", _D, _packed("qs", 16, "`q`", 2, 1)),
}


REMOVED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}
"""The ids that ggml once had, with their names."""


def byte_size(type: str | int, dimensions: Sequence[int]) -> int | None:
    """The bytes of a tensor; None if it has values of an unknown type."""
    count, known = math.prod(dimensions), TYPES.get(type)  # type: ignore[arg-type]
    return count // known.values * known.size if known else None if count else 0


def tables() -> list[Table]:
    numbers = {"B": "uint8", "b": "int8", "H": "uint16", "h": "int16", "L": "uint32", "e": "float16", "f": "float32"}
    types = [[str(t.code), f"`{name}`", str(t.values), str(t.size), t.rule] for name, t in TYPES.items()]
    members = [
        [f"`{name}`", f"`{field.name}`", f"{count} x " * (count > 1) + numbers[code[1]], field.docs]
        for name, type in TYPES.items()
        if not type.dtype
        for field, code, count in type.members()
    ]
    return [
        Table(
            "Tensor types",
            "Arithmetic is in float32. A group is that many neighbouring values of a block. Other ids are retired.",
            ["Id", "Type", "Values a block", "Bytes a block", "Value"],
            types,
        ),
        Table(
            "Blocks",
            "The fields of each block, in order. A run of `n` is `n` bytes that hold the first `n` numbers in their "
            "lowest bits, the next `n` in the bits above those, and so on until the bytes are full.",
            ["Type", "Field", "Stored as", "Meaning"],
            members,
        ),
    ]
