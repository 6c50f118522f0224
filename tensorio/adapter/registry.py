"""Which formats there are, and which one a file is in. A format is imported only when a file calls for it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from construct import Construct

from tensorio.adapter.format import Format
from tensorio.errors import Error
from tensorio.files.source import Source
from tensorio.schemas import fields

AnyFormat: TypeAlias = Format[Any]
F = TypeVar("F", bound=type[AnyFormat])

ENTRY_POINTS = "tensorio.formats"
VAGUE_SUFFIXES = (".json", ".index.json", ".bin")
"""Suffixes that mostly belong to other kinds of file."""
SHARED_SUFFIXES = (*VAGUE_SUFFIXES, ".bc", ".ckpt", ".jit", ".nn", ".pam", ".param", ".pfm", ".pt", ".pth", ".task")
"""Suffixes that some other kind of file has too."""
WRAPPER = ".bytes"
"""What Unity's users put after a file's own suffix, to have it imported as it is."""
DISTINCTIVE: set[str] = set()
"""The formats whose signature no other file has by chance."""

_formats: dict[str, AnyFormat] = {}
_loaders: dict[str, Callable[[], object]] = {}
"""For each built-in format, what imports it. Content is tested in this order."""
_suffixes: dict[str, tuple[str, ...]] = {}
_owners: dict[str, list[str]] = {}
"""The formats that have each suffix, plugins first."""


def announce(name: str, suffixes: tuple[str, ...], load: Callable[[], object], distinctive: bool) -> None:
    """Make a built-in format known without importing it. `load` must `register` it."""
    _loaders[name] = load
    if distinctive:
        DISTINCTIVE.add(name)
    _suffixes.setdefault(name, suffixes)
    for suffix in suffixes:
        _owners.setdefault(suffix, []).append(name)


def register(format: F) -> F:
    """Add a format: a subclass of `Format`. Works as a class decorator."""
    if not (isinstance(format, type) and issubclass(format, Format)):
        raise Error(f"{format!r} is not a subclass of tensorio.Format; the changelog says how to make it one")
    _formats[format.name] = format()
    _suffixes[format.name] = tuple(suffix.lower() for suffix in format.suffixes)
    for suffix in _suffixes[format.name]:
        if format.name not in _owners.setdefault(suffix, []):
            _owners[suffix].insert(0, format.name)
    return format


@cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINTS):
        register(entry_point.load())


def built_in() -> list[str]:
    return list(_loaders)


def names() -> list[str]:
    """All formats, the built-in ones first. Looking for installed plugins takes some milliseconds, once."""
    _load_plugins()
    return list(dict.fromkeys([*_loaders, *_formats]))


def get(name: str) -> AnyFormat:
    """A format by its name, or by `module:Class`."""
    if name in _formats:
        return _formats[name]
    if ":" in name:
        return _formats[register(_imported(name, "format")).name]
    if name in _loaders:
        _loaders[name]()
    elif name not in names():
        raise Error(f"unknown format {name!r}; the formats are {', '.join(sorted(names()))}")
    return _formats[name]


def load(reference: str) -> fields.Schema | AnyFormat:
    """The construct schema or the format that `module:name` names."""
    named = _imported(reference, "schema or format")
    return get(reference) if isinstance(named, type) else load_schema(reference)


def load_schema(reference: str) -> fields.Schema:
    """The construct schema that `module:name` names."""
    schema = _imported(reference, "schema")
    if not isinstance(schema, Construct):
        raise Error(f"{reference!r} is not a construct schema")
    return schema


def _imported(reference: str, what: str) -> Any:
    """What `module:name` names. The module may lie in the current folder."""
    module, _, name = reference.partition(":")
    sys.path.append("")
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise Error(f"cannot load the {what} {reference!r}: {error}") from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index("")]


def suffixes(name: str) -> tuple[str, ...]:
    return _suffixes.get(name, ())


def suffix_of(filename: str) -> str:
    """The longest suffix of a file name that some format has, in lower case. Empty if there is none."""
    lowered, dot = filename.lower(), -1
    while (dot := lowered.find(".", dot + 1)) >= 0:
        if lowered[dot:] in _owners:
            return lowered[dot:]
    return ""


def by_suffix(filename: str) -> list[str]:
    """The formats that a file name suggests, the likeliest first."""
    filename = os.path.basename(filename).removesuffix(WRAPPER)
    if suffix_of(filename) in ("", ".bin"):  # a plugin may have it; any other suffix spares the search for them
        _load_plugins()
    return _owners.get(suffix_of(filename), [])


def stem(filename: str) -> str:
    """A file name without its format's suffix."""
    return filename[: len(filename) - len(suffix_of(filename))]


def by_content(source: Source) -> AnyFormat | None:
    """The format that recognises a source's entry."""

    def candidates() -> Iterator[str]:
        yield from by_suffix(source.entry)
        yield from reversed(names()[len(_loaders) :])
        yield from _loaders

    head = source.head()
    for name in candidates():
        format = get(name)
        # A plugin with no signature has only its suffix to go by.
        unsigned = format.signature is None and type(format).recognises is Format.recognises
        if format.recognises(head, source) or (unsigned and name in by_suffix(source.entry)):
            return format
    return None


def recognise(source: Source) -> AnyFormat:
    """The format of a source, by content and then by suffix."""
    if found := by_content(source):
        return found
    if suggested := by_suffix(source.entry):
        # Of built-in formats that share a suffix, the last has the weakest signature, so it is likeliest to lack one.
        return get(suggested[-1] if suggested[0] in _loaders else suggested[0])
    known = ", ".join(sorted(names()))
    cause = "is empty" if not len(source.data) else f"is in none of the formats that tensorio reads ({known})"
    raise source.error(cause, offset=0, kind="unknown-format")
