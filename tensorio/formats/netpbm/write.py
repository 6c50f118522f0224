"""Tensors as a file of images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio.adapter import registry
from tensorio.adapter.casting import with_dtype
from tensorio.adapter.format import Files, build
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.errors import Error
from tensorio.formats import SUFFIXES
from tensorio.formats.netpbm import images
from tensorio.formats.netpbm.options import WriteOptions
from tensorio.schemas import netpbm

_DERIVED = ("magic", "width", "height", "depth")


def write(name: str, changes: Changes, base: Parsed | None, options: WriteOptions) -> Files:
    tensors = with_dtype(changes.tensors, options)
    given = {} if options.maxval is None else {"maxval": options.maxval}
    if base is None:
        pairs = zip(tensors, _settings(changes.metadata, len(tensors)), strict=True)
        made = [images.image_of(tensor, _suffix(name), options.plain, own | given) for tensor, own in pairs]
        return {name: build(netpbm.File, {"images": made})}
    same_kinds = options.dtype is None and not changes.restructured
    suffix = "" if same_kinds and _suffix(name) == _suffix(base.files[0]) else _suffix(name)
    if same_kinds and options.plain is None and not (given or suffix or changes.edits):
        return {name: build(netpbm.File, base.container)}
    found = base.container["images"]
    made = [
        images.image_of(tensor, suffix, options.plain, given, None if tensor.site is None else found[tensor.site])
        for tensor in tensors
    ]
    surplus = base.container["surplus"] if made and made[-1] is found[-1] else None
    return {name: build(netpbm.File, {**base.container, "images": made, "surplus": surplus})}


def _suffix(name: str) -> str:
    """The suffix of a name if it calls for one kind of image."""
    suffix = registry.suffix_of(name)
    return suffix if suffix in SUFFIXES["netpbm"] and suffix != ".pnm" else ""


def _settings(metadata: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The settings of each image, from those for all or from a list like `Model.metadata`."""
    each = metadata["images"] if metadata.keys() == {"images"} else [metadata] * count
    if not (isinstance(each, list | tuple) and all(isinstance(settings, Mapping) for settings in each)):
        raise Error(f"the metadata's 'images' must be a list with a mapping for each image, not {each!r:.60}")
    if len(each) != count:
        raise Error(f"the metadata describes {len(each):,} images, but there are {count:,} tensors")
    if unknown := {key for settings in each for key in settings} - {*images.SETTINGS, *_DERIVED}:
        raise Error(f"a Netpbm header has no {unknown.pop()!r}; it takes {', '.join(images.SETTINGS)}")
    return [dict(settings) for settings in each]
