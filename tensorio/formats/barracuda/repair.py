"""Repairing a Barracuda model."""

from __future__ import annotations

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired, build
from tensorio.adapter.options import CastOptions
from tensorio.formats.barracuda import rules, write
from tensorio.formats.barracuda.read import SINGLE, Barracuda
from tensorio.schemas import barracuda
from tensorio.tensor import end_of


def repaired(name: str, parsed: Barracuda) -> Repaired:
    file, actions = parsed.container, []
    if len(file["surplus"]):
        actions.append(padding.dropped(file["surplus"], "after the model", sorted(parsed.tensors, key=end_of)))
        file = {**file, "surplus": b""}
    # A key with different values stays repeated, so the result is refused.
    distinct = list({(item["key"], item["value"]): item for item in rules.properties(file)}.values())
    if len(distinct) < len(rules.properties(file)):
        file = {**file, "trailer": {**file["trailer"], "metadata": distinct}}
        actions.append("kept one of each repeated metadata key")
    if halves := rules.misread_halves(parsed):
        file = write.recoded(file, parsed.tensors, SINGLE, CastOptions())
        actions.append(f"widened {len(halves):,} float16 tensors to float32")
    if file["version"] not in barracuda.LOADED_VERSIONS:
        actions.append(f"rewrote version {file['version']} as version 20")
        file = write.as_newest(file)
    return Repaired({name: build(barracuda.File, file)}, actions)
