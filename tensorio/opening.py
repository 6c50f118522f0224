"""From a source to a `Model`: finding the model in a folder, and recognising its format."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from tensorio import registry, screening
from tensorio.collector import Paused
from tensorio.errors import Error, FormatError
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.model import Model
from tensorio.tensor import Tensor

if TYPE_CHECKING:
    from tensorio.diagnosis import Diagnosis

Opener: TypeAlias = Callable[[Source, bool, bool], Model]
Weights: TypeAlias = SourceLike | Model
"""A source, an open model, or a mapping of names to arrays."""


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
    return opened(source_of(source, root, in_memory), opener_for(format, options), strict, header_only)


def open_taking(source: SourceLike, options: dict[str, Any], strict: bool, root: PathLike | None) -> Model:
    """`open` with those of `options` that the source's format reads with. They are taken out of `options`."""
    taken: dict[str, Any] = {}

    def opener(files: Source, strict: bool, header_only: bool) -> Model:
        format = recognise(files)
        known = registry.adapter(format)._read.__kwdefaults__ or {}
        taken.update({name: options.pop(name) for name in known if name in options})
        return opener_for(format, taken)(files, strict, header_only)

    return opened(source_of(source, root), opener, strict)


def source_of(source: SourceLike, root: PathLike | None = None, in_memory: bool = False) -> Source:
    """The files of a source. A folder stands for the one model in it."""
    if isinstance(source, Model):
        raise Error("this model is open already; `to_bytes()` gives a source of it")
    try:
        return Source(source, root, in_memory)
    except FormatError:
        if not is_folder(source):
            raise
    return Source(_only_model(os.fspath(source)), root, in_memory)


def opener_for(format: str | None, options: dict[str, Any]) -> Opener:
    """What makes a model of a `Source`, given `strict` and `header_only`, with no diagnosis."""

    def opener(source: Source, strict: bool, header_only: bool) -> Model:
        adapter: type[Model] = registry.adapter(format or recognise(source))
        return adapter(source, strict=strict, header_only=header_only, **options)

    return opener


def opened(source: Source, opener: Opener, strict: bool, header_only: bool = False) -> Model:
    """The model, or an error that names the cause. Files that were mangled are refused even if they parse."""
    try:
        model = opener(source, strict, header_only)
    except FormatError as symptom:
        raise _diagnosis(source, opener).of_failure(symptom) from symptom.__cause__
    suspects = [] if header_only else screening.suspects(source, model._stored, strict)
    if suspects and (damage := _diagnosis(source, opener).of_model(model, suspects)):
        raise damage
    return model


def _diagnosis(source: Source, opener: Opener) -> Diagnosis:
    from tensorio.diagnosis import Diagnosis

    return Diagnosis(source, opener)


def tensors_of(weights: Weights, **options: Any) -> list[Tensor]:
    """The tensors of a source, a model or a mapping of arrays. `options` are those of `open`."""
    if isinstance(weights, Mapping) and not isinstance(weights, Model) and not _holds_files(weights):
        with Paused():
            return [Tensor.of(*item) for item in weights.items()]
    return list((weights if isinstance(weights, Model) else open(weights, **options))._tensors.values())


def _holds_files(mapping: Mapping[str, Any]) -> bool:
    import mmap

    entry = next(iter(mapping.values()), None)
    return isinstance(entry, bytes | bytearray | memoryview | mmap.mmap) and not hasattr(entry, "dtype")


def recognise(source: Source) -> str:
    """The format of a source, by content and then by suffix."""
    if screening.looks_foreign(source):
        from tensorio.diagnosis import foreign_error

        if error := foreign_error(source):
            raise error
    if found := _by_content(source):
        return found
    if suggested := registry.by_suffix(source.entry)[0]:
        return suggested
    known = ", ".join(sorted(registry.names()))
    cause = "is empty" if not source.data else f"is in none of the formats that tensorio reads ({known})"
    raise source.error(cause, offset=0, kind="unknown-format")


def _by_content(source: Source) -> str | None:
    suggested = registry.by_suffix(source.entry)[0]
    if suggested and registry.adapter(suggested).recognises(source):
        return suggested
    others = [*reversed(registry.names()[len(registry.BUILT_IN) :]), *registry.BUILT_IN]
    return next((name for name in others if registry.adapter(name).recognises(source)), None)


def is_folder(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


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
        except Error:
            from tensorio.diagnosis.impostors import has_foreign_suffix

            if has_foreign_suffix(name):
                continue
        entries.append(name)
    return [os.path.join(folder, name) for name in entries if name not in companions]


def companions_of(path: PathLike) -> set[str]:
    """The absolute paths of a model's files other than its entry, as far as its header can be read."""
    try:
        names = opener_for(None, {})(Source(path), False, True).files
    except Error:
        return set()
    return {os.path.abspath(os.path.join(os.path.dirname(path), name)) for name in names[1:]}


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
