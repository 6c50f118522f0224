"""What the reference reader refuses in a file that parses, and mending it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from tensorio.adapter.format import Repaired, build
from tensorio.adapter.parsed import Changes
from tensorio.errors import Error, Finding
from tensorio.formats import hub_index
from tensorio.formats.safetensors import write
from tensorio.formats.safetensors.read import Safetensors, metadata_of
from tensorio.schemas import safetensors

_Pairs = list[tuple[str, Any]]


def findings(parsed: Safetensors) -> Iterator[Finding]:
    source = parsed.reader.source
    if parsed.index:
        yield from hub_index.findings(source, parsed.index)
    for name, file in parsed.shards.items():
        if _has_lone_surrogate(file["header"]):
            message = "the header escapes half of a surrogate pair, which is no text; `safetensors` refuses that"
            yield Finding("runtime-rule", message, source.label(name), 8)
        for key, is_same in _repeated_keys(file["header"]):
            values = "the same value" if is_same else "different values"
            message = f"the header has the key {key!r} twice, with {values}; `safetensors` refuses that"
            yield Finding("runtime-rule", message, source.label(name), 8)


def _has_lone_surrogate(header: Any) -> bool:
    if not re.search(rb"\\u[dD][89a-fA-F]", header.text):
        return False
    return re.search("[\ud800-\udfff]", json.dumps(header.value, ensure_ascii=False)) is not None


def _repeated_keys(header: Any) -> Iterator[tuple[str, bool]]:
    """The declared keys that an object has twice, and whether with one value. A tensor's name may be repeated."""
    members, count = list(safetensors.Entry.members), len(safetensors.HeaderText.columns(header).keys)
    limits = {safetensors.METADATA: 1} | dict.fromkeys(members, count)
    if all(header.text.count(b'"%s"' % key.encode()) <= most for key, most in limits.items()):
        return
    top: _Pairs = json.loads(header.text.rstrip(b"\0"), object_pairs_hook=list)
    entries = [value for key, value in top if key != safetensors.METADATA and value and type(value[0]) is tuple]
    for pairs, keys in [(top, [safetensors.METADATA]), *((entry, members) for entry in entries)]:
        for key in keys:
            values = [value for name, value in pairs if name == key]
            if len(values) > 1:
                yield key, all(value == values[0] for value in values)


def repaired(name: str, parsed: Safetensors) -> Repaired:
    actions: list[str] = []
    files = dict(parsed.shards)
    for shard, file in parsed.shards.items():
        if mends := list(_mends(shard, file, parsed)):
            actions += mends
            metadata = {key: _as_text(value) for key, value in metadata_of(file).items() if value is not None}
            stored = [tensor for tensor in parsed.tensors if tensor.file == shard]
            files[shard] = write.laid_out(stored, metadata, safetensors.entries_of(file["header"]))
    if not parsed.index:
        return Repaired({name: build(safetensors.File, files[parsed.files[0]])}, actions)
    actions += [f"removed {key!r} from the index, since no shard has it" for key in parsed.index.absent]
    changes = Changes(parsed.tensors, lambda: parsed.container["index"].value.get("metadata", {}), parsed)
    return Repaired(write.indexed(name, files, changes, parsed, anew=bool(actions)), actions)


def _mends(name: str, file: Any, parsed: Safetensors) -> Iterator[str]:
    """What laying a file out anew would mend."""
    header = file["header"]
    for key, is_same in _repeated_keys(header):
        if not is_same:
            raise Error(f"the header of {name!r} has two values for {key!r}, and nothing says which is right")
        yield f"dropped the repeated key {key!r} of {name!r}"
    for key, value in metadata_of(file).items():
        if value is None:
            yield f"dropped the metadata {key!r} of {name!r}, which was null"
        elif not isinstance(value, str):
            yield f"turned the metadata {key!r} of {name!r} into the string {_as_text(value)!r:.60}"
    if header.text.endswith(b"\0"):
        yield f"padded the header of {name!r} with spaces instead of zeros"
    if len(file["surplus"]):
        yield f"dropped {len(file['surplus']):,} bytes after the last tensor of {name!r}"
    if name in parsed.untiled:
        yield f"laid the tensors of {name!r} end to end, each with bytes of its own"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
