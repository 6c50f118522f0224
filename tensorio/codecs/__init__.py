"""How stored bytes become arrays and back. numpy only; no file and no layout is known here."""

from tensorio.codecs.base import Array, Codec, Plain, bytes_of, plain, storage
from tensorio.codecs.casts import cast
from tensorio.codecs.dtypes import BITS, DType, dtype_of, kind_of, name_of

__all__ = [
    "BITS",
    "Array",
    "Codec",
    "DType",
    "Plain",
    "bytes_of",
    "cast",
    "dtype_of",
    "kind_of",
    "name_of",
    "plain",
    "storage",
]
