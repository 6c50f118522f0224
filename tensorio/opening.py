"""From a source to a `Model`: finding the model in a folder, and recognising its format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from tensorio import registry
from tensorio.errors import Error, FormatError
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.model import Model


def open(
    source: SourceLike,
    *,
    format: str | None = None,
    strict: bool = True,
    header_only: bool = False,
    root: PathLike | None = None,
    in_memory: bool = False,
    **options: Any,
) -> Model:
    """Open a model. This reads its headers and touches no weight.

    source: a path, a folder that holds one model, a buffer, a binary file, or a mapping of relative names to buffers
        with the entry first.
    format: the format's name. By default it is recognised from the content, then from the suffix.
    strict: if False, bytes that nothing accounts for are kept instead of refused.
    header_only: list the tensors without their values. Works when the weights are missing or cut short.
    root: a folder within which the model may name files, besides its own.
    in_memory: read the files instead of mapping them, for files that another program may overwrite or truncate.
    options: those of the format.
    """
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        source = _only_model(os.fspath(source))
    files = Source(source, root, in_memory)
    adapter: type[Model] = registry.adapter(format or recognise(files))
    return adapter(files, strict=strict, header_only=header_only, **options)


def recognise(source: Source) -> str:
    """The format of a source, by content and then by suffix."""
    if found := _by_content(source):
        return found
    if suggested := registry.by_suffix(source.entry)[0]:
        return suggested
    known = ", ".join(sorted(registry.names()))
    cause = "is empty" if not source.data else f"is in none of the formats that tensorio reads ({known})"
    raise source.error(cause, offset=0, kind="unknown-format")


def _by_content(source: Source) -> str | None:
    def likeliest_first() -> Iterator[str]:
        yield from filter(None, registry.by_suffix(source.entry)[:1])
        yield from reversed(registry.names()[len(registry.BUILT_IN) :])
        yield from registry.BUILT_IN

    return next((name for name in likeliest_first() if registry.adapter(name).recognises(source)), None)


def find_models(folder: str) -> list[str]:
    """The entry files of the models directly in a folder, damaged ones included."""
    entries: list[str] = []
    companions: set[str] = set()
    # An index or a manifest comes before the shards that it names, so those are never opened on their own.
    for name in sorted(os.listdir(folder), key=lambda name: (not name.lower().endswith(".json"), name)):
        path = os.path.join(folder, name)
        format, suffix = registry.by_suffix(name)
        if format is None or suffix == ".bin" or name in companions or not os.path.isfile(path):
            continue
        try:
            source = Source(path)
            if suffix in registry.VAGUE_SUFFIXES and not (_is_usual_entry(name) or _by_content(source)):
                continue
            with registry.adapter(recognise(source))(source, header_only=True, strict=False) as model:
                companions.update(set(model.files) - {name})
        except FormatError:
            pass
        entries.append(name)
    return [os.path.join(folder, name) for name in entries if name not in companions]


def _is_usual_entry(name: str) -> bool:
    return name.lower() == "model.json" or name.lower().endswith("weights_manifest.json")


def _only_model(folder: str) -> str:
    found = find_models(folder)
    if len(found) != 1:
        names = ", ".join(repr(os.path.basename(path)) for path in found[:8])
        raise Error(
            f"the folder {folder!r} holds " + (f"{len(found)} models; name one: {names}" if found else "no model")
        )
    return found[0]
