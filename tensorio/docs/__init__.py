"""What a schema tells people: its reference page, and the meaning of every byte of a file."""

from tensorio import formats as formats  # which makes the built-in ones known to the registry
from tensorio.docs.explaining.explanation import Explanation, explain
from tensorio.docs.explaining.spans import Span
from tensorio.docs.reference import render

__all__ = ["Explanation", "Span", "explain", "render"]
