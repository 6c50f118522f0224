"""Reference pages made from schemas, and any file explained byte by byte."""

from tensorio import formats as formats  # which makes the built-in ones known to the registry
from tensorio.docs.reference import render
from tensorio.docs.spans import Span
from tensorio.docs.tiling import Explanation, explain

__all__ = ["Explanation", "Span", "explain", "render"]
