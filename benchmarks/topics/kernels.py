"""Numeric kernels."""

import numpy as np

from benchmarks.harness import Case, weights
from tensorio import codecs
from tensorio.codecs import half
from tensorio.codecs.affine import Affine
from tensorio.codecs.lookup import look_up

SIZES = {"16M": 1 << 24, "1M": 1 << 20, "32K": 1 << 15}


def cases(folder):
    for label, size in SIZES.items():
        yield from _cases(f"{label} values", weights(size) * np.float32(0.05))


def _cases(label, singles):
    halves = singles.astype(np.float16)
    codec = Affine.fitted("uint8", float(singles.min()), float(singles.max()))
    codes = np.frombuffer(codec.encode(singles), np.uint8)
    table = weights(256)
    yield Case(
        f"float16 to float32, {label}", lambda: half.widen(halves), {"astype": lambda: halves.astype("f4")}, "2.5x"
    )
    yield Case(f"float32 to float16, {label}", lambda: half.narrow(singles), {"astype": lambda: singles.astype("f2")})
    yield Case(
        f"affine uint8 to float32, {label}",
        lambda: codec.decode(codecs.bytes_of(codes), codes.shape),
        {"numpy expression": lambda: (codes * codec.scale + codec.minimum).astype("f4")},
    )
    yield Case(f"table look-up, {label}", lambda: look_up(table, codes), {"indexing": lambda: table[codes]})
