"""ONNX: a protobuf message, and the files of external data that it names."""

from tensorio.formats.onnx.adapter import OnnxModel

__all__ = ["OnnxModel"]
