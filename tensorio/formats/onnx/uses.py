"""Moved to `graph`."""

from tensorio.formats.onnx.graph import needed_for_shapes as needed_for_shapes
