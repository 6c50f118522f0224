"""Numbered, reproducible cases as files, for loaders in other languages."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from construct import Int32ul
from numpy.lib import recfunctions

from tensorio.adapter.format import Example
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.files import saving
from tensorio.files.source import PathLike
from tensorio.fuzz.damage import Damaged, Fault, Subject
from tensorio.fuzz.tape import Tape
from tensorio.schemas import fields

INDEX = "index.json"


class Case(NamedTuple):
    """A valid example, or one with a fault. `tape` records how the example was drawn, and `seed` the fault."""

    name: str
    example: Example
    fault: Damaged | None
    tape: Tape
    seed: str

    @property
    def files(self) -> dict[str, bytes]:
        return (self.fault or self.example).files

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))

    def write(self, folder: PathLike) -> str:
        """Write the files into a folder. Returns the entry's path."""
        entry = os.path.join(folder, next(iter(self.files)))
        saving.write(entry, self.files, overwrite=True)
        for name in self.example.files.keys() - self.files.keys():  # an earlier corpus may have left it there
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, name))
        return entry

    def record(self) -> dict[str, Any]:
        """The case's line of the index."""
        record: dict[str, Any] = {"entry": f"{self.name}/{next(iter(self.files))}", "files": list(self.files)}
        if self.fault:
            label = {key: getattr(self.fault, key) for key in ("kind", "file", "offset", "field")}
            return record | {"expect": "refuse" if self.fault.must_refuse else "either", "fault": label}
        tensors = [
            {"name": name, "dtype": _dtype_name(array), "shape": list(array.shape), "sha256": digest(array)}
            for name, array in self.example.tensors.items()
        ]
        return record | {"expect": "accept", "tensors": tensors}


def cases(subject: Subject, count: int, seed: int = 0) -> Iterator[Case]:
    """Every fourth case is valid and the others have one fault, the one that has come up least so far."""
    seen: Counter[Fault] = Counter()
    for number in range(count):
        example = subject.example(tape := Tape(f"{seed}/{number}"))
        fault_seed = f"{seed}/{number}/fault"
        fault = subject.damaged(example, Tape(fault_seed), seen.__getitem__) if number % 4 else None
        seen.update([fault.fault] if fault else [])
        yield Case(f"{number:05}-{fault.kind if fault else 'valid'}", example, fault, tape, fault_seed)


def write_corpus(
    what: str | fields.Schema,
    folder: PathLike,
    count: int = 100,
    seed: int = 0,
    *,
    unusual: bool = False,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Write cases of a format or a schema, each in a folder of its own, and an index, which is returned."""
    claim(folder, overwrite)
    records = []
    for case in cases(Subject(what, unusual), count, seed):
        case.write(os.path.join(folder, case.name))
        records.append(case.record())
    write_index(folder, records)
    return records


def claim(folder: PathLike, overwrite: bool) -> None:
    if os.path.isdir(folder) and os.listdir(folder) and not overwrite:
        raise Error(f"the folder {os.fspath(folder)!r} is not empty; pass --force (overwrite=True) to write into it")


def write_index(folder: PathLike, records: list[dict[str, Any]]) -> None:
    saving.write(os.path.join(folder, INDEX), {INDEX: (json.dumps(records, indent=1) + "\n").encode()})


def digest(array: Array) -> str:
    """SHA-256 of the values in C order, little-endian. A string is its length as a uint32, then its bytes."""
    if array.dtype == object:
        return hashlib.sha256(fields.Strings(array.size, Int32ul).build(array.ravel().tolist())).hexdigest()
    packed = recfunctions.repack_fields(array.dtype, recurse=True)
    return hashlib.sha256(array.astype(packed.newbyteorder("<")).tobytes()).hexdigest()


def _dtype_name(array: Array) -> str:
    return "bytes" if array.dtype == object else array.dtype.name
