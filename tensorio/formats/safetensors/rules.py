"""What the reference reader refuses in a file that parses."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from tensorio.errors import Finding
from tensorio.formats import hub_index
from tensorio.formats.safetensors.read import Safetensors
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
        for key, is_same in repeated_keys(file["header"]):
            values = "the same value" if is_same else "different values"
            message = f"the header has the key {key!r} twice, with {values}; `safetensors` refuses that"
            yield Finding("runtime-rule", message, source.label(name), 8)


def _has_lone_surrogate(header: Any) -> bool:
    if not re.search(rb"\\u[dD][89a-fA-F]", header.text):
        return False
    return re.search("[\ud800-\udfff]", json.dumps(header.value, ensure_ascii=False)) is not None


def repeated_keys(header: Any) -> Iterator[tuple[str, bool]]:
    """The declared keys that an object has twice, and whether with one value. A tensor's name may be repeated."""
    members, count = list(safetensors.Entry.members), len(safetensors.entries_of(header))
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
