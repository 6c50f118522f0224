"""GGUF: one file, or the parts of a split model."""

from tensorio.formats.gguf.adapter import GgufModel

__all__ = ["GgufModel"]
