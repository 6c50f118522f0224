"""Finding the models among files: by content as well as by name, damaged ones included, and strangers left alone."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field

from tensorio.adapter import registry
from tensorio.adapter.format import parse
from tensorio.errors import Error, Finding, FormatError
from tensorio.files import paths, places
from tensorio.files.local import Access
from tensorio.files.source import Source
from tensorio.ops import ignoring
from tensorio.ops.diagnosis import advised, impostors, text_damage

_USUAL_NAME = re.compile(r"^model\.json|manifest\.json|\.index\.json|(model|weight|shard).*\.bin", re.IGNORECASE)
"""Names that mark a model's file although their suffix is vague."""
_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
"""How LLVM's files start, which share a suffix with a model format."""


@dataclass
class Survey:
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
            files = [
                path for path in files if not any(ignoring.ignores(some, path, False) for some in (rules, excluded))
            ]
            subfolders = [
                path
                for path in subfolders
                if not (
                    ignoring.is_installed(path) or any(ignoring.ignores(some, path, True) for some in (rules, excluded))
                )
            ]
            self.ignored -= len(files) + len(subfolders)
            self.add_files(dict.fromkeys(files))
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
        before = len(self.models)
        others = [
            path for path in sorted(files, key=_rank) if not self._is_claimed(path) and not self._add(path, files)
        ]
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

    def _add(self, path: str, neighbours: Collection[str]) -> bool:
        """Note the file if it is a model's entry, or was meant to be. False if it seems to be something else."""
        name = places.name_of(path)
        if name.startswith("._"):  # what macOS keeps of a file's attributes on a foreign disk
            return False
        suffix = registry.suffix_of(name.removesuffix(registry.WRAPPER)) if registry.by_suffix(name) else ""
        is_foreign = impostors.has_foreign_suffix(name)
        by_name = is_foreign or (
            bool(suffix) and (suffix not in registry.VAGUE_SUFFIXES or bool(_USUAL_NAME.search(name)))
        )
        if not places.is_url(path) and not os.path.isfile(path):
            if by_name and not os.path.exists(path):
                self._fault("missing-file", f"is a link to {os.readlink(path)!r}, which does not exist", path)
            return by_name
        try:
            with closing(Source(path, access=self.access)) as source:
                return self._add_source(path, source, suffix, by_name, neighbours)
        except FormatError as error:
            if by_name:
                self.findings.append(Finding.of(error))
            return by_name

    def _add_source(self, path: str, source: Source, suffix: str, by_name: bool, neighbours: Collection[str]) -> bool:
        head = source.head()
        kind, cause = impostors.stand_in(source.data) or (("truncated", "is empty") if not head else ("", ""))
        if kind:
            # A manifest may have any name, but then its weights lie beside it.
            beside_weights = suffix == ".json" and any(_is_pointer_to_weights(other) for other in neighbours)
            is_lost = by_name or (kind == "git-lfs-pointer" and (suffix == ".bin" or beside_weights))
            if kind == "html-page" and suffix in registry.SHARED_SUFFIXES and not re.search(rb"(?i)<html|40\d", head):
                is_lost = False  # XML, or a template
            if is_lost and (suffix in registry.VAGUE_SUFFIXES or not suffix) and kind != "gzip":
                self._fault(kind, cause, path)
            elif is_lost:
                self.models[path] = [path]
            return is_lost
        unread = impostors.foreign(source.entry, head) if suffix or by_name else None
        format = None if unread and "pnnx" in unread else registry.by_content(source)
        files, has_tensors = None, False
        if format or (by_name and suffix):
            try:
                parsed = parse(format or registry.recognise(source), source, strict=False, header_only=True)
                files, has_tensors = parsed.files, bool(parsed.rows)
            except Error:
                pass
        if (
            unread
            and not has_tensors
            and (suffix in ("", *registry.SHARED_SUFFIXES) or impostors.has_foreign_suffix(source.entry))
        ):
            self.unread.append(Finding("unsupported-format", unread, paths.shown(path), 0))
            return True
        if format is not None:
            is_model = (
                has_tensors or format.name in registry.by_suffix(source.entry) or format.name in registry.DISTINCTIVE
            )
        else:
            is_model = has_tensors or (by_name and not _is_stranger(path, source, suffix, neighbours))
        if is_model:
            own = [places.beside(path, file) for file in files] if files else [path]
            self.models[own[0] if _key(own[0]) != _key(path) else path] = own
            self._claimed.update(map(_key, own))
            if not suffix:
                self._unnamed.append(path)
        return is_model

    def _fault(self, kind: str, cause: str, path: str) -> None:
        self.findings.append(Finding(kind, advised(cause, kind), paths.shown(path), 0))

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


def _is_pointer_to_weights(path: str) -> bool:
    if not re.search(r"\.bin$|shard\d+of\d+$", path.lower()) or not os.path.isfile(path):
        return False
    found = impostors.stand_in(Source(path).data)
    return found is not None and found[0] == "git-lfs-pointer"


def _is_stranger(path: str, source: Source, suffix: str, neighbours: Collection[str]) -> bool:
    """Whether a file that has a model's name, but no model's signature, is some other program's and not damaged."""
    head = source.head()
    if suffix not in registry.SHARED_SUFFIXES or not any(head):
        return False
    if suffix == ".json":
        try:
            json.loads(bytes(source.data))
        except (ValueError, RecursionError):
            return False
        return True
    if suffix == ".bin":
        return True
    # A graph too old to have a magic number starts with its two counts.
    has_weights = path[: -len(suffix)] + ".bin" in neighbours and re.match(rb"\s*\d+\s+\d+\s", head) is not None
    return head.startswith(_BITCODE) or (text_damage.is_text(memoryview(head)) and not has_weights)


def belongs_to_a_model(path: str) -> bool:
    """Whether some model in a file's folder names it."""
    survey = Survey()
    survey.add_files(places.listing(os.path.dirname(path))[0])
    return any(_key(path) in map(_key, files[1:]) for files in survey.models.values())


def only_model(folder: str, access: Access | None = None) -> str:
    """The entry of the one model that lies directly in a folder."""
    survey = Survey(access or Access())
    survey.add_files(places.listing(folder, survey.access.storage_options)[0])
    lost = [finding.file for finding in survey.findings if finding.file]
    found = (
        [path for path in survey.models if registry.by_suffix(places.name_of(path))] or list(survey.models) or lost[:1]
    )
    if len(found) != 1:
        names = ", ".join(repr(places.name_of(path)) for path in found[:8])
        holds = f"{len(found)} models; name one: {names}" if found else "no model"
        raise Error(f"the folder {paths.shown(folder)!r} holds {holds}")
    return found[0]
