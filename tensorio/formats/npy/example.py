"""A .npy file for the fuzzer: a drawn header, and values that agree with it."""

from __future__ import annotations

from tensorio import codecs
from tensorio.adapter.format import build
from tensorio.formats.npy.read import codec_of
from tensorio.schemas import fields, npy

_MOST_PADDING = 9000
"""numpy refuses a header of over 10,000 characters."""


def file_and_array(draw: fields.Draw) -> tuple[bytes, codecs.Array]:
    file = draw.value(npy.Preamble, {"major": draw.variant("version", [1, 2, 3])})
    # Writers may pad a header as far as they like, and loaders tend to keep it in a fixed buffer.
    spaces = 0 if draw.ordinary else len(draw.text(" ", most=_MOST_PADDING)) // npy.ALIGNMENT * npy.ALIGNMENT
    text = file["header"][npy.literal.TEXT].removesuffix("\n") + " " * spaces + "\n"
    file["header"] = {**file["header"], npy.literal.TEXT: text}
    codec, shape = codec_of(file["header"]), file["header"]["shape"]
    if codecs.kind_of(codec.dtype_name):
        array = draw.array(codec.dtype.newbyteorder("="), shape).astype(codec.dtype)
    else:
        array = codec.decode(memoryview(draw.binary(npy.data_size(file["header"]))), shape)
    return bytes(build(npy.File, {**file, "data": codec.encode(array)})), array
