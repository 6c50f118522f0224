"""What one file in a project's tree is: a model's entry, what is left of one, another format's model, or a stranger."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

from tensorio.adapter import registry
from tensorio.adapter.format import parse
from tensorio.adapter.shards import numbered_like
from tensorio.errors import Error, Finding, FormatError
from tensorio.files import paths, places
from tensorio.files.local import Access
from tensorio.files.source import Source
from tensorio.ops import quick_checks
from tensorio.ops.diagnosis import impostors, text_damage
from tensorio.ops.diagnosis.advice import advised

_USUAL_NAME = re.compile(r"^model\.json|weights_manifest\.json|(model|weight|shard).*\.bin", re.IGNORECASE)
"""Names that mark a model's file although their suffix is vague."""
_OTHER_MODELS = re.compile(
    r"\.(?:cbm|data-\d+-of-\d+|dlc|hef|kmodel|litertlm|llamafile|mnn|nemo|onnx[._]data|pdiparams|pdmodel|pdparams"
    r"|pt2|ptl|rknn|sft|t7|tmfile|trt|weights)(?:\.bytes)?$"
)
"""Suffixes of models that we neither read nor know by their content."""
_OFTEN_MODELS = (".bin", ".engine", ".joblib", ".model", ".msgpack", ".om", ".params", ".pkl", ".plan", ".bytes")
"""Suffixes with which a file is taken for a model's if it was never fetched."""
_STRANGE_STARTS = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b", b"\x00\x01")
"""How LLVM's bitcode and a printer's font metrics start, which share their suffixes with models."""
_TEMPLATE = re.compile(rb"(?is)\s*<(?:.*\b(?:tal|metal|i18n)[:=]|(?!.*(?:<html|<!doctype html|error|40\d)))")


class Entry(NamedTuple):
    """A model to check, sound or not."""

    files: list[str]
    """The places of its files, the entry first."""
    is_named: bool
    """Whether it has a model's suffix, and was not found by its content alone."""


class Lost(NamedTuple):
    """A file that stands where a model should."""

    finding: Finding


class Unread(NamedTuple):
    """A model of a format that we do not read."""

    finding: Finding


class _Name(NamedTuple):
    lowered: str
    suffix: str
    """That of a format that we read, or empty."""
    is_a_models: bool

    @classmethod
    def of(cls, name: str) -> _Name:
        suffix = registry.suffix_of(name.removesuffix(registry.WRAPPER)) if registry.by_suffix(name) else ""
        is_ours = bool(suffix) and (suffix not in registry.VAGUE_SUFFIXES or _USUAL_NAME.search(name) is not None)
        is_foreign = impostors.has_foreign_suffix(name) or _OTHER_MODELS.search(name.lower()) is not None
        return cls(name.lower(), suffix, is_ours or is_foreign)


