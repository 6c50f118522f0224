"""From a source to a `Model`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeGuard, cast

from tensorio.adapter import checksums, read_back, registry
from tensorio.adapter.options import names_of
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import Error, FormatError
from tensorio.files import places
from tensorio.files.local import Access
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.model import Model, Opener, model_of
from tensorio.ops import quick_checks

SOURCE_OPTIONS = ("strict", "root", "in_memory", "mmap", "storage_options")
"""The options of `open` that hold for a source of any format."""


def open(
    source: SourceLike,
    *,
    format: str | None = None,
    strict: bool = True,
    header_only: bool = False,
    root: PathLike | None = None,
    in_memory: bool = False,
    mmap: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Open a model. This reads its headers and touches no weight.

    source: a path or URL, a folder that holds one model, a buffer, a binary file, or a mapping of relative names to
        buffers with the entry first.
    format: the format's name, or `module:Class`. By default it is recognised from the content, then from the suffix.
    strict: if False, faults that leave the weights intact, such as surplus bytes, are not refused.
    header_only: list the tensors without their values. Works when the weights are missing or cut short.
    root: a folder within which the model may name files, besides its own.
    in_memory: read the whole files now, so that the model no longer depends on them.
    mmap: make arrays views of the file's pages. The file must then not be overwritten while they live.
    storage_options: passed to fsspec for a URL.
    options: those of the format.
    """
    files = source_of(source, root, Access(in_memory, mmap, storage_options))
    return opened(files, opener_for(format, options), strict, header_only)


def open_taking(source: SourceLike, options: dict[str, Any]) -> Model:
    """`open` with those of `options` that are for opening this source. They are taken out of `options`."""
    strict, root, access = options.pop("strict", True), options.pop("root", None), _access_taking(options)
    taken: dict[str, Any] = {}
    named = options.pop("source_format", None)

    def opener(files: Source, strict: bool, header_only: bool) -> Model:
        format = registry.get(named) if named else recognise(files)
        taken.update({name: options.pop(name) for name in names_of(format.ReadOptions) if name in options})
        return model_of(format, files, strict, header_only, taken)

    return opened(source_of(source, root, access), opener, strict)


def _access_taking(options: dict[str, Any]) -> Access:
    return Access(options.pop("in_memory", False), options.pop("mmap", False), options.pop("storage_options", None))


@contextmanager
def using(source: SourceLike | Model, **options: Any) -> Iterator[Model]:
    """The model of a source, for reading its values, and closed afterwards. One that is open already stays so.

    Its checksums are verified first. `options` are those of `open`.
    """
    if isinstance(source, Model):
        read_back.require_sound(source.binding.parsed)
        yield source
        return
    files = source_of(source, options.pop("root", None), _access_taking(options))
    format, strict, header_only = (
        options.pop("format", None),
        options.pop("strict", True),
        options.pop("header_only", False),
    )
    with opened(files, opener_for(format, options), strict, header_only) as model:
        checksums.verify(model.binding.parsed.reader)
        yield model


def source_of(source: SourceLike, root: PathLike | None = None, access: Access | None = None) -> Source:
    """The files of a source. A folder stands for the one model in it."""
    if isinstance(source, Model):
        raise Error("this model is open already; `to_bytes()` gives a source of it")
    try:
        return Source(source, root, access)
    except FormatError as error:
        if error.kind == "missing-file" and (prefix := checkpoint_prefix_error(source)):
            raise prefix from None
        if error.kind not in ("missing-file", "unreadable") or not places.is_folder(
            source, access and access.storage_options
        ):
            raise
    from tensorio.ops.finding import only_model

    return Source(only_model(os.fspath(source), access), root, access)


def checkpoint_prefix_error(source: object) -> FormatError | None:
    """TensorFlow names a checkpoint by what its files' names start with, such as `model.ckpt`. That is no file."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(f"{os.fspath(source)}.index"):
        return None
    from tensorio.ops.diagnosis.impostors import TENSORFLOW_WAY_OUT

    cause = f"is the prefix of a TensorFlow checkpoint, which tensorio does not read. {TENSORFLOW_WAY_OUT}"
    return FormatError(cause, os.fspath(source), kind="unsupported-format")


def opener_for(format: str | None, options: Mapping[str, Any]) -> Opener:
    """What makes a model of a `Source`, given `strict` and `header_only`, with no diagnosis."""

    def opener(source: Source, strict: bool, header_only: bool) -> Model:
        return model_of(registry.get(format) if format else recognise(source), source, strict, header_only, options)

    return opener


def opened(source: Source, opener: Opener, strict: bool, header_only: bool = False) -> Model:
    """As `diagnosed`, but an error closes the files."""
    try:
        return diagnosed(source, opener, strict, header_only)
    except BaseException:
        source.close()  # the traceback, which the caller may keep, must not hold the files
        raise


def diagnosed(source: Source, opener: Opener, strict: bool, header_only: bool = False) -> Model:
    """The model, or an error that names the cause. Files that were mangled are refused even if they parse."""
    try:
        model = opener(source, strict, header_only)
    except FormatError as symptom:
        from tensorio.ops.diagnosis.causes import Diagnosis

        raise Diagnosis(source, opener).of_failure(symptom) from symptom.__cause__
    if not header_only and (suspects := quick_checks.suspects(model.binding.parsed)):
        from tensorio.ops.diagnosis.causes import Diagnosis

        if damage := Diagnosis(source, opener).of_model(model, suspects):
            raise damage
    return model


def recognise(source: Source) -> AnyFormat:
    """The format of a source. A known format that we do not read is refused as such."""
    if quick_checks.looks_foreign(source):
        if (found := registry.by_content(source)) and found.name not in registry.built_in():
            return found
        from tensorio.ops.diagnosis.causes import foreign_error

        if error := foreign_error(source):
            raise error
    return registry.recognise(source)


def as_mapping(tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Mapping[str, Any]:
    """Arrays by name, also from pairs such as torch's `named_parameters()` gives."""
    if isinstance(tensors, Mapping):
        return tensors
    pairs = [None] if hasattr(tensors, "dtype") or not isinstance(tensors, Iterable) else list(tensors)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise Error("`tensors` must map names to arrays, as in {'array': values}")
    named = dict(cast("list[tuple[str, Any]]", pairs))
    if len(named) < len(pairs):
        raise Error("two of the tensors have the same name")
    return named


def is_arrays(weights: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether this is a mapping of names to arrays, and not one of names to files."""
    import mmap

    if not isinstance(weights, Mapping) or isinstance(weights, Model):
        return False
    entry = next(iter(weights.values()), None)
    return not isinstance(entry, bytes | bytearray | memoryview | mmap.mmap) or hasattr(entry, "dtype")
