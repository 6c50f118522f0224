"""Tensors as GGUF files: over the old bytes where they fit, and otherwise as gguf-py lays them out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import is_

from tensorio import codecs
from tensorio.adapter import placing, shards
from tensorio.adapter.format import Files, build
from tensorio.adapter.parsed import Changes
from tensorio.errors import Error
from tensorio.formats.gguf import ggml_types, metadata, parts, precision
from tensorio.formats.gguf.ggml_types import Orders
from tensorio.formats.gguf.metadata import FILE_TYPE, Entry, integer
from tensorio.formats.gguf.options import WriteOptions
from tensorio.formats.gguf.read import Gguf, Part
from tensorio.schemas import gguf
from tensorio.tensor import Tensor

VERSION = 3
_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9}
_FILE_TYPES |= {"TQ1_0": 36, "TQ2_0": 37, "MXFP4": 38}
"""llama.cpp's number for a model that is mostly of one type."""
_QUANTIZATION_VERSION = {"key": "general.quantization_version", "type": "uint32", "value": 2}
"""The specification demands this entry of a file with quantized tensors."""


def write(name: str, changes: Changes, base: Gguf | None, options: WriteOptions) -> Files:
    names = names_for(name, base)
    entries = metadata.entries_of(changes.metadata, "<") if base is None else _edited_entries(changes, base)
    tensors = precision.retyped(changes.tensors, entries, options, base.orders if base else Orders())
    if precision.is_for_llama_cpp(entries):
        as_read = set(base.tensors if base else ())
        tensors = [tensor if tensor in as_read else _for_llama_cpp(tensor) for tensor in tensors]
    if options.quantize and integer(entries, str(_QUANTIZATION_VERSION["key"])) is None:
        entries = [*entries, _QUANTIZATION_VERSION]
    if base is None:
        return built(names, laid_out(cut(tensors, len(names)), entries, VERSION, Orders()))
    if all(map(is_, tensors, changes.tensors)) and _lies_as_read(len(names), entries, changes, base):
        return built(names, _overlaid(entries, changes, base))
    if _was_listed_anew(base):
        raise Error("changes to the tensors in `container` cannot be saved along with edits that move tensors")
    if integer(entries, FILE_TYPE) == base.file_type:  # one that the user set stays
        entries = _with_file_type(entries, base.tensors, tensors)
    return built(names, laid_out(grouped(tensors, len(names), base), entries, base.container["version"], base.orders))


def names_for(name: str, base: Gguf | None) -> list[str]:
    """The files of a model that is saved as `name`."""
    names = base.files if base and name == base.files[0] else parts.names_of_all(name)
    if names[0] != name:
        raise Error(f"a split GGUF model is saved under the name of its first part, {names[0]!r}")
    return names


def _edited_entries(changes: Changes, base: Gguf) -> list[Entry]:
    """The first file's entries with the edits of `metadata`. Those that no edit touched are the parsed ones."""
    if not changes.metadata_changed:
        return base.entries
    old, read = {entry["key"]: entry for entry in base.entries}, changes.metadata_as_read
    edited = [
        old[key]
        if key in old and key in read and value is read[key]
        else metadata.entry_of(key, value, base.orders.plain, old.get(key))
        for key, value in changes.metadata.items()
    ]
    for key in parts.KEY_TYPES if len(base.files) > 1 else ():
        if key not in changes.metadata and key in old:
            edited.append(old[key])
        elif integer(edited, key) != integer(base.entries, key):
            raise Error(f"metadata {key!r} cannot be edited: the name that a model is saved under sets its parts")
    return edited


def _for_llama_cpp(tensor: Tensor) -> Tensor:
    """A new or changed tensor in a form that llama.cpp computes with."""
    if cause := ggml_types.beyond_limits(tensor.name, tensor.shape):
        raise Error(f"tensor {tensor.name!r} {cause}, so llama.cpp would not load this model")
    if tensor.codec.dtype_name == "float64":
        raise Error(f"tensor {tensor.name!r}: llama.cpp crashes on float64 values; pass `dtype='float32'`")
    if tensor.codec.dtype_name in ("float16", "bfloat16") and precision.needs_f32(tensor):
        return tensor.encoded(codecs.plain("float32"))
    return tensor


