"""Cheap tests for a failed download, run on every open. They only raise suspicion, which `diagnosis` settles."""

from __future__ import annotations

from tensorio.adapter.parsed import Parsed
from tensorio.files.source import Source

HEAD = 1024
"""How many bytes of each file are looked at."""
LFS_POINTER = b"version https://"
GZIP = b"\x1f\x8b\x08"
REPLACEMENT = "\ufffd".encode()
BEFORE_MARKUP = b"\xef\xbb\xbf \t\r\n"


def _looks_off(head: bytes, holds_values: bool) -> bool:
    """Whether a file starts like a failed download or, if it is meant to be binary, like something handled as text."""
    if head.startswith((LFS_POINTER, GZIP)) or head.lstrip(BEFORE_MARKUP).startswith(b"<"):
        return True
    return holds_values and (REPLACEMENT in head or 0 < head.count(b"\r\n") == head.count(b"\n"))


def looks_foreign(source: Source) -> bool:
    """Whether an entry may be one of the files that share a signature with a format that we read."""
    head = source.head()
    if source.entry.lower().endswith(".distcp"):  # with one tensor, it is a sound checkpoint that has lost the name
        return True
    return b"pnnx.Input" in head[:64] or (head.startswith(b"PK") and b"keras_version" in head[:256])


def suspects(parsed: Parsed) -> list[str]:
    """The files that deserve a closer look: those that start oddly, and those that go on after their last tensor.

    A strict reading has accounted for the entry's last bytes, but other files may be shared or padded.
    """
    source, strict = parsed.reader.source, parsed.reader.strict
    tensors = parsed.tensors if len(source.files) > 1 else parsed.tensors[-1:]
    ends = {tensor.file: (tensor.offset or tensor.start) + tensor.nbytes for tensor in tensors}
    found = []
    for name, file in source.files.items():
        is_entry = name == source.entry
        # Where no tensor starts, as in the last of several shards, only a strict reading shows that all bytes are used.
        goes_on = ends[name] < file.size if name in ends else not (strict or is_entry)
        if (goes_on and not (is_entry and strict)) or _looks_off(bytes(file.data[:HEAD]), name in ends or not is_entry):
            found.append(name)
    return found
