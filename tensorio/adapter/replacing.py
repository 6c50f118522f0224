"""Which files on disk a save may replace, must leave alone, and makes useless."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing

from tensorio.adapter import registry
from tensorio.adapter.format import Files, parse
from tensorio.adapter.parsed import Parsed
from tensorio.errors import Error
from tensorio.files import paths, places, saving
from tensorio.files.local import Local
from tensorio.files.ranges import Composed
from tensorio.files.source import Source
from tensorio.schemas import fields


class _Places:
    """A set of entries of folders, however their paths are spelled."""

    def __init__(self, members: Iterable[str]) -> None:
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in members:
            # Replacing either a link or the file that it leads to changes what is read through it.
            for spelling in {path, os.path.realpath(path)}:
                self._by_name[os.path.basename(spelling).casefold()].append(spelling)

    def __contains__(self, path: str) -> bool:
        return any(paths.same_place(path, other) for other in self._by_name.get(os.path.basename(path).casefold(), ()))


def is_entry_of(target: saving.Target, parsed: Parsed) -> bool:
    """Whether saving to `target` replaces the model that was read."""
    entry = parsed.reader.source.path
    return entry is not None and isinstance(target, str | os.PathLike) and os.fspath(target) in _Places([entry])


def write(
    target: saving.Target,
    files: Files,
    overwrite: bool | None,
    progress: saving.Progress | None,
    origins: Iterable[Parsed] = (),
    *,
    is_whole: bool = True,
) -> None:
    """Write `files`: the first to `target`, the others by their names beside it.

    With `overwrite` False no file is replaced. With None the model at `target` is, and with True any file. None of
    them changes a file of the `origins`, the models being read, unless that model is the one at `target`.
    Files that only the replaced model used are removed, if `files` is the whole of the new one.
    """
    entry, *companions = files
    if places.is_url(target):
        raise Error(
            f"cannot write to {paths.shown(target)}: give a local path, or a file object such as `fsspec.open` makes"
        )
    try:
        if not isinstance(target, str | os.PathLike) or saving.is_device(target):
            if companions:
                raise Error(f"this model has {len(files)} files, which cannot go into one stream")
            _refuse_own_stream(target, origins)
            saving.stream(target, files[entry], progress)
        else:
            _write_to_folder(os.fspath(target), files, overwrite, progress, list(origins), is_whole)
    except OSError as error:
        raise saving.failure(target, error) from error


def _write_to_folder(
    path: str,
    files: Files,
    overwrite: bool | None,
    progress: saving.Progress | None,
    origins: list[Parsed],
    is_whole: bool,
) -> None:
    if os.path.isdir(path) or not os.path.basename(path):
        raise Error(f"{path!r} is a folder; name the file to write")
    saving.recover(path)
    exists, folder = os.path.lexists(path), os.path.dirname(path) or os.curdir
    replaced = [origin for origin in origins if exists and is_entry_of(path, origin)]
    entry, *companions = files
    plan = {paths.writable_path(folder, name): files[name] for name in companions}
    taken = [other for other in plan if os.path.lexists(other)]
    read = [file for origin in origins if origin not in replaced for file in origin.reader.source.stamps]
    protected = _Places(read if exists or taken else ())
    if path in protected or any(path in _Places(_paths_of(origin)[1:]) for origin in replaced):
        raise _being_read(path)
    if exists and overwrite is False:
        raise Error(f"{path!r} exists; pass --force (overwrite=True) to replace it")
    old_files = _files_of_model(path) if exists else []
    if old_files is None and not (overwrite or replaced):
        raise Error(f"{path!r} exists and is no model; pass --force (overwrite=True) to replace it")
    owned = [*(old_files or ()), *(file for origin in replaced for file in _paths_of(origin))]
    own, kept = _Places(owned if taken else ()), _Places([path, *plan] if len(owned) > 1 else ())
    for other in taken:
        if saving.holds(other, plan[other]):  # such as a shard that no edit touched
            del plan[other]
        elif other in protected:
            raise _being_read(other)
        elif other not in own and not overwrite:
            raise Error(f"{other!r} exists and is no part of {path!r}; pass --force (overwrite=True)")
    unused = [file for file in (old_files or ())[1:] if is_whole and file not in kept and file not in protected]
    resized = {other: plan[other] for other in taken if other in plan and _size_of(other) != len(plan[other])}
    neighbours = _other_models(folder, [path, *owned]) if unused or resized else []
    for files_of_other in neighbours:
        _refuse_to_break(files_of_other, resized)
    try:
        saving.replace(plan | {path: files[entry]}, progress)
    except BaseException:
        for origin in replaced:  # its files are back in their places, but were moved meanwhile
            origin.reader.source.accept_moves()
        raise
    in_use = _Places(file for files_of_other in neighbours for file in files_of_other)
    saving.remove([file for file in unused if file not in in_use and not os.path.isdir(file)])


def _being_read(path: str) -> Error:
    return Error(f"{path!r} belongs to the model being read; choose another name or folder")


def _paths_of(parsed: Parsed) -> list[str]:
    folder = parsed.reader.source.folder
    return [] if folder is None else [os.path.join(folder, name) for name in parsed.files]


def _files_of_model(path: str) -> list[str] | None:
    """The paths of the model at `path`, as far as it can be read. None if the file is something else."""
    is_model = registry.suffix_of(os.path.basename(path)) not in ("", *registry.SHARED_SUFFIXES)
    try:
        with closing(Source(path)) as source:
            is_placeholder = not len(source.data) or source.head().startswith(b"version https://git-lfs")
            is_model = is_model or is_placeholder or registry.by_content(source) is not None
            parsed = parse(registry.recognise(source), source, strict=False, header_only=True)
    except Error:  # a damaged model is replaced like a sound one, and so is a link that leads nowhere
        return [path] if is_model or not os.path.exists(path) else None
    folder = os.path.dirname(path) or os.curdir
    if parsed.files[0] != os.path.basename(path):  # a companion, which led to its entry
        return [path] if is_model and registry.suffix_of(path) not in registry.VAGUE_SUFFIXES else None
    return [path, *(os.path.join(folder, name) for name in parsed.files[1:] if paths.is_inside(folder, name))]


def _size_of(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None


def _other_models(folder: str, own: list[str]) -> list[list[str]]:
    """The paths of each further model in a folder that has several files, and so may share one."""
    models, seen = [], _Places(own)
    claimed: set[str] = set()
    # An index comes before its shards, which then need not be opened on their own.
    for name in sorted(os.listdir(folder), key=lambda name: not name.lower().endswith(".json")):
        path = os.path.join(folder, name)
        if registry.suffix_of(name) and path not in claimed and path not in seen and os.path.isfile(path):
            files = _files_of_model(path) or []
            claimed.update(files)
            if len(files) > 1:
                models.append(files)
    return models


def _refuse_to_break(files: list[str], resized: Mapping[str, fields.Payload]) -> None:
    """Another model, such as a copy of the entry, may share a file. It must be able to follow its new layout."""
    entry, *companions = files
    changed = _Places(resized)
    hit = [path for path in companions if path in changed]
    if not hit:
        return
    new = {os.path.relpath(path, os.path.dirname(entry)).replace(os.sep, "/"): data for path, data in resized.items()}
    with closing(Source(entry)) as source:

        def extents(files: Source) -> list[tuple[int | None, int]] | None:
            try:
                return [(tensor.offset, tensor.nbytes) for tensor in parse(registry.recognise(files), files).tensors]
            except Error:
                return None

        before, after = extents(source), extents(source.variant({name: Composed(name, new[name]) for name in new}))
    if before is not None and after in (None, before):
        raise Error(f"{hit[0]!r} also belongs to {entry!r}, which this save would break; choose another name or folder")


def _refuse_own_stream(target: object, origins: Iterable[Parsed]) -> None:
    """Writing into the very file that the values come from would destroy them before they are read."""
    try:
        status = os.fstat(target.fileno())  # type: ignore[attr-defined]
    except (AttributeError, OSError, ValueError):
        return
    for origin in origins:
        for file in origin.reader.source.files.values():
            if isinstance(file, Local) and file.stamp[:2] == (status.st_dev, status.st_ino):
                raise Error(
                    f"the output is {file.label!r}, from which the model is read; give its path to save in place"
                )
