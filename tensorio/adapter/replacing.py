"""Which files on disk a save may replace, must leave alone, and makes useless."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from itertools import count

from tensorio.adapter import registry
from tensorio.adapter.format import Files, parse
from tensorio.adapter.parsed import Parsed
from tensorio.errors import Error
from tensorio.files import local, locks, paths, places, saving
from tensorio.files.local import Local
from tensorio.files.ranges import Composed
from tensorio.files.source import Source
from tensorio.schemas import fields

_FORCE = "pass --force (overwrite=True)"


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
    lay_out: Callable[[str], Files] | None = None,
) -> Files:
    """Write `files`: the first to `target`, the others by their names beside it. Returns what was written.

    With `overwrite` False no file is replaced. With None the model at `target` is, and with True any file. None of
    them changes a companion of another model in the folder, or a file of the `origins`, the models being read, unless
    that model is the one at `target`. If a companion's name is thus taken, `lay_out` is asked for the files of an entry
    of another name. Files that only the replaced model used are removed, if `files` is the whole of the new one.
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
            return files
        with ExitStack() as lock:
            return _FolderSave(os.fspath(target), list(origins), len(files) > 1, lock).run(
                files, lay_out, overwrite, progress, is_whole
            )
    except OSError as error:
        raise saving.failure(target, error) from error


