"""What makes onnxruntime refuse a model that parses, and mending what has one right mend."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.errors import Finding
from tensorio.formats.onnx import external
from tensorio.formats.onnx.read import Onnx, lacking_opsets
from tensorio.schemas import onnx


def findings(parsed: Onnx) -> Iterator[Finding]:
    source = parsed.reader.source
    yield from map(Finding.of, external.wrong_checksums(source, parsed.links))
    onnx.TENSORS.verify(parsed.as_read)
    if cut := lacking_opsets(source, parsed.as_read):
        yield Finding.of(cut)
