"""Finding the models in a folder."""

from __future__ import annotations

import os

from tensorio.adapter import registry
from tensorio.adapter.format import parse
from tensorio.errors import Error
from tensorio.files.source import PathLike, Source
from tensorio.ops.diagnosis.impostors import has_foreign_suffix


def find_models(folder: str) -> list[str]:
    """The entry files of the models directly in a folder, damaged ones included."""
    entries: list[str] = []
    companions: set[str] = set()
    # An index or a manifest comes before the shards that it names, so those are never opened on their own.
    for name in sorted(os.listdir(folder), key=lambda name: (not name.lower().endswith(".json"), name)):
        path = os.path.join(folder, name)
        if not registry.by_suffix(name) or name in companions or not os.path.isfile(path):
            continue
        if name.startswith("._"):  # what macOS keeps of a file's attributes on a foreign disk
            continue
        try:
            source = Source(path)
            vague = registry.suffix_of(name) in registry.VAGUE_SUFFIXES
            if vague and not (_is_usual_entry(name) or registry.by_content(source)):
                continue
            files = parse(registry.recognise(source), source, strict=False, header_only=True).files
            if vague and files[0] != name:  # a companion, which led to its entry
                continue
            companions.update(set(files) - {name})
        except Error:
            if has_foreign_suffix(name):
                continue
        entries.append(name)
    return [os.path.join(folder, name) for name in entries if name not in companions]


def companions_of(path: PathLike) -> set[str]:
    """The absolute paths of a model's files other than its entry, as far as its header can be read."""
    try:
        source = Source(path)
        names = parse(registry.recognise(source), source, strict=False, header_only=True).files
    except Error:
        return set()
    return {os.path.abspath(os.path.join(os.path.dirname(path), name)) for name in names[1:]}


def _is_usual_entry(name: str) -> bool:
    return name.lower() == "model.json" or name.lower().endswith("weights_manifest.json")


def only_model(folder: str) -> str:
    found = find_models(folder)
    if len(found) != 1:
        names = ", ".join(repr(os.path.basename(path)) for path in found[:8])
        holds = f"{len(found)} models; name one: {names}" if found else "no model"
        raise Error(f"the folder {folder!r} holds {holds}")
    return found[0]
