"""Repairing an ONNX model."""

from __future__ import annotations

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired
from tensorio.formats.onnx import external, graph
from tensorio.formats.onnx.moving import ExternalOptions
from tensorio.formats.onnx.read import Onnx
from tensorio.formats.onnx.write import Save
from tensorio.schemas import onnx, protobuf


def repaired(name: str, parsed: Onnx) -> Repaired:
    surplus = protobuf.origin_of(parsed.as_read).surplus
    actions = [padding.dropped(surplus, "after the model")] if len(surplus) else []
    model = protobuf.as_read(parsed.as_read, surplus=False)
    links = {link.site: link for link in parsed.links}
    for record, _, _ in onnx.TENSORS.opened(model, parsed.as_read, sorted(links)):
        actions += _repair_entries(record, links[protobuf.position(record, parsed.as_read) or 0])
    save = Save(name, parsed, model, [])
    stranded = [tensor for tensor in graph.needed_for_shapes(parsed.graph) if tensor.site in links] if links else []
    if stranded:
        actions.append(f"moved small tensors, such as {stranded[0].name!r}, from external data into the model")
    saved = save.laid_out(ExternalOptions()) if stranded else save.in_place(keep_names=name == parsed.files[0])
    return Repaired(saved.files, list(dict.fromkeys(actions)))


def _repair_entries(record: protobuf.Record, link: external.Link) -> list[str]:
    entries = [(entry.key, entry.value) for entry in record.external_data]
    # A key with two different values stays twice. So does an unknown key that may be a misspelling of a missing one.
    is_complete = {"location", "offset", "length"} <= dict(entries).keys()
    spare = {key for key, _ in entries if key not in external.KEYS and (is_complete or key == "basepath")}
    kept = [entry for entry in dict.fromkeys(entries) if entry[0] not in spare]
    actions = ["removed unknown and repeated keys from `external_data`"] if kept != entries else []
    if external.unportable(link.location):
        kept = [(key, link.file if (key, value) == ("location", link.location) else value) for key, value in kept]
        actions.append(f"replaced the location {link.location!r} by a path from the model's folder")
    if actions:
        record.external_data = [{"key": key, "value": value} for key, value in kept]
    return actions
