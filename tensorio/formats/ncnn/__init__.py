"""ncnn: a graph in `.param` or `.param.bin`, and its weights in `.bin`."""

from tensorio.formats.ncnn.adapter import NcnnModel, build
from tensorio.formats.ncnn.graph import Layer
from tensorio.formats.ncnn.script import inference_script
from tensorio.schemas import ncnn

Blob, Layout = ncnn.notation.Blob, ncnn.notation.Layout

__all__ = ["Blob", "Layer", "Layout", "NcnnModel", "build", "inference_script"]
