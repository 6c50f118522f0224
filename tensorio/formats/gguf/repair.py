"""Repairing a GGUF model."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tensorio import codecs
from tensorio.adapter import padding
from tensorio.adapter.format import Repaired
from tensorio.errors import Error
from tensorio.formats.gguf import metadata, precision, rules, write
from tensorio.formats.gguf.metadata import Entry
from tensorio.formats.gguf.read import Gguf
from tensorio.model import counted
from tensorio.tensor import end_of


def repaired(name: str, parsed: Gguf) -> Repaired:
    actions: list[str] = []
    entries = _retyped(_without_repeats(parsed.entries, actions), parsed.orders.plain, actions)
    for file, part in parsed.parts.items():
        own = sorted((tensor for tensor in parsed.tensors if tensor.file == file), key=end_of)
        if len(part["surplus"]):
            if any(bytes(part["padding"] or b"")) or any(bytes(part["final_padding"])):
                cause = "has surplus bytes, and others where padding belongs, so its weights may have been shifted"
                raise parsed.reader.fault(("surplus",), cause, file, kind="surplus-bytes")
            actions.append(padding.dropped(part["surplus"], f"after the last tensor of {file!r}", own))
        if rules.first_out_of_turn(part) is not None:
            padding.require_empty_gaps(parsed.reader.source.read(file), part["data_start"], own)
            actions.append(f"put the tensors of {file!r} end to end, in the order that they are listed")
        keys = part["contents"]["entries"]
        if file != parsed.files[0] and (any(rules.mistyped(keys)) or any(metadata.repeats(keys))):
            actions.append(f"wrote the keys of {file!r} anew")
    version = parsed.container["version"]
    if version == 1:
        version = write.VERSION
        actions.append(f"wrote version {version} for version 1")
    # Under the names that the files give, so that a repeated one is still a fault.
    tensors = [tensor.renamed(stated) for tensor, stated in zip(parsed.tensors, parsed.stated_names, strict=True)]
    if precision.is_for_llama_cpp(entries) and (narrow := set(filter(rules.needs_widening, tensors))):
        tensors = [tensor.encoded(codecs.plain("float32")) if tensor in narrow else tensor for tensor in tensors]
        actions.append(f"widened {counted(len(narrow), 'tensor')} to float32")
    names = write.names_for(name, parsed)
    files = write.laid_out(write.grouped(tensors, len(names), parsed), entries, version, parsed.orders)
    return Repaired(write.built(names, files), actions)


def _without_repeats(entries: list[Entry], actions: list[str]) -> list[Entry]:
    dropped = {index: entries[index]["key"] for index, agrees in metadata.repeats(entries) if agrees}
    actions += (f"dropped a repeat of the key {key!r}" for key in dropped.values())
    return [entry for index, entry in enumerate(entries) if index not in dropped]


def _retyped(entries: list[Entry], order: str, actions: list[str]) -> list[Entry]:
    """The entries with the types that llama.cpp needs, where those hold their values. Only floats are rounded."""
    retyped = {}
    for entry, needed in rules.mistyped(entries):
        key, type = entry["key"], needed.removeprefix("array of ")
        value = metadata.values_of([entry], order)[key]
        if isinstance(value, metadata.LazyArray) or (entry["type"] == "array") != (type != needed):
            continue
        with suppress(Error, ValueError):
            number = float(value) if isinstance(value, str) else value
            retyped[key] = metadata.entry_of(key, codecs.cast(np.asarray(number), np.dtype(type), key), order)
            actions.append(f"made the key {key!r} {needed}")
    return [retyped.get(entry["key"], entry) for entry in entries]
