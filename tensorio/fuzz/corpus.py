"""Cases as folders of files with an index, for loaders in other languages and for running them again."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from construct import Int32ul
from numpy.lib import recfunctions

from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.files import paths, saving
from tensorio.files.source import PathLike, Source
from tensorio.fuzz.cases import Case
from tensorio.fuzz.damage import Fault, Files, pattern_of
from tensorio.ops import opening
from tensorio.schemas import fields

INDEX = "index.json"
VERSION = 2
"""Of a record of the index. The first had no `version`, `variant`, `format`, `rule` or `pattern`."""
Record = dict[str, Any]


def write_files(folder: PathLike, files: Files) -> None:
    for name, data in files.items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileNotFoundError):  # a link in its place is replaced, not followed
            os.unlink(path)
        with open(path, "xb") as file:
            file.writelines(fields.Rope([data]))


def write_case(folder: PathLike, case: Case) -> str:
    """Write a case into a folder of its own, inside `folder`. Returns the entry's path."""
    own, files = os.path.join(folder, case.name), case.files
    write_files(own, files)
    saving.remove([os.path.join(own, name) for name in case.original if name not in files])  # an earlier run's
    return os.path.join(own, next(iter(files)))


def record_of(case: Case, format: str | None) -> Record:
    files = list(case.files)
    record = {"version": VERSION, "format": format, "entry": f"{case.name}/{files[0]}", "files": files}
    if fault := case.fault:
        label = {key: getattr(fault, key) for key in ("kind", "file", "offset", "field", "pattern", "rule")}
        return record | {"variant": case.labels, "expect": "refuse" if fault.rule else "either", "fault": label}
    tensors = [
        {"name": name, "dtype": _dtype_name(array), "shape": list(array.shape), "sha256": _digest(array)}
        for name, array in case.tensors.items()
    ]
    return record | {"variant": case.labels, "expect": "accept", "tensors": tensors}


def write_corpus(folder: PathLike, cases: Iterable[Case], format: str | None) -> list[Record]:
    """Write the cases and their index, which is returned."""
    records = []
    for case in cases:
        write_case(folder, case)
        records.append(record_of(case, format))
    write_index(folder, records)
    return records


def claim(folder: PathLike, overwrite: bool) -> None:
    if os.path.isdir(folder) and os.listdir(folder) and not overwrite:
        raise Error(f"the folder {os.fspath(folder)!r} is not empty; pass --force (overwrite=True) to write into it")


def write_index(folder: PathLike, records: list[Record]) -> None:
    os.makedirs(folder, exist_ok=True)
    saving.replace({os.path.join(folder, INDEX): (json.dumps(records, indent=1) + "\n").encode()}, None)


def raw_values(array: Array) -> bytes:
    """The values in C order, little-endian. A string is its length as a uint32, then its bytes."""
    if array.dtype == object:
        return fields.Strings(array.size, Int32ul).build(array.ravel().tolist())
    packed = recfunctions.repack_fields(array.dtype, recurse=True)
    return array.astype(packed.newbyteorder("<"), copy=False).tobytes()


def _digest(array: Array) -> str:
    return hashlib.sha256(raw_values(array)).hexdigest()


def _dtype_name(array: Array) -> str:
    return "bytes" if array.dtype == object else array.dtype.name


# Reading a folder back


def saved_folder(path: str) -> str | None:
    """The folder of saved cases that a path names, by itself or by its index."""
    if os.path.basename(path) == INDEX and os.path.isfile(path):
        return os.path.dirname(path) or os.curdir
    return path if os.path.isfile(os.path.join(path, INDEX)) else None


def read_index(folder: str) -> list[Record]:
    path = os.path.join(folder, INDEX)
    try:
        with open(path, "rb") as file:
            records: list[Record] = json.load(file)
        newest = max((record.get("version", 1) for record in records), default=1)
        if newest <= VERSION:
            for record in records:
                _check_record(record)
    except FileNotFoundError:
        raise Error(f"{folder!r} has no {INDEX}, so it is no folder that `tensorio fuzz --out` wrote") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise Error(f"{path!r} is no index of cases ({type(error).__name__}: {error})") from None
    if newest > VERSION:
        raise Error(f"{path!r} has version {newest}, and this release reads up to {VERSION}; upgrade tensorio")
    return records


def _check_record(record: Record) -> None:
    """The folder may be a stranger's, so its names are not trusted."""
    name, _, entry = record["entry"].partition("/")
    if entry != record["files"][0] or not all(map(paths.stays_inside, [name, *record["files"]])):
        raise ValueError(f"the files of {record['entry']!r} do not lie in its folder")
    if ":" in (record.get("format") or ""):  # which would be imported
        raise ValueError(f"the format {record['format']!r} is no name; give a plugin with --format")
    if record["expect"] != "accept":
        _fault_of(record)


def saved_case(folder: str, record: Record, format: str | None) -> Case:
    name = record["entry"].partition("/")[0]
    if not paths.is_readable(folder, record["entry"], None):
        raise Error(f"{record['entry']!r} lies outside {folder!r}")
    source = Source(entry := os.path.join(folder, record["entry"]))
    files = {file: source.read(file) for file in record["files"]}
    if record["expect"] != "accept":
        return Case(name, files, {}, record.get("variant", {}), _fault_of(record))
    # The index has only digests of the values, so they are read from the files.
    tensors: Mapping[str, Array] = (
        opening.open(entry, format=format or record.get("format")) if record.get("tensors") else {}
    )
    return Case(name, files, tensors, record.get("variant", {}))


def _fault_of(record: Record) -> Fault:
    """The saved files have the damage already, so the fault has no edits."""
    label = record["fault"]
    rule = (label.get("rule") or "it breaks a rule of the format") if record["expect"] == "refuse" else ""
    pattern = label.get("pattern", pattern_of(label["field"]))
    return Fault(label["kind"], label["file"], label["offset"], label["field"], pattern, rule)
