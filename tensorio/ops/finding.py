"""Finding the models among files: by content as well as by name, damaged ones included, and strangers left alone."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tensorio.adapter import registry
from tensorio.errors import Error, Finding, FormatError
from tensorio.files import paths, places
from tensorio.files.local import Access
from tensorio.ops import file_kinds, ignoring

_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5,6})(?P<suffix>\.safetensors|\.bin)")


@dataclass
class SearchResult:
    """What a search found."""

    access: Access = field(default_factory=Access)
    models: dict[str, list[str]] = field(default_factory=dict)
    """The paths of each model's files, by that of its entry."""
    findings: list[Finding] = field(default_factory=list)
    """Faults that belong to no model that we read."""
    unread: list[Finding] = field(default_factory=list)
    """Models of formats that we do not read."""
    ignored: int = 0
    """How many files and whole folders were passed over by rule."""
    strangers: int = 0
    """How many files are no part of any model."""
    _claimed: set[str] = field(default_factory=set)
    _unnamed: list[str] = field(default_factory=list)

    def add_tree(self, top: str, exclude: Iterable[str] = ()) -> None:
        """Search a folder and those below it. Links are followed, but no folder is searched twice."""
        excluded, visited = ignoring.excluding(exclude, top), {paths.identity(top) or top}
        pending = [(top, [] if places.is_url(top) else ignoring.inherited(top))]
        tracked = ignoring.Tracked()

        def is_skipped(path: str, rules: list[ignoring.IgnoreRules], is_folder: bool) -> bool:
            if ignoring.ignores(excluded, path, is_folder) or (is_folder and ignoring.is_installed(path)):
                return True
            return ignoring.ignores(rules, path, is_folder) and path not in tracked

        while pending:
            folder, rules = pending.pop()
            try:
                files, subfolders = places.listing(folder, self.access.storage_options)
            except OSError as error:
                cause = error.cause if isinstance(error, FormatError) else f"cannot be read: {error.strerror}"
                self.findings.append(Finding("unreadable", cause, paths.shown(folder)))
                continue
            except FormatError as error:
                self.findings.append(Finding.of(error))
                continue
            rules = rules + ignoring.of_folder(folder)
            self.ignored += len(files) + len(subfolders)
            files = [path for path in files if not is_skipped(path, rules, is_folder=False)]
            subfolders = [path for path in subfolders if not is_skipped(path, rules, is_folder=True)]
            self.ignored -= len(files) + len(subfolders)
            before = len(self.models)
            self.add_files(files)
            self.findings += _incomplete_shards(list(self.models)[before:], self.models)
            # A folder that is also reached through a link is searched under its own name.
            fresh = []
            for path in sorted(subfolders, key=os.path.islink):
                if (identity := paths.identity(path) or path) not in visited:
                    visited.add(identity)
                    fresh.append(path)
            pending += [(path, rules) for path in sorted(fresh, reverse=True)]
        self._drop_second_names()

    def add_files(self, files: Collection[str], named: bool = False) -> None:
        """Sort out files that lie side by side. One that the user has `named` is a model, or else part of one."""
        before, beside = len(self.models), file_kinds.Neighbours(files)
        if not named:
            # A save that was killed may have left no entry yet, only its journal. Opening the entry then says so.
            self.models.update((entry, [entry]) for entry in paths.journaled(files) if not places.is_url(entry))
            files = [path for path in files if not places.name_of(path).startswith(paths.TEMPORARY)]
        others = [path for path in sorted(files, key=_rank) if not (self._is_claimed(path) or self._add(path, beside))]
        others = [path for path in others if not self._is_claimed(path)]
        if named:
            self.models.update((path, [path]) for path in others)
        else:
            self.strangers += len(others)
        for entry in list(self.models)[before:]:  # a shard may have been taken for a model before its entry was met
            for companion in self.models.get(entry, [])[1:]:
                self.models.pop(companion, None)

    def _is_claimed(self, path: str) -> bool:
        return _key(path) in self._claimed

    def _add(self, path: str, neighbours: file_kinds.Neighbours) -> bool:
        """Note the file if it is a model's entry, or was meant to be. False if it seems to be something else."""
        kind = file_kinds.kind_of(path, neighbours, self.access)
        if isinstance(kind, file_kinds.Entry):
            # A later part of a model leads to its first, which is then the entry.
            self.models[path if _key(kind.files[0]) == _key(path) else kind.files[0]] = kind.files
            self._claimed.update(map(_key, kind.files))
            if not kind.is_named:
                self._unnamed.append(path)
        elif kind is not None:
            (self.findings if isinstance(kind, file_kinds.Lost) else self.unread).append(kind.finding)
        return kind is not None

    def _drop_second_names(self) -> None:
        """In a cache, models are links to blobs with no suffix. The blobs are then not checked on their own too."""
        unnamed = set(self._unnamed)
        if unnamed:
            known = {
                paths.identity(file) for entry, files in self.models.items() if entry not in unnamed for file in files
            }
            for path in unnamed:
                if (paths.identity(path) or path) in known:
                    self.models.pop(path, None)


def _key(path: str) -> str:
    return path if places.is_url(path) else os.path.normcase(os.path.abspath(path))


def _rank(path: str) -> tuple[int, str]:
    """An index or a manifest comes before the shards that it names, so those are never opened on their own."""
    suffix = registry.suffix_of(places.name_of(path).removesuffix(registry.WRAPPER))
    return 0 if suffix.endswith(".json") else 2 if suffix in ("", ".bin") else 1, path


def _incomplete_shards(entries: list[str], models: dict[str, list[str]]) -> list[Finding]:
    """A shard opens by itself, so with no index beside it only its name shows that the rest of its model is missing."""
    groups = defaultdict(list)
    for path in entries:
        if len(models[path]) == 1 and (match := _SHARD.fullmatch(places.name_of(path))):
            groups[match["stem"], match["suffix"], int(match["count"])].append(path)
    cause = "is named as one of {} shards, but the folder has {} and no index of them. Download or copy the rest"
    return [
        Finding("missing-file", cause.format(count, len(found)), paths.shown(found[0]))
        for (*_, count), found in groups.items()
        if len(found) < count
    ]


def model_naming(path: str) -> str | None:
    """The entry of a model in a file's folder that names the file, if there is one."""
    survey = SearchResult()
    survey.add_files(places.listing(os.path.dirname(path))[0])
    return next((entry for entry, files in survey.models.items() if _key(path) in map(_key, files[1:])), None)


def only_model(folder: str, access: Access | None = None) -> str:
    """The entry of the one model that lies directly in a folder."""
    survey = SearchResult(access or Access())
    files, subfolders = places.listing(folder, survey.access.storage_options)
    survey.add_files(files)
    if not survey.models and len(subfolders) == 1 and os.path.isfile(inner := os.path.join(subfolders[0], "data.pkl")):
        survey.add_files([inner])  # unzipping a checkpoint makes one folder within the one that was named
    if len(survey.models) == 1 and (incomplete := _incomplete_shards(list(survey.models), survey.models)):
        raise FormatError(incomplete[0].message, incomplete[0].file, kind="missing-file")
    lost = [finding.file for finding in (*survey.findings, *survey.unread) if finding.file]
    found = (
        [path for path in survey.models if registry.by_suffix(places.name_of(path))] or list(survey.models) or lost[:1]
    )
    if len(found) != 1:
        names = ", ".join(repr(places.name_of(path)) for path in found[:8])
        holds = f"{len(found)} models; name one: {names}" if found else "no model"
        raise Error(f"the folder {paths.shown(folder)!r} holds {holds}")
    return found[0]
