"""Repairing a safetensors model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired, build
from tensorio.adapter.parsed import Changes
from tensorio.errors import Error
from tensorio.formats import hub_index
from tensorio.formats.safetensors import rules, write
from tensorio.formats.safetensors.read import Safetensors, metadata_of
from tensorio.schemas import safetensors
from tensorio.tensor import end_of

_SAMPLE = 1 << 12


def repaired(name: str, parsed: Safetensors) -> Repaired:
    hub_index.require_same_form(name, parsed, bool(parsed.index))
    actions: list[str] = []
    files = dict(parsed.shards)
    for shard, file in parsed.shards.items():
        if fixes := list(_fixes(shard, file, parsed)):
            actions += fixes
            metadata = {key: _as_text(value) for key, value in metadata_of(file).items() if value is not None}
            stored = [tensor for tensor in parsed.tensors if tensor.file == shard]
            files[shard] = write.laid_out(stored, metadata, safetensors.entries_of(file["header"]))
    if not parsed.index:
        return Repaired({name: build(safetensors.File, files[parsed.files[0]])}, actions)
    actions += hub_index.absent_dropped(parsed.index, sum(tensor.nbytes for tensor in parsed.tensors))
    changes = Changes(parsed.tensors, lambda: parsed.container["index"].value.get("metadata", {}), parsed)
    return Repaired(write.indexed(name, files, changes, parsed, anew=bool(actions)), actions)


def _fixes(name: str, file: Any, parsed: Safetensors) -> Iterator[str]:
    """What laying a file out anew would fix."""
    header = file["header"]
    own = sorted((tensor for tensor in parsed.tensors if tensor.file == name), key=end_of)
    for key, is_same in rules.repeated_keys(header):
        if not is_same:
            raise Error(f"the header of {name!r} has two values for {key!r}, and nothing says which is right")
        yield f"dropped the repeated key {key!r} of {name!r}"
    for key, value in metadata_of(file).items():
        if value is None:
            yield f"dropped the metadata {key!r} of {name!r}, which was null"
        elif not isinstance(value, str):
            yield f"turned the metadata {key!r} of {name!r} into the string {_as_text(value)!r:.60}"
    if header.text.endswith(b"\0"):
        if not any(any(bytes(tensor.payload[:_SAMPLE])) for tensor in own):
            raise Error(f"the zeros in the header of {name!r} go on through its tensors, so nothing was written")
        yield f"padded the header of {name!r} with spaces instead of zeros"
    if len(file["surplus"]):
        yield padding.dropped(file["surplus"], f"after the last tensor of {name!r}", own)
    if name in parsed.untiled:
        padding.require_empty_gaps(parsed.reader.source.read(name), file["data_start"], own)
        yield f"laid the tensors of {name!r} end to end, each with bytes of its own"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
