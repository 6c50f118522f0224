"""The header and raster that suit a tensor."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec, rasters
from tensorio.errors import CastError, Error
from tensorio.formats.netpbm.read import codec_of, facts_of
from tensorio.schemas import fields, netpbm
from tensorio.tensor import Tensor

SETTINGS = ("maxval", "tupltype", "scale", "comments")
"""What a writer may choose. The rest of a header follows from the tensor and the file's name."""

_BINARY = {"P1": "P4", "P2": "P5", "P3": "P6"}
_TEXT = {binary: text for text, binary in _BINARY.items()}
_BY_DEPTH = {".pbm": {1: "P4"}, ".pgm": {1: "P5"}, ".ppm": {3: "P6"}, ".pfm": {1: "Pf", 3: "PF"}}
_TUPLE_TYPES = {1: "GRAYSCALE", 2: "GRAYSCALE_ALPHA", 3: "RGB", 4: "RGB_ALPHA"}
_FULL_RANGE = {"bool": 1, "uint8": 255, "uint16": netpbm.MAX_MAXVAL}


def image_of(tensor: Tensor, suffix: str, plain: bool | None, given: Mapping[str, Any], old: Any = None) -> Any:
    """A value of `netpbm.Image`. What neither `given` nor the tensor rules out is kept of the `old` image.

    `suffix` may call for a kind; `plain` for text or binary.
    """
    was = facts_of(old) if old else {}
    if not (len(tensor.shape) in (2, 3) and tensor.size):
        wanted = "(height, width) or (height, width, channels), none of them 0"
        raise Error(f"tensor {tensor.name!r}: an image has the shape {wanted}, not {tensor.shape}")
    height, width, depth = (*tensor.shape, 1)[:3]
    magic = _magic(tensor, depth, suffix, plain, was.get("magic"), given.get("maxval"))
    facts = {"width": width, "height": height, "depth": depth}
    facts["comments"] = was.get("comments", [])
    if magic in ("Pf", "PF"):
        facts["scale"] = given.get("scale", was.get("scale", -1.0))
    else:
        facts["comments"] = given.get("comments", facts["comments"])
        facts["maxval"] = 1 if magic in ("P1", "P4") else _maxval(tensor, given.get("maxval"), was.get("maxval"))
    if magic == "P7":
        usual = was.get("tupltype") if was.get("depth") == depth else None
        facts["tupltype"] = given.get("tupltype", _TUPLE_TYPES.get(depth, "") if usual is None else usual)
    for key in SETTINGS:
        if given.get(key) and given[key] != facts.get(key):
            raise Error(f"tensor {tensor.name!r}: a {magic} image cannot have the {key} {given[key]!r}")
    same = old and netpbm.HEADERS[magic] is netpbm.HEADERS[old["magic"]] and was | facts == was
    if same and magic == old["magic"] and tensor.offset is not None:
        return old
    image = _kept(old) if same else {"header": _header(magic, facts), "delimiter": None}
    return image | {"magic": magic, "raster": _raster(tensor, codec_of(magic, image["header"]), facts.get("maxval"))}


def _magic(tensor: Tensor, depth: int, suffix: str, plain: bool | None, old: str | None, maxval: Any) -> str:
    name, was_bitmap = tensor.codec.dtype_name, old in ("P1", "P4")
    if suffix == ".pam" or suffix in _BY_DEPTH:
        magic = "P7" if suffix == ".pam" else _BY_DEPTH[suffix].get(depth)
    elif codecs.kind_of(name) == "float":
        magic = _BY_DEPTH[".pfm"].get(depth)
    elif depth == 1 and (was_bitmap or (name == "bool" and not old and not maxval)):
        magic = "P4"
    else:
        magic = "P7" if old == "P7" else {1: "P5", 3: "P6"}.get(depth, "P7")
    refusal = f"tensor {tensor.name!r}: "
    if magic is None:
        raise Error(refusal + f"a {suffix or '.pfm'} image cannot have the depth {depth}; .pam holds integers of any")
    if magic in ("Pf", "PF") and name not in ("float32", "float16", "bfloat16", *_FULL_RANGE):
        raise Error(refusal + f"PFM holds float32, not {name}; pass dtype='float32' to round the values")
    if magic not in ("Pf", "PF") and codecs.kind_of(name) not in ("int", "bool"):
        raise Error(refusal + f"a {magic} image holds integers, not {name}; pass dtype='uint8' or save as .pfm")
    if old and tensor.offset is not None and was_bitmap != (magic == "P4"):
        raise Error(refusal + "1 is black in PBM but not in the other kinds; save `1 - image` to keep the picture")
    if plain and magic not in _TEXT:
        raise Error(refusal + f"a {magic} image has no text form; only PBM, PGM and PPM have")
    return _TEXT.get(magic, magic) if plain or (plain is None and old in _BINARY) else magic


def _maxval(tensor: Tensor, given: Any, old: int | None) -> int:
    full = _FULL_RANGE.get(tensor.codec.dtype_name)
    if given is None and old and (full is None or (full > 255) == (old > 255)):
        return old
    if (maxval := full if given is None else given) is None:
        way_out = "pass dtype='uint8' or 'uint16', or a maxval"
        raise Error(f"tensor {tensor.name!r}: the range of {tensor.codec.dtype_name} samples is unknown; {way_out}")
    if not (isinstance(maxval, int | np.integer) and 1 <= maxval <= netpbm.MAX_MAXVAL):
        raise Error(f"maxval must be an integer from 1 to {netpbm.MAX_MAXVAL}, not {maxval!r}")
    return int(maxval)


def _header(magic: str, facts: dict[str, Any]) -> dict[str, Any]:
    comments = facts["comments"]
    if not isinstance(comments, list | tuple) or not all(isinstance(line, str) for line in comments):
        raise Error(f"comments must be a list of str, not {comments!r:.60}")
    lines = [line for comment in comments for line in re.split(r"\r\n?|\n", comment)]
    if magic == "P7":
        return facts | {"comments": lines}
    header: dict[str, Any] = {key: facts[key] for key in ("width", "height", "maxval") if key in facts}
    if "scale" in facts:  # PFM defines no comments, and its readers refuse them
        return header | {"scale": str(facts["scale"])}
    text = "".join(f"\n# {line}" for line in lines) + "\n"
    return header | {"before_width": text.encode("utf-8", "surrogateescape")}


def _kept(old: Any) -> dict[str, Any]:
    """An image's header text, ended in a way that no new raster can put in doubt."""
    end = old["delimiter"]
    if end and not (end.endswith(b"\r\n") and netpbm.uses_crlf(old["header"])):
        end = end.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return {"header": old["header"], "delimiter": end, "gap": old["gap"] if len(end or b"") < 2 else b""}


def _raster(tensor: Tensor, codec: Codec, maxval: int | None) -> fields.Payload:
    def encode(values: Any) -> bytes | memoryview:
        array: Array = codecs.cast(values(), codec.dtype.newbyteorder("="), tensor.name)
        if maxval not in (None, 255, netpbm.MAX_MAXVAL) and array.max() > maxval:
            is_bitmap = isinstance(codec, rasters.BitRows | rasters.Digits)
            way_out = "PBM holds only 0 and 1" if is_bitmap else f"pass a maxval above {maxval}"
            raise CastError(f"tensor {tensor.name!r} has the sample {array.max()}; {way_out}")
        return codec.encode(array)

    if codec.unit is None:
        return encode(lambda: tensor.array().reshape(tensor.shape[0], -1))
    return fields.Rope(fields.Deferred(codec.size(count), partial(encode, values)) for count, values in tensor.parts())