class Neighbours:
    """Files that lie side by side."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    @cached_property
    def lack_weights(self) -> bool:
        """Whether one is a pointer to weights. A data set may have thousands of pointers that each ask this."""
        named = (path for path in self._paths if re.search(r"\.bin$|shard\d+of\d+$", path.lower()))
        found = (impostors.stand_in(Source(path).data) for path in named if os.path.isfile(path))
        return any(kind == "git-lfs-pointer" for kind, _ in filter(None, found))


def kind_of(path: str, neighbours: Neighbours, access: Access) -> Entry | Lost | Unread | None:
    """None for a stranger, or for a companion, which only its entry can claim."""
    name = _Name.of(places.name_of(path))
    if name.lowered.startswith("._"):  # what macOS keeps of a file's attributes on a foreign disk
        return None
    if not places.is_url(path) and not os.path.isfile(path):
        if (name.is_a_models or name.lowered.endswith(_OFTEN_MODELS)) and not os.path.exists(path):
            return _lost("missing-file", f"is a link to {os.readlink(path)!r}, which does not exist", path)
        return None
    try:
        with closing(Source(path, access=access)) as source:
            stand_in = impostors.stand_in(source.data) if len(source.data) else ("truncated", "is empty")
            if stand_in:
                return _of_stand_in(path, name, source.head(), *stand_in, neighbours)
            return _of_content(path, name, source, neighbours)
    except FormatError as error:
        return Lost(Finding.of(error)) if name.is_a_models else None


def _lost(kind: str, cause: str, path: str) -> Lost:
    return Lost(Finding(kind, advised(cause, kind), paths.shown(path), 0))


def _of_stand_in(
    path: str, name: _Name, head: bytes, kind: str, cause: str, neighbours: Neighbours
) -> Entry | Lost | None:
    if kind == "html-page" and name.suffix in registry.SHARED_SUFFIXES and _TEMPLATE.match(head):
        return None
    if name.is_a_models and name.suffix and (name.suffix not in registry.VAGUE_SUFFIXES or kind == "gzip"):
        return Entry([path], is_named=True)  # checking it tells whether it can be repaired
    # A manifest may have any name, but then its weights lie beside it.
    is_manifest = name.suffix == ".json" and kind == "git-lfs-pointer" and neighbours.lack_weights
    if name.is_a_models or is_manifest or (kind == "git-lfs-pointer" and name.lowered.endswith(_OFTEN_MODELS)):
        return _lost(kind, cause, path)
    return None


def _of_content(path: str, name: _Name, source: Source, neighbours: Neighbours) -> Entry | Lost | Unread | None:
    if impostors.is_unzipped_checkpoint(source):
        return _lost("unsupported-format", impostors.foreign(source) or "", path)
    format = None if quick_checks.looks_foreign(source) else registry.by_content(source)
    files, has_tensors = [path], False
    if format or (name.is_a_models and name.suffix):
        try:
            parsed = parse(format or registry.recognise(source), source, strict=False, header_only=True)
            files, has_tensors = [places.beside(path, file) for file in parsed.files], bool(parsed.named)
        except Error as error:
            if name.suffix.endswith(".json"):
                files += _named_in(source, path, neighbours)
            elif isinstance(error, FormatError) and error.kind == "shard-order":
                files += [part for part in numbered_like(path) if part != path and part in neighbours]
    may_be_foreign = name.suffix in ("", *registry.SHARED_SUFFIXES) and (name.suffix or name.is_a_models)
    if may_be_foreign and not has_tensors and (cause := impostors.foreign(source)):
        return Unread(Finding("unsupported-format", cause, paths.shown(path), 0))
    if has_tensors:
        is_model = True
    elif format is not None:
        is_model = format.name in registry.by_suffix(source.entry) or format.name in registry.DISTINCTIVE
    else:
        is_model = name.is_a_models and bool(name.suffix) and not _is_stranger(path, name, source, neighbours)
    return Entry(files, bool(name.suffix)) if is_model else None


def _named_in(source: Source, path: str, neighbours: Neighbours) -> list[str]:
    """The files beside a manifest that does not open, whose names stand in it. They are no models of their own."""
    names = set(re.findall(rb'"([^"\\/]+\.[a-z]+)"', bytes(source.data[: text_damage.SAMPLE])))
    beside = (places.beside(path, name.decode(errors="replace")) for name in sorted(names))
    return [other for other in beside if other in neighbours and other != path]


def _is_stranger(path: str, name: _Name, source: Source, neighbours: Neighbours) -> bool:
    """Whether a file that has a model's name, but no model's signature, is some other program's and not damaged."""
    head = source.head()
    if name.suffix not in registry.SHARED_SUFFIXES or not any(head):
        return False
    if name.suffix.endswith(".json"):  # a manifest without its keys is one that was cut before them
        return bytes(source.data[-64:]).rstrip().endswith((b"}", b"]"))
    if name.suffix == ".bin" or head.startswith(_STRANGE_STARTS):
        return True
    # A graph too old to have a magic number starts with its two counts.
    is_old_graph = path[: -len(name.suffix)] + ".bin" in neighbours and re.match(rb"\s*\d+\s+\d+\s", head) is not None
    return text_damage.is_text(memoryview(head)) and not is_old_graph
