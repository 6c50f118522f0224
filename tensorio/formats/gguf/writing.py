"""Laying out new files, and naming the parts of a split model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tensorio.errors import Error
from tensorio.formats.gguf import storage
from tensorio.model import Files, build
from tensorio.schemas import fields, gguf
from tensorio.tensor import Tensor

NUMBER, COUNT, TOTAL = "split.no", "split.count", "split.tensors.count"
SPLIT_KEYS = {NUMBER: "uint16", COUNT: "uint16", TOTAL: "int32"}
FILE_TYPE = "general.file_type"
_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32}
"""llama.cpp's number for a model that is mostly plain values of a dtype."""
_PART = r"(?is)(.*-)([0-9]{5})(-of-([0-9]{5})\.gguf)"


def part_names(name: str) -> list[str]:
    """The names of all parts, if this is the name of one; else just `name`."""
    match = re.fullmatch(_PART, name)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [name]
    return [f"{match[1]}{number:05}{match[3]}" for number in range(1, int(match[4]) + 1)]


def new_names(name: str) -> list[str]:
    """The files of a model that is saved as `name`."""
    names = part_names(name)
    if names[0] != name:
        raise Error(f"a split GGUF model is saved under the name of its first part, {names[0]!r}")
    return names


def declared(entries: Any, key: str) -> int | None:
    """The value of a key, if it is there and is an integer."""
    return next((e["value"] for e in entries if e["key"] == key and "int" in e["type"]), None)


def with_file_type(entries: list[Any], before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Any]:
    """The entries with a `FILE_TYPE` that still holds, if most values have gone over to some plain type."""
    if not (before and after) or declared(entries, FILE_TYPE) is None:
        return entries
    commonest = _commonest(after)
    if commonest not in storage.PLAIN or commonest == _commonest(before):
        return entries
    if commonest not in _FILE_TYPES:
        return [entry for entry in entries if entry["key"] != FILE_TYPE]
    return [{**entry, "value": _FILE_TYPES[commonest]} if entry["key"] == FILE_TYPE else entry for entry in entries]


def _commonest(tensors: Sequence[Tensor]) -> str:
    """The dtype, or the quantized type, that holds the most values."""
    counts = Counter[str]()
    for tensor in tensors:
        counts[tensor.encoding if storage.is_quantized(tensor) else tensor.codec.dtype_name] += tensor.size
    return counts.most_common(1)[0][0]


def cut(tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """`count` runs of tensors of about the same size."""
    groups: list[list[Tensor]] = [[] for _ in range(count)]
    starts = list(accumulate((tensor.nbytes for tensor in tensors), initial=0))
    for tensor, start in zip(tensors, starts, strict=False):
        groups[(start + tensor.nbytes // 2) * count // (starts[-1] + 1)].append(tensor)
    return groups


def laid_out(groups: Sequence[Sequence[Tensor]], entries: list[Any], version: int, orders: storage.Orders) -> list[Any]:
    """One value of `gguf.File` for each group of tensors. The first has the entries."""
    if (declared(entries, COUNT) or 0) > 1 or len(groups) > 1:
        entries = [entry for entry in entries if entry["key"] not in SPLIT_KEYS]
    if len(groups) == 1:
        return [_file(groups[0], entries, version, orders)]
    files = []
    for number, group in enumerate(groups):
        values = {NUMBER: number, COUNT: len(groups), TOTAL: sum(map(len, groups))}
        own = [{"key": key, "type": type, "value": values[key]} for key, type in SPLIT_KEYS.items()]
        files.append(_file(group, own if number else entries + own, version, orders))
    return files


def built(names: list[str], files: list[Any]) -> Files:
    return {name: build(gguf.File, file) for name, file in zip(names, files, strict=True)}


def _file(tensors: Sequence[Tensor], entries: list[Any], version: int, orders: storage.Orders) -> dict[str, Any]:
    alignment = gguf.alignment_of(entries)
    zeros = memoryview(bytes(alignment))
    infos: list[Any] = []
    parts: list[fields.Payload] = []
    end = 0
    for tensor in tensors:
        type, payload = storage.stored(tensor, orders)
        if gap := -end % alignment:
            parts.append(zeros[:gap])
        infos.append({"name": tensor.name, "dimensions": tensor.shape[::-1], "type": type, "offset": end + gap})
        parts.append(payload)
        end += gap + len(payload)
    return {"version": version, "contents": {"entries": entries, "tensors": infos}, "data": fields.Rope(parts)}
