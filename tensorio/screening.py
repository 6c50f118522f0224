"""The glance that every opened model gets. It only raises suspicion; `diagnosis` is imported to settle it."""

from __future__ import annotations

from tensorio.files.source import Source
from tensorio.tensor import Tensor, end_of

HEAD = 1024
"""How many bytes of each file are looked at."""
LFS_POINTER = b"version https://"
GZIP = b"\x1f\x8b\x08"
REPLACEMENT = "\ufffd".encode()
BEFORE_MARKUP = b"\xef\xbb\xbf \t\r\n"


def _looks_off(data: memoryview, holds_values: bool) -> bool:
    """Whether a file starts like a failed download or, if it is meant to be binary, like something handled as text."""
    head = bytes(data[:HEAD])
    if head.startswith((LFS_POINTER, GZIP)) or head.lstrip(BEFORE_MARKUP).startswith(b"<"):
        return True
    return holds_values and (REPLACEMENT in head or 0 < head.count(b"\r\n") == head.count(b"\n"))


def looks_foreign(source: Source) -> bool:
    """Whether an entry may be one of the files that share a signature with a format that we read."""
    head = bytes(source.data[:HEAD])
    return b".npy" not in head if head.startswith(b"PK") else b"pnnx.Input" in head[:64]


def suspects(source: Source, tensors: list[Tensor], strict: bool) -> list[str]:
    """The files that deserve a closer look: those that start oddly, and those that go on after their last tensor.

    A strict reading has accounted for the entry's last bytes, but other files may be shared or padded.
    """
    last = {tensor.file: tensor for tensor in (tensors if len(source.files) > 1 else tensors[-1:])}
    found = []
    for name, data in source.files.items():
        is_entry, tensor = name == source.entry, last.get(name)
        # Where no tensor starts, as in the last of several shards, only a strict reading shows that all bytes are used.
        goes_on = end_of(tensor) < len(data) if tensor else not (strict or is_entry)
        if (goes_on and not (is_entry and strict)) or _looks_off(data, tensor is not None or not is_entry):
            found.append(name)
    return found
