"""The traces left in a binary file that was handled as text. Each test stops at the first byte that clears the file."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from tensorio.codecs import plain
from tensorio.ops.quick_checks import REPLACEMENT
from tensorio.schemas import fields
from tensorio.tensor import Tensor

BEYOND_CHANCE = 8
"""In binary data one LF in 256 follows a CR, so this many in a row do not."""
_LF, _CR = 10, 13
_CHUNK = 1 << 16
SAMPLE = 16 << 20
"""How much of a file is searched for traces. The functions here are given no more."""
LENGTHENED, SHORTENED = "LF into CRLF", "CRLF into LF"
_WINDOW = 32
# For each float type: its width, and the values of its top byte, less the sign, at the magnitudes that weights have.
_USUAL = {"float32": (4, range(0x32, 0x48)), "bfloat16": (2, range(0x32, 0x48)), "float16": (2, range(0x10, 0x50))}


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


def only_lf(data: memoryview) -> bool:
    """Whether there is an LF, but none after a CR."""
    return first_crlf(data) is None and _find(data, b"\n") is not None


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


def first_slip(data: memoryview) -> int | None:
    """An LF within a run of floats, after which they go on one byte early. This needs no knowledge of the layout."""
    array = np.frombuffer(data, np.uint8)
    feeds = np.array([match.start() for match in islice(re.finditer(b"\n", data), 4096)], np.intp)
    feeds = feeds[(feeds > 2 * _WINDOW + 4) & (feeds < array.size - 2 * _WINDOW - 4)]
    found = []
    for width, usual in _USUAL.values():
        fits, steps = np.isin(np.arange(256) & 0x7F, usual), np.arange(width, 2 * _WINDOW + 1, width)
        for top in range(width):
            tops = feeds[:, None] + top  # where the top byte of the value that lost its CR was
            before, early, in_step = (fits[array[tops + way]].mean(axis=1) for way in (-steps, steps - 1, steps))
            found += feeds[(before == 1) & (early == 1) & (in_step < 0.6)].tolist()
    # Padding and constants look like floats by chance. Weights are varied, before the place and after it.
    sides = {at: (data[at - 2 * _WINDOW : at], data[at : at + 2 * _WINDOW]) for at in found}
    return min((at for at in found if all(len(set(side)) > 16 for side in sides[at])), default=None)


def looks_like_weights(data: memoryview) -> bool:
    """Whether bytes are varied floats of the magnitudes that weights have, from whichever byte they are read."""
    octets = np.frombuffer(data, np.uint8)
    if is_text(data) and bytes(data).isascii():
        return False
    for width, usual in _USUAL.values():
        for phase in range(width):
            tops = octets[phase::width] & 0x7F
            tops = tops[tops != 0]  # a zero says nothing
            enough = len(tops) >= (1 if width == 4 and phase == 3 and len(octets) % 4 == 0 else _WINDOW // 2)
            if enough and ((usual.start <= tops) & (tops < usual.stop)).mean() >= 0.9:
                return True
    return False


def first_shift(data: fields.Data, tensors: Iterable[Tensor], after: int = 0) -> int | None:
    """An offset beyond `after` where floats make sense only if read out of step: bytes were lost or put in before it.

    A file that is merely cut short has every value that is left in its place.
    """
    floats = [t for t in tensors if _stored_as(t) in _USUAL and t.offset is not None and t.size >= _WINDOW]
    for tensor in floats[:: len(floats) // 64 + 1] + floats[-1:]:
        width, usual = _USUAL[_stored_as(tensor)]
        first, span = tensor.offset or 0, _WINDOW * width
        last = (min(tensor.nbytes, len(data) - first) - span) // width
        for start in (first + last * eighth // 8 * width for eighth in range(9) if last >= 0):
            window = bytes(data[start : start + span])
            fits = [sum(byte & 0x7F in usual for byte in window[phase::width]) for phase in range(width)]
            is_out_of_step = fits[-1] < 0.7 * _WINDOW and max(fits) >= _WINDOW - 2
            if start + span > after and is_out_of_step and len(set(window)) > 24:
                return start
    return None


def _stored_as(tensor: Tensor) -> str:
    """The dtype of a plain little-endian tensor, or else its encoding, which may be a narrower float."""
    codec = tensor.codec
    return codec.dtype_name if codec.dtype_name in _USUAL and codec == plain(codec.dtype_name) else codec.name


def line_feeds_before(data: bytes, stop: int, most: int) -> Iterator[int]:
    """The offsets of the last few LFs before `stop`, nearest first."""
    for _ in range(most):
        if (stop := data.rfind(b"\n", 0, stop)) < 0:
            return
        yield stop


def _find(data: memoryview, needle: bytes) -> int | None:
    match = re.search(needle, data)
    return match.start() if match else None