class _FolderSave:
    """One save to a path, and what it has found in that folder."""

    def __init__(self, path: str, origins: list[Parsed], has_companions: bool, lock: ExitStack) -> None:
        if os.path.isdir(path) or not os.path.basename(path):
            raise Error(f"{path!r} is a folder; name the file to write")
        self.path, self.folder = path, os.path.dirname(path) or os.curdir
        saving.recover(path)
        self.old_files = [] if has_companions else _files_of_model(path)
        """The files of the model at `path`. None if what lies there is no model."""
        # What is found about companions must hold until the end. Saves of single files can run side by side.
        is_alone = not has_companions and len(self.old_files or ()) < 2
        if not is_alone:
            os.makedirs(self.folder, exist_ok=True)
            lock.enter_context(locks.locked(self.folder))
            saving.recover(self.folder)
            self.old_files = _files_of_model(path)
        self.exists = os.path.lexists(path)
        self.replaced = [origin for origin in origins if self.exists and is_entry_of(path, origin)]
        owned = [*(self.old_files or ()), *(file for origin in self.replaced for file in _paths_of(origin))]
        self.own = _Places(owned)
        self.read = _Places(file for each in origins if each not in self.replaced for file in each.reader.source.stamps)
        names = os.listdir(self.folder) if self.exists or not is_alone else []
        if is_alone and self.old_files:  # a file that is a model by itself can be the companion of an index only
            names = [name for name in names if "index" in name.lower()]
        self.others = self._other_models(names, owned)
        """The companions of each other model in the folder, by its entry."""

    def _other_models(self, names: list[str], owned: list[str]) -> dict[str, _Places]:
        models, seen = {}, set(owned) - {self.path}
        # An index comes before its shards, which then need not be opened on their own.
        for name in sorted(names, key=lambda name: (".json" not in name.lower(), name)):
            path = os.path.join(self.folder, name)
            if path in seen or name.startswith(paths.TEMPORARY) or not os.path.isfile(path):
                continue
            is_target = paths.same_place(path, self.path) or paths.same_place(os.path.realpath(path), self.path)
            if not is_target and (companions := (_files_of_model(path) or [])[1:]):
                models[path] = _Places(companions)
                seen.update(companions)
        return models

    def _users(self, path: str) -> list[str]:
        """The other entries that name a file."""
        return [entry for entry, companions in self.others.items() if path in companions]

    def run(
        self,
        files: Files,
        lay_out: Callable[[str], Files] | None,
        overwrite: bool | None,
        progress: saving.Progress | None,
        is_whole: bool,
    ) -> Files:
        self._check_entry(overwrite)
        plan = self._differing(files)
        for path in plan:
            if path in self.read and path not in self.own:
                raise _being_read(path)
        if shared := [path for path in plan if path in self.read or self._users(path)]:
            if not (renamed := lay_out and self._renamed(files, lay_out)):
                path = shared[0]
                raise _being_read(path) if path in self.read else _also_used(path, self._users(path)[0])
            files, plan = renamed, self._differing(renamed)
        for path in plan:
            if os.path.lexists(path) and path not in self.own and not overwrite:
                raise Error(f"{path!r} exists and is no part of {self.path!r}; {_FORCE}")
        kept = _Places([self.path, *self._companions(files)])
        unused = [path for path in (self.old_files or ())[1:] if is_whole and path not in kept]
        unused = [path for path in unused if not (path in self.read or self._users(path) or os.path.isdir(path))]
        plan[self.path] = next(iter(files.values()))
        self._keep_readable(_Places([*plan, *unused]))
        saving.replace(plan, progress)
        saving.remove(unused)
        return files

    def _check_entry(self, overwrite: bool | None) -> None:
        path = self.path
        if path in self.read or any(path in _Places(_paths_of(origin)[1:]) for origin in self.replaced):
            raise _being_read(path)
        # Whoever edits a shard in place, and insists, means to change its model. Any other save would mix two models.
        if not (overwrite and self.replaced) and (users := self._users(path)):
            raise _also_used(path, users[0])
        if self.exists and overwrite is False:
            raise Error(f"{path!r} exists; {_FORCE} to replace it")
        if self.old_files is None and not (overwrite or self.replaced):
            raise Error(f"{path!r} exists and is no model; {_FORCE} to replace it")

    def _companions(self, files: Files) -> dict[str, fields.Payload]:
        return {paths.writable_path(self.folder, name): files[name] for name in list(files)[1:]}

    def _differing(self, files: Files) -> dict[str, fields.Payload]:
        """The companions that have to be written. A shard that no edit touched does not."""
        return {path: data for path, data in self._companions(files).items() if not saving.holds(path, data)}

    def _renamed(self, files: Files, lay_out: Callable[[str], Files]) -> Files | None:
        """The model with free names for its companions. None if they follow from the entry's name, as in ncnn."""
        entry, tried = next(iter(files)), set[str]()
        for number in count(2):
            (_, contents), *companions = lay_out(f"v{number}.{entry}").items()
            renamed = {entry: contents, **dict(companions)}
            if len(renamed) != len(files) or renamed.keys() == tried or _named_by(renamed) != renamed.keys():
                return None
            if all(map(self._is_free, self._companions(renamed))):
                break
            tried = set(renamed)
        return renamed

    def _is_free(self, path: str) -> bool:
        return not (path in self.read or self._users(path)) and (path in self.own or not os.path.lexists(path))

    def _keep_readable(self, leaving: _Places) -> None:
        """The model that is saved in place stays open, and may have more files than it could keep descriptors of."""
        opened = [file for origin in self.replaced for file in origin.reader.source.files.values()]
        closed = [file for file in opened if isinstance(file, Local) and file.needs_its_name]
        if lost := [file for file in closed if file.path and file.path in leaving]:
            local.detach(lost, self.folder)


def _being_read(path: str) -> Error:
    return Error(f"{path!r} belongs to the model being read; choose another name or folder")


def _also_used(path: str, entry: str) -> Error:
    return Error(
        f"{path!r} also belongs to {entry!r}, which this save would change; save that model, or choose another name"
    )


def _paths_of(parsed: Parsed) -> list[str]:
    folder = parsed.reader.source.folder
    return [] if folder is None else [os.path.join(folder, name) for name in parsed.files]


def _files_of_model(path: str) -> list[str] | None:
    """The paths of the model at `path`, as far as it can be read. None if the file is something else."""
    if not os.path.lexists(path):
        return []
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
        return None
    return [path, *(os.path.join(folder, name) for name in parsed.files[1:] if paths.is_inside(folder, name))]


def _named_by(files: Files) -> set[str]:
    """The files that the first of these leads to."""
    source = Source({name: Composed(name, data) for name, data in files.items()})
    try:
        return set(parse(registry.recognise(source), source, strict=False, header_only=True).files)
    except Error:
        return set()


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
