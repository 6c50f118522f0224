"""A file of one or more Netpbm images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio.adapter import registry
from tensorio.adapter.casting import with_dtype
from tensorio.errors import Error
from tensorio.formats.netpbm import images
from tensorio.model import Example, Files, Model, build
from tensorio.schemas import fields, netpbm
from tensorio.tensor import Tensor

_DERIVED = ("magic", "width", "height", "depth")


@registry.register
class NetpbmModel(Model):
    """The tensor is `image`, or `image.0`, `image.1` and so on. `metadata["images"]` has what each header says."""

    format = "netpbm"
    schema = netpbm.File
    signature = netpbm.MAGIC + rb"[\s#]"
    weights_only = True

    def _read(self) -> list[Tensor]:
        source, strict = self.source, self.strict and not self.header_only
        self.container = source.parse(netpbm.File, strict=strict, partial=self.header_only)
        tensors, found = [], self.container["images"]
        for number, (name, image) in enumerate(zip(_names(len(found)), found, strict=True)):
            magic, header, start = image["magic"], image["header"], image["raster_start"]
            shape, size = tuple(map(int, netpbm.shape_of(magic, header))), netpbm.raster_size(magic, header)
            codec = images.codec_of(magic, header, strict)
            tensors.append(Tensor(name, shape, codec, image["raster"], source.entry, start, number, size))
        return tensors

    def _describe(self) -> dict[str, Any]:
        return {"images": [images.facts_of(image) for image in self.container["images"]]}

    def _write(self, name: str, *, dtype: Any = None, plain: bool | None = None, maxval: int | None = None) -> Files:
        same_kinds = dtype is None and not self._restructured()
        suffix = "" if same_kinds and _suffix(name) == _suffix(self.files[0]) else _suffix(name)
        if same_kinds and plain is None and maxval is None and not (suffix or self._edits()):
            return {name: self._built()}
        found, given = self.container["images"], {} if maxval is None else {"maxval": maxval}
        made = [
            images.image_of(tensor, suffix, plain, given, None if tensor.site is None else found[tensor.site])
            for tensor in with_dtype(list(self._tensors.values()), dtype)
        ]
        surplus = self.container["surplus"] if made and made[-1] is found[-1] else None
        return {name: self._built({"images": made, "surplus": surplus})}

    @classmethod
    def _create(
        cls, name: str, tensors: list[Tensor], metadata: Any, *, plain: bool = False, maxval: int | None = None
    ) -> Files:
        option = {} if maxval is None else {"maxval": maxval}
        pairs = zip(tensors, _settings(metadata or {}, len(tensors)), strict=True)
        made = [images.image_of(tensor, _suffix(name), plain, given | option) for tensor, given in pairs]
        return {name: build(netpbm.File, {"images": made})}

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        made: list[Any] = []
        arrays = []
        for _ in range(draw.count(3, 1)):
            # Netpbm reads PFM with a tool of its own, which takes one image and no comments.
            usual = [magic for magic in netpbm.HEADERS if magic[1].isdigit() or not made]
            magic = draw.choice(list(netpbm.HEADERS) if draw.unusual else usual)
            alone = magic[1] in "fF" and not draw.unusual
            gaps = {"header.before_width": b"\n", "header.before_height": b" ", "header.before_last": b"\n"}
            image = draw.value(netpbm.Image, {"magic": magic, **(gaps if alone else {})})
            header = image["header"]
            codec = images.codec_of(magic, header)
            array = draw.array(codec.dtype_name, netpbm.shape_of(magic, header))
            if "scale" not in header:
                array = (array.astype(int) % (header.get("maxval", 1) + 1)).astype(array.dtype)
            arrays.append(array.astype(codec.dtype))
            made.append({**image, "raster": codec.encode(array), "gap": b"" if magic in netpbm.PLAIN else image["gap"]})
            if alone:
                break
        data = bytes(build(netpbm.File, {"images": made}))
        if data.count(b"\n") == data.count(b"\r\n"):  # a spare byte would then look like the work of a text transfer
            data = bytes(build(netpbm.File, {"images": [{**image, "gap": b""} for image in made]}))
        return Example({"model.pnm": data}, dict(zip(_names(len(arrays)), arrays, strict=True)))


def _names(count: int) -> list[str]:
    return ["image"] if count == 1 else [f"image.{number}" for number in range(count)]


def _suffix(name: str) -> str:
    """The suffix of a name if it calls for one kind of image."""
    format, suffix = registry.by_suffix(name, plugins=False)
    return suffix if format == "netpbm" and suffix != ".pnm" else ""


def _settings(metadata: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The settings of each image, from those for all or from a list like `NetpbmModel.metadata`."""
    each = metadata["images"] if metadata.keys() == {"images"} else [metadata] * count
    if not (isinstance(each, list | tuple) and all(isinstance(settings, Mapping) for settings in each)):
        raise Error(f"the metadata's 'images' must be a list with a mapping for each image, not {each!r:.60}")
    if len(each) != count:
        raise Error(f"the metadata describes {len(each):,} images, but there are {count:,} tensors")
    for key in {key for settings in each for key in settings} - {*images.SETTINGS, *_DERIVED}:
        raise Error(f"a Netpbm header has no {key!r}; it takes {', '.join(images.SETTINGS)}")
    return [dict(settings) for settings in each]
