"""A Netpbm file for the fuzzer: drawn headers, with rasters that agree with them."""

from __future__ import annotations

from typing import Any

from tensorio.adapter.format import Example, build
from tensorio.formats.netpbm.read import codec_of, names_of
from tensorio.schemas import fields, netpbm

_SHORT_COMMENT = 16


def example(draw: fields.Draw) -> Example:
    draw.variant("entry", [".pnm"])
    sizes = dict.fromkeys(["header.width", "header.height"], lambda context: draw.size())
    made: list[Any] = []
    arrays = []
    for _ in range(draw.count(3, 1)):
        # Netpbm reads PFM with a tool of its own, which takes one image and no comments.
        usual = [magic for magic in netpbm.HEADERS if not made or (magic[1].isdigit() and magic not in netpbm.PLAIN)]
        magic = draw.variant("version", list(netpbm.HEADERS) if draw.unusual else usual)
        alone = magic[1] in "fF" and not draw.unusual
        gaps = {"header.before_width": b"\n", "header.before_height": b" ", "header.before_last": b"\n"}
        if not alone:  # the schema draws short comments itself
            comment = draw.text("c").encode() if magic != "P7" else b""
            gaps = {"header.before_width": b"\n#%s\n" % comment} if len(comment) > _SHORT_COMMENT else {}
        image = draw.value(netpbm.Image, {"magic": magic, **sizes, **gaps})
        header = image["header"]
        codec = codec_of(magic, header)
        array = draw.array(draw.variant("dtype", [codec.dtype_name]), netpbm.shape_of(magic, header))
        if "scale" not in header:
            array = (array.astype(int) % (header.get("maxval", 1) + 1)).astype(array.dtype)
        arrays.append(array.astype(codec.dtype))
        made.append({**image, "raster": codec.encode(array), "gap": b"" if magic in netpbm.PLAIN else image["gap"]})
        # The specification lets a plain file hold one image only.
        if alone or (magic in netpbm.PLAIN and not draw.unusual):
            break
    data = bytes(build(netpbm.File, {"images": made}))
    if data.count(b"\n") == data.count(b"\r\n"):  # a spare byte would then look like the work of a text transfer
        data = bytes(build(netpbm.File, {"images": [{**image, "gap": b""} for image in made]}))
    return Example({"model.pnm": data}, dict(zip(names_of(len(arrays)), arrays, strict=True)))
