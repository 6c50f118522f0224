"""The traces left in a binary file that was handled as text. Each test stops at the first byte that clears the file."""

from __future__ import annotations

import codecs
import re
from itertools import islice

import numpy as np

from tensorio.ops.quick_checks import REPLACEMENT
from tensorio.schemas import fields

BEYOND_CHANCE = 8
"""In binary data one LF in 256 follows a CR, so this many in a row do not."""
_LF, _CR = 10, 13
_CHUNK = 1 << 16
SAMPLE = 16 << 20
"""How much of a file is searched for traces. The functions here are given no more."""
LENGTHENED, SHORTENED = "LF into CRLF", "CRLF into LF"


def may_have_been_text(data: fields.Data) -> bool:
    """False as soon as a file shows both a lone LF and bytes that are no UTF-8, as weights do within a page or two."""
    size = 1 << 12
    while True:
        start = fields.joined(data[:size])
        try:
            codecs.getincrementaldecoder("utf-8")().decode(start)
        except UnicodeDecodeError:
            if re.search(rb"\n(?<!\r\n)", start):
                return False
        if size >= min(len(data), SAMPLE):
            return True
        size *= 4


def is_text(data: memoryview) -> bool:
    """Whether a file has no control character but white space."""
    return not re.search(rb"[\0-\x08\x0e-\x1f]", data)


def count(data: memoryview, needle: bytes) -> int:
    overlap = len(needle) - 1
    return sum(bytes(data[start : start + _CHUNK + overlap]).count(needle) for start in range(0, len(data), _CHUNK))


def surroundings(data: memoryview, needle: bytes) -> set[bytes]:
    """The different settings in which `needle` occurs. A constant that happens to contain it gives just one or two."""
    places = (match.span() for match in islice(re.finditer(needle, data), 256))
    return {bytes(data[max(start - 2, 0) : stop + 2]) for start, stop in places}


def first_replacement(data: memoryview) -> int | None:
    """Where the first U+FFFD is, if the file is valid UTF-8 and such characters stand where numbers would."""
    decoder, replaced, wide = codecs.getincrementaldecoder("utf-8")(), 0, 0
    for start in range(0, len(data), _CHUNK):
        try:
            text = decoder.decode(data[start : start + _CHUNK])
        except UnicodeDecodeError:
            return None
        replaced += text.count("\ufffd")
        wide += len(text) - len(text.encode("ascii", "ignore"))
        if replaced > _CHUNK:
            break
    numeric = 2 * replaced > wide or (replaced and _find(data, REPLACEMENT + rb"[\0-\x08]") is not None)
    return _find(data, REPLACEMENT) if numeric else None


def widened(data: memoryview) -> int:
    """How many bytes a binary file gained if it was read as Latin-1 and written as UTF-8; else 0."""
    if not re.fullmatch(rb"(?:[\0-\x7f]++|[\xc2\xc3](?:[\x80-\xbf]|\Z))*+", data) or is_text(data):
        return 0
    gained = count(data, b"\xc2") + count(data, b"\xc3")
    return gained if gained >= max(BEYOND_CHANCE, len(data) // 16) else 0  # accents in names are rarer


def first_crlf(data: memoryview) -> int | None:
    return _find(data, b"\r\n")


def only_crlf(data: memoryview) -> int:
    """The number of CRLF pairs, if no LF stands alone; else 0."""
    return 0 if re.search(rb"\n(?<!\r\n)", data) else count(data, b"\r\n")


def crlf_throughout(data: memoryview) -> bool:
    """Whether a binary file has many LFs, and every one follows a CR."""
    return bool(only_crlf(data)) and not is_text(data) and len(surroundings(data, b"\r\n")) >= BEYOND_CHANCE


def lacks_crlf(data: memoryview) -> bool:
    """Whether CRLF is all but absent though the pairs next to it, such as 0C 0A and 0E 0A, are common."""
    pairs = np.zeros(256, np.int64)
    for start in range(0, len(data), _CHUNK):
        chunk = np.frombuffer(data[start : start + _CHUNK + 1], np.uint8)
        pairs += np.bincount(chunk[:-1][chunk[1:] == _LF], minlength=256)
    neighbours = pairs[[_CR - 2, _CR - 1, _CR + 1, _CR + 2]]
    expected = min(neighbours.mean(), 2 * neighbours.min())
    return bool(expected >= 8 + 16 * pairs[_CR])  # CR CR LF leaves a CRLF behind


def _find(data: memoryview, needle: bytes) -> int | None:
    match = re.search(needle, data)
    return match.start() if match else None
