"""Compiled schemas against construct's interpreter."""

from functools import partial
from itertools import pairwise

import construct as c
import numpy as np
from construct import len_, this

import tensorio
from benchmarks.harness import Case
from tensorio import fuzz
from tensorio.compiler import walk
from tensorio.formats import barracuda
from tensorio.schemas import barracuda as barracuda_schema
from tensorio.schemas import fields

OTHERS = {
    "archive directory": c.Struct(
        c.Const(b"DIR1"),
        "name" / c.PascalString(c.Int16ul, "utf8"),
        "method" / c.Enum(c.Int16ul, stored=0, deflated=8),
        "flags" / c.FlagsEnum(c.Byte, hidden=1, locked=2),
        "sizes" / c.Struct("packed" / c.Int64ul, "plain" / c.Int64ul),
        "owner" / c.PaddedString(12, "ascii"),
        "extra_size" / c.Rebuild(c.Int16ul, len_(this.extra)),
        "extra" / c.Bytes(this.extra_size),
    ),
    "network packets": c.Struct(
        "head" / c.BitStruct("version" / c.Nibble, "words" / c.Nibble, "urgent" / c.Flag, "rest" / c.BitsInteger(15)),
        "protocol" / c.Enum(c.Byte, tcp=6, udp=17),
        "addresses" / c.Int32ub[2],
        "ports" / c.Switch(this.protocol, {"tcp": c.Struct("from" / c.Short, "to" / c.Short), "udp": c.Short}),
        "pointer" / c.If(this.head.urgent, c.Short),
        "payload" / c.Prefixed(c.VarInt, c.GreedyBytes),
    ),
    "mesh": c.Struct(
        "name" / c.CString("utf8"),
        "vertices" / c.PrefixedArray(c.Int32ul, c.Struct("at" / c.Float32l[3], "u" / c.Float32l, "v" / c.Float32l)),
        "faces" / c.PrefixedArray(c.Int32ul, c.Sequence(c.Int16ul, c.Int16ul, c.Int16ul, c.Padding(2))),
    ),
    "records sized by a lambda": c.Struct(
        "id" / c.Int32ul,
        "width" / c.Byte,
        "height" / c.Byte,
        "origin" / c.Struct("x" / c.Int16sl, "y" / c.Int16sl),
        "cells" / c.Bytes(lambda context: context.width * context.height),
    ),
}


def in_stock_constructs(field):
    """A schema with construct's own counted lists and strings in place of ours, which interpret faster."""
    if isinstance(field, fields.Counted):
        return c.PrefixedArray(field.countfield, in_stock_constructs(field.subcon))
    if isinstance(field, fields.DotNetString):
        return c.PascalString(c.Int32sl, "utf8")
    return walk.rewritten(field, lambda _, child: in_stock_constructs(child))


def both_ways(name, schemas, data):
    """`schemas` are the ones to interpret, by name. The first is also compiled."""
    compiled = tensorio.compile(next(iter(schemas.values())))
    value = compiled.parse(data)
    parsers = {label: partial(schema.parse, data) for label, schema in schemas.items()}
    builders = {label: partial(schema.build, value) for label, schema in schemas.items()}
    yield Case(f"parse {name}", partial(compiled.parse, data), parsers, "10x")
    yield Case(f"build {name}", partial(compiled.build, value), builders, "10x")


def cases(folder):
    names = [f"block_{n}/dense" for n in range(1001)]
    layers = [barracuda.Layer(b, "Dense", [a], [f"{b}/W", f"{b}/b"]) for a, b in pairwise(names)]
    tensors = {name: np.ones((1, 1, 1, 2)) for layer in layers for name in layer.tensors}
    model = barracuda.build(layers, tensors, inputs={names[0]: [-1, 1, 1, 2]}, outputs=names[-1:])
    schemas = {
        "interpreter": barracuda_schema.File,
        "with stock constructs": in_stock_constructs(barracuda_schema.File),
    }
    yield from both_ways("Barracuda, 1,000 layers", schemas, model.to_bytes()["model.nn"])
    for name, record in OTHERS.items():
        schema = c.PrefixedArray(c.Int32ul, record)
        data = schema.build([fuzz.sample(record, seed) for seed in range(50)] * 10)
        yield from both_ways(f"{name}, 500 records", {"interpreter": schema}, data)
