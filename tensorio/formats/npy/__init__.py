"""NumPy's .npy: one array. The modules here also serve the members of an .npz."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorio.adapter.format import Example, Format, Repaired, build
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.registry import register
from tensorio.errors import Finding
from tensorio.formats import SUFFIXES
from tensorio.formats.npy import example, read, repair, rules, write
from tensorio.schemas import fields, npy


@register
class NpyFormat(Format[Parsed]):
    """The one tensor is called `array`. `metadata` has the header's `version`, `descr` and `fortran_order`."""

    name = "npy"
    schema = npy.File
    suffixes = SUFFIXES[name]
    signature = npy.MAGIC
    WriteOptions = CastOptions
    weights_only = True

    read = staticmethod(read.read)
    write = staticmethod(write.write)

    def describe(self, parsed: Parsed) -> dict[str, Any]:
        file = parsed.container
        header = {key: value for key, value in file["header"].items() if key not in ("shape", "text")}
        return {"version": f"{file['major']}.{file['minor']}", **header}

    def verify(self, parsed: Parsed) -> Iterator[Finding]:
        return rules.findings(parsed.container, parsed.tensors[0], parsed.reader.source)

    def repair(self, name: str, parsed: Parsed) -> Repaired:
        file, actions = repair.repaired(parsed.container, read.NAME, parsed.tensors)
        return Repaired({name: build(npy.File, file)}, actions)

    def example(self, draw: fields.Draw) -> Example:
        data, array = example.file_and_array(draw)
        return Example({"model.npy": data}, {read.NAME: array})
