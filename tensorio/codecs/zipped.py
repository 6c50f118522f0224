"""The members of a ZIP archive: checking, inflating and deflating them, in blocks and on all cores."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorio.codecs.base import Array, Codec
from tensorio.host import threads
from tensorio.schemas import fields, npz

_BLOCK = 1 << 21
_STEP = 1 << 18


def _times(a: int, b: int) -> int:
    """The product of two polynomials, modulo that of CRC-32. The highest bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ 0xEDB88320 * (b & 1)
    return product


@lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    return 1 << 31 - 8 * size if size < 2 else _times(_shift(size // 2), _shift(size - size // 2))


def _appended(crc: int, next_crc: int, next_size: int) -> int:
    """The CRC of two blocks end to end."""
    return _times(_shift(next_size), crc) ^ next_crc if crc else next_crc


def _compare(found: int, stated: int) -> None:
    if found != stated:
        raise fields.Malformed(f"is damaged: its CRC-32 is {found:08x}, not the stated {stated:08x}", kind="checksum")


class _Member(Codec):
    """The values of one member, whose bytes before compression have the CRC `crc`. `inner` decodes them."""

    def __init__(self, inner: Codec, crc: int) -> None:
        self.inner = inner
        self.crc = crc
        self.dtype = inner.dtype
        self.dtype_name = inner.dtype_name


class Stored(_Member):
    """A view into `contents`. No part is given out before the whole has been checked, once."""

    is_view = True

    def __init__(self, inner: Codec, crc: int, contents: memoryview) -> None:
        super().__init__(inner, crc)
        self.name, self.unit = inner.name, inner.unit
        self._unchecked: memoryview | None = contents
        if len(contents) > _BLOCK:
            self._unclaimed = iter(range(0, len(contents), _BLOCK))
            self._sums: dict[int, int] = {}

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        if (contents := self._unchecked) is not None:
            _compare(zlib.crc32(contents) if len(contents) <= _BLOCK else self._shared_crc(contents), self.crc)
            self._unchecked = None
        return self.inner.decode(raw, shape)

    def _shared_crc(self, contents: memoryview) -> int:
        """Threads that ask at the same time share the blocks out, and none waits: it redoes a block still under way."""

        def block(start: int) -> int:
            if start not in self._sums:
                self._sums[start] = zlib.crc32(contents[start : start + _BLOCK])
            return self._sums[start]

        threads.spread(lambda _: list(map(block, self._unclaimed)), range(threads.CORES))
        crc = 0
        for start in range(0, len(contents), _BLOCK):
            crc = _appended(crc, block(start), min(_BLOCK, len(contents) - start))
        return crc


class Compressed(_Member):
    """`size` bytes when inflated, of which the values are all but the first `skip`."""

    def __init__(self, inner: Codec, method: int, crc: int, size: int, skip: int) -> None:
        super().__init__(inner, crc)
        self.name = npz.METHODS[method]
        self.method = method
        self.size_inflated = size
        self.skip = skip

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        lead = -self.skip % 64  # so that the values are aligned
        try:
            buffer = np.empty(lead + self.size_inflated, np.uint8).data[lead:]
        except MemoryError:
            raise fields.Malformed(f"inflates to {self.size_inflated:,} bytes, more than there is memory for") from None
        position = 0
        for piece in checked(raw, self.method, self.crc, self.size_inflated):
            buffer[position : position + len(piece)] = piece
            position += len(piece)
        return self.inner.decode(buffer[self.skip :], shape)


def inflated(raw: memoryview, method: int, most: int, step: int = _STEP) -> Iterator[bytes]:
    """Pieces of a compressed stream, until it ends or they add up to `most` bytes."""
    inflater, failure = _inflater(method)
    try:
        if method == npz.LZMA:  # the head of a .lzma file of unknown size, from the properties in ZIP's own
            inflater.decompress(bytes(raw[4:9]) + b"\xff" * 8)
            raw = raw[9:]
        for start in range(0, len(raw), step):
            pending: bytes | memoryview = raw[start : start + step]
            while not inflater.eof and (piece := inflater.decompress(pending, min(most, _BLOCK))):
                yield piece
                pending, most = getattr(inflater, "unconsumed_tail", b""), most - len(piece)
                if not most:
                    return
            if inflater.eof:
                return
    except (failure, MemoryError) as error:
        raise fields.Malformed(f"is damaged: {error}", kind="checksum") from None
    raise fields.Malformed("is damaged: its compressed stream does not end", kind="checksum")


def _inflater(method: int) -> tuple[Any, type[Exception]]:
    """A decompressor, and what it raises."""
    if method == npz.BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if method == npz.LZMA:
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_ALONE), lzma.LZMAError
    return zlib.decompressobj(-zlib.MAX_WBITS), zlib.error


def checked(contents: fields.Payload, method: int, crc: int, size: int) -> Iterator[bytes | memoryview]:
    """A member's bytes before compression, in pieces and never more than `size`. Raises if they are not as stated."""
    raw, total, found = fields.joined(contents), 0, 0
    for piece in (raw,) if method == npz.STORED else inflated(raw, method, size + 1):
        if (total := total + len(piece)) > size:
            raise fields.Malformed(f"is damaged: it inflates to more than the {size:,} bytes stated", kind="checksum")
        found = zlib.crc32(piece, found)
        yield piece
    if total < size:
        raise fields.Malformed(f"is damaged: it inflates to {total:,} bytes, not the {size:,} stated", kind="checksum")
    _compare(found, crc)


class Packed(NamedTuple):
    """A member ready to be written. `crc` and `size` are those before compression."""

    contents: fields.Payload
    method: int
    crc: int
    size: int


def pack(files: Sequence[tuple[fields.Rope, bool]]) -> list[Packed]:
    """Each file with its CRC, and deflated if its flag says so. The result does not depend on the number of cores.

    A header precedes its member, so computed parts of a stored file are made here and again when they are written.
    """
    blocks = [_blocks(rope) for rope, _ in files]
    jobs = [(n, k) for n, cut in enumerate(blocks) for k in range(len(cut))]
    done: dict[tuple[int, int], tuple[int, bytes]] = {}

    def work(n: int, k: int) -> None:
        crc, pieces = 0, []
        deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS) if files[n][1] else None
        for part in blocks[n][k]:
            crc = zlib.crc32(part, crc)
            if deflater:
                pieces.append(deflater.compress(part))
        if deflater:  # streams that end on a flush can be joined
            pieces.append(deflater.flush(zlib.Z_FINISH if k + 1 == len(blocks[n]) else zlib.Z_SYNC_FLUSH))
        done[n, k] = crc, b"".join(pieces)

    batches = list(threads.batches(jobs, lambda job: len(blocks[job[0]][job[1]]), _BLOCK))
    threads.spread(lambda batch: list(map(work, *zip(*batch, strict=True))), batches)
    packed = []
    for n, (rope, deflate) in enumerate(files):
        crc = 0
        for k, block in enumerate(blocks[n]):
            crc = _appended(crc, done[n, k][0], len(block))
        contents = fields.Rope(done[n, k][1] for k in range(len(blocks[n]))) if deflate else rope
        packed.append(Packed(contents, npz.DEFLATED if deflate else npz.STORED, crc, len(rope)))
    return packed


def _blocks(rope: fields.Rope) -> list[fields.Rope]:
    if len(rope) <= _BLOCK:
        return [rope]
    parts: list[bytes | memoryview | fields.Deferred] = []
    for part in rope.parts:
        whole = isinstance(part, fields.Deferred)
        parts += [part] if whole else [part[start : start + _BLOCK] for start in range(0, len(part), _BLOCK)]
    return [fields.Rope(batch) for batch in threads.batches(parts, len, _BLOCK)]
