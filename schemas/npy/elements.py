"""The element types that a .npy header can name."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import numpy as np

from ..fields import Malformed

EXAMPLES: list[Any] = [
    *["<f4", "<f2", "<f8", "<f4", "|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<c8", "<c16"],
    *["|S3", "|V2", "<M8[D]", "<m8[s]", [("id", "<i2"), ("pair", [("x", ">f4", (2,)), ("tag", "|S1")])]],
]


@lru_cache(maxsize=256)
def _named_type(text: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|=]?(?!a)[\w?]+(\[[0-9]*[A-Za-z]+\])?", text):
        raise ValueError("it is not a byte order, a kind and a size")
    return np.dtype(text)


def _record_type(descr: Any) -> np.dtype[Any]:
    if not isinstance(descr, list):
        return _named_type(descr)
    for member in descr:
        _record_type(member[1])
    return np.lib.format.descr_to_dtype(descr)


def element_type(descr: Any) -> np.dtype[Any]:
    """The dtype that a `descr` names."""
    try:
        return _named_type(descr) if type(descr) is str else _record_type(descr)
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise Malformed(f"{descr!r:.80} is not a dtype: {error!s:.80}", field=".descr") from None
