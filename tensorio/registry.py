"""Which formats there are. An adapter is imported only when a file calls for it."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from tensorio.errors import Error

Adapter = TypeVar("Adapter", bound=type)

ENTRY_POINTS = "tensorio.formats"
VAGUE_SUFFIXES = (".json", ".bin")
"""Suffixes that many other kinds of file have too."""
ONE_ARRAY = (".npy", ".ppm", ".pgm")
"""Suffixes of files that are little more than one array. Reading such a file is the only copy that `load` needs."""

# In the order that content is tested: formats with a weak signature come last.
_SUFFIXES: dict[str, tuple[str, ...]] = {
    "gguf": (".gguf",),
    "npy": (".npy",),
    "npz": (".npz",),
    "safetensors": (".safetensors", ".safetensors.index.json", ".index.json"),
    "barracuda": (".nn", ".bc"),
    "netpbm": (".pnm", ".pbm", ".pgm", ".ppm", ".pam", ".pfm"),
    "ncnn": (".param", ".param.bin", ".bin"),
    "tfjs": (".json",),
    "onnx": (".onnx",),
}
BUILT_IN = tuple(_SUFFIXES)
_adapters: dict[str, Any] = {}
_owners = {suffix: name for name, ends in _SUFFIXES.items() for suffix in ends}


def register(adapter: Adapter) -> Adapter:
    """Add a format: a `Model` subclass with `format`, `schema` and `suffixes`. Works as a class decorator."""
    name: str = adapter.format  # type: ignore[attr-defined]
    _adapters[name] = adapter
    _SUFFIXES[name] = tuple(suffix.lower() for suffix in getattr(adapter, "suffixes", ()) or _SUFFIXES.get(name, ()))
    _owners.update(dict.fromkeys(_SUFFIXES[name], name))
    return adapter


@cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINTS):
        register(entry_point.load())


def names(plugins: bool = True) -> list[str]:
    """All formats. Looking for installed `plugins` takes some milliseconds, once."""
    if plugins:
        _load_plugins()
    return list(_SUFFIXES)


def adapter(name: str) -> Any:
    """The `Model` subclass of a format."""
    if name not in _adapters:
        if name in BUILT_IN:
            import_module(f"tensorio.formats.{name}")
        elif name not in names():
            raise Error(f"unknown format {name!r}; the formats are {', '.join(sorted(names()))}")
    return _adapters[name]


def load_schema(reference: str) -> Any:
    """The construct schema that `module:name` names. The module may lie in the current folder."""
    import sys
    from operator import attrgetter

    from construct import Construct

    module, _, name = reference.partition(":")
    if "" not in sys.path:
        sys.path.append("")
    try:
        schema = attrgetter(name)(import_module(module))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise Error(f"cannot load the schema {reference!r}: {error}") from error
    if not isinstance(schema, Construct):
        raise Error(f"{reference!r} is not a construct schema")
    return schema


def suffixes(name: str) -> tuple[str, ...]:
    return _SUFFIXES.get(name, ())


def by_suffix(filename: str, plugins: bool = True) -> tuple[str | None, str]:
    """The format that a file name suggests, if any, and its suffix in lower case. The longest suffix wins."""
    lowered = filename.lower()
    dot = -1
    while (dot := lowered.find(".", dot + 1)) >= 0:
        if name := _owners.get(lowered[dot:]):
            return name, lowered[dot:]
    if plugins and len(names(plugins=False)) < len(names()):
        return by_suffix(filename)
    return None, ""


def stem(filename: str) -> str:
    """A file name without its format's suffix."""
    return filename[: len(filename) - len(by_suffix(filename, plugins=False)[1])]
