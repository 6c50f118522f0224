"""The contents of ZIP members: checking, inflating and deflating them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tensorio.codecs.base import Array, Codec, Plain
from tensorio.host import threads
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip

_BLOCK = 1 << 20
_STEP = 1 << 18

crc32 = zlib_ng.crc32


class Packed:
    """A member's bytes as they lie in an archive. `crc` and `size` are those before compression.

    A `crc` of None is not checked.
    """

    __slots__ = ("crc", "data", "is_checked", "method", "size")

    def __init__(self, data: fields.Payload, method: int, crc: int | None, size: int) -> None:
        self.data = data
        self.method = method
        self.crc = crc
        self.size = size
        self.is_checked = False

    def pieces(self) -> Iterator[bytes | memoryview]:
        """The bytes before compression, and never more than `size`. Raises `Malformed` if they are not as stated."""
        total = found = 0
        for piece in fields.Rope([self.data]) if self.method == pkzip.STORED else self._inflated(self.size + 1, _STEP):
            if (total := total + len(piece)) > self.size:
                raise _damaged(f"it inflates to more than the {self.size:,} bytes stated")
            found = crc32(piece, found)
            yield piece
        if total < self.size:
            raise _damaged(f"it inflates to {total:,} bytes, not the {self.size:,} stated")
        self.compare(found)

    def compare(self, found: int) -> None:
        if self.crc is not None and found != self.crc:
            raise _damaged(f"its CRC-32 is {found:08x}, not the stated {self.crc:08x}")
        self.is_checked = True

    def check(self) -> None:
        if not self.is_checked:
            for _ in self.pieces():
                pass

    def head(self, size: int) -> bytes:
        """The first `size` bytes before compression, or all that there are, unchecked."""
        if self.method == pkzip.STORED:
            return bytes(self.data[:size])
        return b"".join(self._inflated(size, 1 << 8))

    def unpacked(self, skip: int = 0) -> memoryview:
        """The bytes before compression from `skip` on, checked, in new memory that is aligned for any dtype."""
        lead = -skip % 64
        try:
            buffer = np.empty(lead + self.size, np.uint8).data[lead:]
        except MemoryError:
            raise fields.Malformed(f"inflates to {self.size:,} bytes, more than there is memory for") from None
        position = 0
        for piece in self.pieces():
            buffer[position : position + len(piece)] = piece
            position += len(piece)
        return buffer[skip:]

    def _inflated(self, most: int, step: int) -> Iterator[bytes]:
        """Pieces of the compressed stream, until it ends or they add up to `most` bytes."""
        (inflater, failure), data, start = _inflater(self.method), self.data, 0
        try:
            if self.method == pkzip.LZMA:  # the head of a .lzma file of unknown size, from the properties in ZIP's own
                inflater.decompress(bytes(data[pkzip.LZMA_PROPERTIES]) + b"\xff" * 8)
                start = pkzip.LZMA_PROPERTIES.stop
            while start < len(data):
                pending: bytes | memoryview = fields.joined(data[start : start + step])
                start, step = start + step, min(2 * step, _STEP)
                while not inflater.eof and (piece := inflater.decompress(pending, min(most, _BLOCK))):
                    yield piece
                    pending, most = getattr(inflater, "unconsumed_tail", b""), most - len(piece)
                    if not most:
                        return
                if inflater.eof:
                    return
        except (failure, MemoryError) as error:
            if isinstance(error, OSError) and error.errno:  # the file's fault, and not bzip2's
                raise
            raise _damaged(str(error)) from None
        raise _damaged("its compressed stream does not end")


def _damaged(cause: str) -> fields.Malformed:
    return fields.Malformed(f"is damaged: {cause}", kind="checksum")


def _inflater(method: int) -> tuple[Any, Any]:
    """A decompressor, and what it raises."""
    if method == pkzip.BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if method == pkzip.LZMA:
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_ALONE), lzma.LZMAError
    return zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), zlib_ng.error


class _MemberCodec(Codec):
    """Values that `inner` decodes from the contents of a member, `skip` bytes in."""

    def __init__(self, inner: Codec, packed: Packed, skip: int) -> None:
        self.inner = inner
        self.packed = packed
        self.skip = skip
        self.dtype_name = inner.dtype_name

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.inner.dtype


class Stored(_MemberCodec):
    """A window on a member that is not compressed. No value is given out before the whole has been checked, once.

    `head_crc` is that of the bytes before the window, if it is known.
    """

    _waiting = threading.Lock()

    def __init__(self, inner: Codec, packed: Packed, skip: int = 0, head_crc: int = 0) -> None:
        super().__init__(inner, packed, skip)
        self.name, self.unit, self.is_view = inner.name, inner.unit, inner.is_view
        self._head_crc = head_crc

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        return self.inner.strides(shape)

    def _is_all(self, size: int) -> bool:
        """Whether so many bytes and `head_crc` cover the member, which then need not be read a second time."""
        return self.skip + size == self.packed.size and bool(self._head_crc or not self.skip)

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        if not self.packed.is_checked:
            if self._is_all(len(raw)):
                self.packed.compare(crc32(raw, self._head_crc))
            else:
                with self._waiting:  # the threads that decode its parts must not each read all of it
                    self.packed.check()
        return self.inner.decode(raw, shape)

    def tally(self, size: int) -> Callable[[int, memoryview], None] | None:
        if type(self.inner) is not Plain or not self._is_all(size):
            return None
        sums: dict[int, tuple[int, int]] = {}
        lock, left = threading.Lock(), size

        def add(start: int, piece: memoryview) -> None:
            nonlocal left
            if self.packed.is_checked:
                return
            crc = crc32(piece)
            with lock:
                left -= 0 if start in sums else len(piece)
                sums[start] = crc, len(piece)
                if left:
                    return
            found = self._head_crc
            for _, (crc, length) in sorted(sums.items()):
                found = zlib_ng.crc32_combine(found, crc, length)
            self.packed.compare(found)

        return add


class Compressed(_MemberCodec):
    """The tensor's stored bytes are the whole compressed member, and its values `size` bytes of the inflated one.

    Tensors that lie in one member give a common `kept`, in which the latest such member stays inflated.
    """

    def __init__(
        self, inner: Codec, packed: Packed, skip: int, size: int, kept: dict[Packed, memoryview] | None = None
    ) -> None:
        super().__init__(inner, packed, skip)
        self.name = pkzip.METHODS[packed.method]
        self._size = size
        self._kept = kept

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        packed = Packed(raw, self.packed.method, self.packed.crc, self.packed.size)
        if self._kept is None:
            values = self.inner.decode(packed.unpacked(self.skip)[: self._size], shape)
            return values if type(self.inner) is Plain and self.skip + self._size == packed.size else values.copy("K")
        if (whole := self._kept.get(self.packed)) is None:
            self._kept.clear()
            whole = self._kept[self.packed] = packed.unpacked()
        return self.inner.decode(whole[self.skip : self.skip + self._size], shape).copy("K")


def pack(files: Sequence[tuple[fields.Payload, bool]]) -> list[Packed]:
    """Each file with its CRC, and deflated if its flag says so.

    A header precedes its member, so computed parts of a stored file are made here and again when they are written.
    """
    batches = list(threads.batches(files, lambda file: len(file[0]), _BLOCK))
    done = threads.spread(lambda batch: [_packed(*file) for file in batch], batches)
    return [packed for batch in done for packed in batch]


def _packed(data: fields.Payload, deflate: bool) -> Packed:
    crc, pieces = 0, []
    deflater = zlib_ng.compressobj(wbits=-zlib_ng.MAX_WBITS) if deflate else None
    for piece in data if isinstance(data, fields.Rope) else (data,):
        crc = crc32(piece, crc)
        if deflater:
            pieces.append(deflater.compress(piece))
    if deflater:
        return Packed(fields.Rope([*pieces, deflater.flush()]), pkzip.DEFLATED, crc, len(data))
    return Packed(data, pkzip.STORED, crc, len(data))
