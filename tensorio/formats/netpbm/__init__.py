"""Netpbm: `images` describes and makes one image, and `adapter` is the file of them."""

from tensorio.formats.netpbm.adapter import NetpbmModel

__all__ = ["NetpbmModel"]