def _lies_as_read(count: int, entries: list[Entry], changes: Changes, base: Gguf) -> bool:
    """Whether every tensor keeps its file, offset and type."""
    return (
        count == len(base.files)
        and (count > 1 or parts.count_in(entries) == 1)
        and gguf.alignment_of(entries) == base.container["alignment"]
        and not changes.restructured
        and not any(ggml_types.is_encoded(old) and new.codec is not old.codec for old, new in changes.edits)
        and not any(ggml_types.is_quantized(new) and new.codec is not old.codec for old, new in changes.edits)
    )


def _overlaid(entries: list[Entry], changes: Changes, base: Gguf) -> list[Part]:
    old = base.parts
    starts = {name: part["data_start"] for name, part in old.items()}
    data = placing.overlaid({name: part["data"] for name, part in old.items()}, changes, base, starts)
    files = [{**old[name], "data": data[name]} for name in base.files]
    files[0]["contents"] = {**files[0]["contents"], "entries": entries}
    return files


def _was_listed_anew(base: Gguf) -> bool:
    """Whether the user has changed the list of tensors in `container`."""
    now = [
        (info["name"], tuple(info["dimensions"])[::-1], ggml_types.codec_of(info["type"], base.orders), info["offset"])
        for info in base.container["contents"]["tensors"]
    ]
    pairs = zip(base.stated_names, base.tensors, strict=True)
    return now != [(name, old.shape, old.codec, old.start) for name, old in pairs if old.file == base.files[0]]


def _with_file_type(entries: list[Entry], before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Entry]:
    """The entries with a `FILE_TYPE` that still holds, if most values have gone over to another type."""
    if not (before and after) or integer(entries, FILE_TYPE) is None:
        return entries
    commonest = _commonest(after)
    if commonest not in {*ggml_types.PLAIN, *_FILE_TYPES} or commonest == _commonest(before):
        return entries
    if commonest not in _FILE_TYPES:
        return [entry for entry in entries if entry["key"] != FILE_TYPE]
    return [{**entry, "value": _FILE_TYPES[commonest]} if entry["key"] == FILE_TYPE else entry for entry in entries]


def _commonest(tensors: Sequence[Tensor]) -> str:
    """The dtype, or the quantized type, that holds the most values."""
    counts = Counter[str]()
    for tensor in tensors:
        counts[tensor.encoding if ggml_types.is_quantized(tensor) else tensor.codec.dtype_name] += tensor.size
    return counts.most_common(1)[0][0]


def grouped(tensors: list[Tensor], count: int, base: Gguf) -> list[list[Tensor]]:
    """The tensors of each part. If the parts are as many as before, a tensor stays in its own; new ones go last."""
    if count != len(base.files):
        return cut(tensors, count)
    return list(shards.regrouped(base.files, base.tensors, tensors).values())


def cut(tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
    """`count` runs of tensors of about the same size."""
    groups: list[list[Tensor]] = [[] for _ in range(count)]
    starts = list(accumulate((tensor.nbytes for tensor in tensors), initial=0))
    for tensor, start in zip(tensors, starts, strict=False):
        groups[(start + tensor.nbytes // 2) * count // (starts[-1] + 1)].append(tensor)
    return groups


def laid_out(groups: Sequence[Sequence[Tensor]], entries: list[Entry], version: int, orders: Orders) -> list[Part]:
    """One file for each group of tensors. The first has the entries."""
    if parts.count_in(entries) > 1 or len(groups) > 1:
        entries = [entry for entry in entries if entry["key"] not in parts.KEY_TYPES]
    if len(groups) == 1:
        return [_part(groups[0], entries, version, orders)]
    files, total = [], sum(map(len, groups))
    for number, group in enumerate(groups):
        values = {parts.NUMBER: number, parts.COUNT: len(groups), parts.TOTAL: total}
        own = [{"key": key, "type": type, "value": values[key]} for key, type in parts.KEY_TYPES.items()]
        files.append(_part(group, own if number else entries + own, version, orders))
    return files


def _part(tensors: Sequence[Tensor], entries: list[Entry], version: int, orders: Orders) -> Part:
    stored = [ggml_types.stored(tensor, orders) for tensor in tensors]
    offsets, data = placing.end_to_end([payload for _, payload in stored], gguf.alignment_of(entries))
    infos = [
        {"name": tensor.name, "dimensions": tensor.shape[::-1], "type": type, "offset": offset}
        for tensor, (type, _), offset in zip(tensors, stored, offsets, strict=True)
    ]
    return {"version": version, "contents": {"entries": entries, "tensors": infos}, "data": data}


def built(names: list[str], files: list[Part]) -> Files:
    return {name: build(gguf.File, file) for name, file in zip(names, files, strict=True)}
