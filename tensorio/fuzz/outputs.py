"""Comparing the values that a loader wrote with those that the model holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.fuzz.corpus import raw_values
from tensorio.ops import opening


class OutputMismatch(NamedTuple):
    kind: str
    """The same for all cases that one bug is likely to spoil."""
    text: str


def difference(folder: str, expected: Mapping[str, Array]) -> OutputMismatch | None:
    """How the loader's output in `folder` is wrong. It may have added a suffix to the path, as `np.savez` does."""
    names = sorted(os.listdir(folder))
    if not names:
        holds_values = any(array.size for array in expected.values())
        return OutputMismatch("absent", "nothing was written to {out}") if holds_values else None
    path = os.path.join(folder, names[0])
    raw = b""
    if len(names) == 1 and os.path.isfile(path):
        with open(path, "rb") as file:
            raw = file.read()
        if _is_raw_form(raw, expected):
            return None
    try:
        with opening.open(path if len(names) == 1 else folder) as model:
            return difference_of_tensors(model, expected)
    except Error:
        return _difference_of_bytes(raw, expected)


def _raw_forms(expected: Mapping[str, Array]) -> list[list[bytes]]:
    """The tensors as they are stored, and with floats of any width as float32."""
    with np.errstate(all="ignore"):
        widened = [array.astype(np.float32) if _is_float(array) else array for array in expected.values()]
    return [list(map(raw_values, expected.values())), list(map(raw_values, widened))]


def _is_float(array: Array) -> bool:
    return not array.dtype.hasobject and codecs.kind_of(codecs.name_of(array.dtype)) == "float"


def _is_raw_form(raw: bytes, expected: Mapping[str, Array]) -> bool:
    """A loader may keep its tensors in any order, such as by name or by offset."""
    stored, widened = _raw_forms(expected)
    if _tiles(raw, stored):
        return True
    # A NaN may lose its bits when it is widened, so those are not compared.
    sizes_agree = len(raw) == sum(map(len, widened))
    if sizes_agree and all(map(_is_float, expected.values())):
        return _tiles(_plain_nans(raw), list(map(_plain_nans, widened)))
    return _tiles(raw, widened)


def _plain_nans(raw: bytes) -> bytes:
    values = np.frombuffer(raw, "<f4")
    return np.where(np.isnan(values), np.float32("nan"), values).tobytes()


def _tiles(raw: bytes, parts: list[bytes]) -> bool:
    """Whether `raw` is the parts end to end, in some order. One part may start another, so this backtracks a little."""
    if len(raw) != sum(map(len, parts)):
        return False
    if raw == b"".join(parts):
        return True
    pending = [(0, sorted(filter(None, parts), key=len))]
    for _ in range(20 * len(parts)):
        if not pending:
            break
        position, left = pending.pop()
        if not left:
            return True
        fitting = {part: index for index, part in enumerate(left) if raw.startswith(part, position)}
        pending += [(position + len(part), left[:index] + left[index + 1 :]) for part, index in fitting.items()]
    return False


def _difference_of_bytes(raw: bytes, expected: Mapping[str, Array]) -> OutputMismatch:
    forms = _raw_forms(expected)
    for parts in forms:
        if len(raw) == sum(map(len, parts)):
            wrong = [name for name, part in zip(expected, parts, strict=True) if part not in raw]
            return OutputMismatch("values", f"{wrong[0]!r:.60} has other values" if wrong else "the values differ")
    return OutputMismatch("values", f"{len(raw):,} bytes were written, not {sum(map(len, forms[0])):,}")


def difference_of_tensors(got: Mapping[str, Array], expected: Mapping[str, Array]) -> OutputMismatch | None:
    """Tensors are paired by name or, if the loader has not kept the names, in order."""
    if len(got) != len(expected):
        return OutputMismatch("count", f"{len(got):,} tensors were loaded, not {len(expected):,}")
    for name, other in zip(expected, expected if set(got) == set(expected) else got, strict=True):
        ours, theirs = expected[name], got[other]
        # Axes of one say nothing about the order of the values, and neither does a flat list.
        if theirs.squeeze().shape != ours.squeeze().shape and theirs.shape != (ours.size,):
            return OutputMismatch("shape", f"{name!r:.60} has the shape {list(theirs.shape)}, not {list(ours.shape)}")
        if not _equal(ours.ravel(), theirs.ravel()):
            return OutputMismatch("values", f"{name!r:.60} has other values")
    return None


def difference_of_result(got: Mapping[str, Array], expected: Mapping[str, Array]) -> OutputMismatch | None:
    """For a Python reader. It may return more than the model's tensors, and must keep all their names or none."""
    kept = {name: got[name] for name in expected if name in got}
    if 0 < len(kept) < len(expected):
        return OutputMismatch("count", f"{next(name for name in expected if name not in kept)!r:.60} is missing")
    return difference_of_tensors(kept if len(kept) == len(expected) else got, expected)


def _equal(ours: Array, theirs: Array) -> bool:
    """Exactly, in whatever dtype the loader holds them. Any NaN equals any other, and text its UTF-8."""
    if ours.dtype.hasobject:
        values = [it.encode(errors="surrogatepass") if isinstance(it, str) else it for it in theirs.tolist()]
        return bool(ours.tolist() == values)
    if ours.dtype == theirs.dtype and raw_values(ours) == raw_values(theirs):
        return True
    if ours.dtype.names or theirs.dtype.names:
        names = ours.dtype.names or ()
        return names == theirs.dtype.names and all(_equal(ours[name].ravel(), theirs[name].ravel()) for name in names)
    with np.errstate(all="ignore"):
        if _is_float(ours) and _is_float(theirs):
            narrowed = ours.astype(np.float32) if theirs.dtype == np.float32 else ours
            return np.array_equal(narrowed.astype(np.float64), theirs.astype(np.float64), equal_nan=True)
        return all(a == b or (a != a and b != b) for a, b in zip(ours.tolist(), theirs.tolist(), strict=True))
