"""A hypothesis strategy of construct schemas, in the usual idioms and some odd ones."""

import construct as c
from construct import len_, obj_, this
from hypothesis import strategies as st

from tensorio.schemas import fields

LEAVES = [
    *(c.Byte, c.Int8sb, c.Int16ul, c.Int16sb, c.Int32ub, c.Int64sl, c.Int24ul, c.Int24sb, c.Float32l, c.Float64b),
    *(c.VarInt, c.ZigZag, c.Flag, c.Bytes(3), c.Const(b"ab"), c.Const(7, c.Int16ub), c.Padding(2), c.Computed(-3)),
    *(c.CString("utf8"), c.CString("utf_16_le"), c.PaddedString(5, "utf8"), c.PascalString(c.Byte, "utf8")),
    *(c.PascalString(c.VarInt, "utf_16_be"), c.Enum(c.Byte, a=0, b=2), c.FlagsEnum(c.Int16ul, x=1, y=6)),
    *(c.Mapping(c.Byte, {"on": 1, "off": 0}), c.Hex(c.Int16ub), c.OneOf(c.Byte, [0, 1, 200]), c.Default(c.Byte, 9)),
    *(c.ExprAdapter(c.Byte, obj_ + 1, obj_ - 1), c.ByteSwapped(c.Bytes(2)), c.Tell, c.Index, c.Pass),
    c.BitStruct("a" / c.Flag, "b" / c.BitsInteger(5, signed=True), c.Padding(3), "e" / c.Enum(c.BitsInteger(7), z=1)),
    c.BitStruct("n" / c.Nibble, "more" / c.IfThenElse(this.n, c.Nibble, c.BitsInteger(12))),
    c.RepeatUntil(obj_ == 0, c.Byte),
    c.RepeatUntil(lambda item, items, context: len(items) == 2 or item > 100, c.Int16sl),
    c.Prefixed(c.Byte, c.GreedyBytes, includelength=True),
    c.Select(c.Const(b"x"), c.Const(b"yz")),
    fields.View(2),
    fields.Filler(3),
    fields.DotNetString(c.Int32sl),
    fields.Strings(2, c.Int16ub),
    fields.exact_float32(">"),
    fields.Bounded(c.Int8sb, -2, 40),
    c.Struct("w" / fields.Word(rb"[a-z]+", "a word", ["a", "bc"]), "s" / fields.Token(rb"[ ,]", "a gap", [b" "])),
]


def _named(members):
    return [f"f{index}" / member for index, member in enumerate(members)]


def _wide(item):
    """An item of at least one byte. construct itself hangs on a long list of empty ones."""
    return c.Struct("tag" / c.Byte, "item" / item)


WRAPPERS = [
    lambda x: c.Array(2, x),
    lambda x: c.PrefixedArray(c.Int8sb, x),
    lambda x: fields.Counted(c.Int16sl, _wide(x), limit=9),
    lambda x: c.Prefixed(c.Int16ul, x),
    lambda x: c.Prefixed(c.VarInt, c.GreedyRange(_wide(x))),
    lambda x: c.Prefixed(c.Int16ul, fields.Repeat(_wide(x))),
    lambda x: c.Prefixed(c.Int16ul, c.Struct("a" / c.Byte, "b" / fields.Trailing(_wide(x)), c.Terminated)),
    lambda x: c.Aligned(4, x),
    lambda x: c.Struct("n" / c.Byte, "x" / c.Array(this.n, x)),
    lambda x: c.Struct("n" / c.Rebuild(c.Byte, len_(this.x)), "x" / c.Array(this.n, x), "d" / c.Bytes(this.n * 2)),
    lambda x: c.Struct("h" / c.Struct("n" / c.Int8sb), "b" / c.Struct("d" / c.Bytes(this._.h.n - 1), "x" / x)),
    lambda x: c.Struct("n" / c.Byte, "x" / x, "d" / fields.View(lambda context: context.n % 5)),
    lambda x: c.Struct("n" / c.Int16ul, "x" / c.FixedSized(this.n, x)),
    lambda x: c.Struct("n" / c.Int16ul, "x" / c.Padded(this.n, x, pattern=b"-")),
    lambda x: c.Struct("k" / c.Flag, "x" / c.If(this.k, x), "y" / c.If(~this.k, c.Byte)),
    lambda x: c.Struct("k" / c.Byte, "x" / c.Switch(this.k & 3, {0: x, 1: c.Byte, 3: x}, default=c.Error)),
    lambda x: c.Struct("k" / c.Enum(c.Byte, a=1, b=2), "x" / c.Switch(lambda context: context.k, {"a": x})),
    lambda x: c.Struct("k" / c.Byte, c.Check(this.k < 99), "twice" / c.Computed(this.k * 2), "x" / x),
    lambda x: c.Struct("k" / c.Byte, c.StopIf(this.k > 9), "x" / x),
    lambda x: c.Struct("k" / c.Byte, "x" / c.Struct("x" / x, "top" / c.Computed(lambda context: "k" in context._root))),
    lambda x: c.Struct("ks" / c.Byte[2], "x" / fields.Each(this.ks, c.If(this.item > 3, x), "each")),
    lambda x: c.Array(2, c.Struct("d" / c.Bytes(this._index), "x" / x)),
    lambda x: c.Struct(
        "h" / c.Struct("w" / c.Byte), "b" / c.Struct("d" / c.Bytes(lambda ctx: 9 - ctx._.h.w * 2), "x" / x)
    ),
    lambda x: c.Struct("k" / c.Enum(c.Byte, a=1, b=2), "x" / c.If(lambda ctx: ctx.k.intvalue > 1, x)),
    lambda x: c.Struct("n" / c.Byte, "d" / c.Bytes(lambda ctx: min(ctx.n, 3) if ctx.n else 1), "x" / x),
    lambda x: c.FocusedSeq("x", c.Const(b"!"), "x" / x),
    lambda x: c.Optional(c.Struct(c.Const(b"\xfe\xed"), "x" / x)),
    lambda x: c.LazyBound(lambda: x),
    lambda x: x * (lambda value, context: None),
]

schemas = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=4).map(lambda members: c.Struct(*_named(members))),
        st.lists(inner, min_size=1, max_size=3).map(lambda members: c.Sequence(*members)),
        st.builds(lambda wrap, x: wrap(x), st.sampled_from(WRAPPERS), inner),
        st.builds(lambda wrap, x: wrap(x), st.sampled_from(WRAPPERS), inner),
    ),
    max_leaves=10,
)
