"""The inputs and expected outputs of kernel tests: Netpbm images by name, and .npy files checked by their headers."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.codecs.blocks import in_blocks
from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import paths
from tensorio.files.source import PathLike, SourceLike
from tensorio.model import Model
from tensorio.ops.loading import load
from tensorio.ops.opening import open

FORMATS = {"rgb888": "uint8", "u8": "uint8", "u16": "uint16", "s16": "int16", "u32": "uint32"}
"""The formats of `AssetLibrary.get`, with their dtypes."""
CHANNELS = ("r", "g", "b")
_WEIGHTS = np.array([0.2126, 0.7152, 0.0722], np.float32)


class MismatchError(Error, ValueError):
    """An array or a file has another dtype or shape than the caller expects."""


class _CacheEntry:
    """One key of the cache. Its pixels are `bytes`, which no array that views them can make writable."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: tuple[tuple[int, ...], str, bytes] | None = None


class AssetLibrary:
    """The images in `root/images` and the .npy files under `root`. Safe to share between threads.

    Without a `seed` one is chosen, and can be read back to repeat a run.
    """

    def __init__(self, root: PathLike, seed: int | None = None) -> None:
        self.root = os.path.abspath(root)
        self.seed = int.from_bytes(os.urandom(4)) if seed is None else seed
        self._cache: dict[tuple[str, str, str | None], _CacheEntry] = {}

    def get(self, name: PathLike, format: str = "rgb888", channel: str | None = None) -> Array:
        """An image, read-only: (height, width, 3) in `rgb888`, else (height, width). Each form is loaded once.

        `u8`, `u16`, `s16` and `u32` hold the luminance of a colour image or the samples of a grey one, not rescaled.
        `channel` picks `r`, `g` or `b` of `rgb888`.
        """
        if format not in FORMATS:
            raise Error(f"unknown image format {format!r}; the formats are {', '.join(FORMATS)}")
        if channel is not None and (channel not in CHANNELS or format != "rgb888"):
            raise Error(f"{format} has no channel {channel!r}; only rgb888 has channels: {', '.join(CHANNELS)}")
        name = os.fspath(name)
        slot = self._cache.setdefault((paths.normal(name), format, channel), _CacheEntry())
        with slot.lock:
            if slot.value is None:
                array = self.get(name)[..., CHANNELS.index(channel)] if channel else self._converted(name, format)
                slot.value = array.shape, FORMATS[format], array.tobytes()
            return np.ndarray(*slot.value)

    def shape(self, name: PathLike) -> tuple[int, int]:
        """An image's (height, width), from its header alone."""
        with open(self._path("images", name), format="netpbm", header_only=True) as model:
            facts = model.metadata["images"][0]
        return facts["height"], facts["width"]

    def zeros(self, name: PathLike, dtype: Any, channels: int = 1) -> Array:
        """A new, writable array of an image's shape, with a last axis if there are several `channels`.

        `dtype` may be a format of `get`. So `u8` is uint8 here, and not numpy's eight bytes.
        """
        if isinstance(dtype, str) and dtype in FORMATS:
            dtype, channels = FORMATS[dtype], 3 if dtype == "rgb888" else channels
        return np.zeros(self.shape(name) + (() if channels == 1 else (channels,)), codecs.dtype_of(dtype))

    def fill(self, out: Array, name: PathLike, format: str = "rgb888", channel: str | None = None) -> None:
        """Copy what `get` gives into `out`, which has that shape, or is flat with as many values."""
        if not (isinstance(out, np.ndarray) and out.flags.writeable):
            raise Error(f"the array to fill is read-only, or no numpy array: {out!r:.60}")
        name, image = os.fspath(name), self.get(name, format, channel)
        if out.shape not in (image.shape, (*image.shape, 1), (image.size,)):
            raise MismatchError(f"{name!r} has the shape {image.shape}, but the array to fill has {out.shape}")
        out[...] = codecs.cast(image, out.dtype, name).reshape(out.shape)

    def rng(self, offset: int = 0) -> np.random.Generator:
        """A new generator, the same for the same seed and `offset`, whatever other tests have drawn."""
        return np.random.default_rng([self.seed, offset] if offset else self.seed)

    def npy(self, name: PathLike, dtype: Any, shape: Sequence[int], *, fastest_first: bool = False) -> Array:
        """The array of the .npy file `root/name`, after `validate_npy`. It is the caller's own."""
        path = self._path("", name)
        validate_npy(path, dtype, shape, fastest_first=fastest_first)
        return load(path, format="npy")["array"]

    def _path(self, subfolder: str, name: PathLike) -> str:
        folder, name = os.path.join(self.root, subfolder), os.fspath(name)
        if not (paths.stays_inside(name) and paths.is_readable(folder, name, self.root)):
            raise Error(f"the asset {name!r} lies outside {folder!r}")
        if not os.path.isfile(path := os.path.join(folder, name)):
            raise MissingFileError("no such file", path)
        return path

    def _image(self, name: str) -> Model:
        path = self._path("images", name)
        try:
            return open(path, format="netpbm")
        except FormatError as error:
            if error.kind != "surplus-bytes":
                raise
        return open(path, format="netpbm", strict=False)  # Arm's library ignores what follows the raster

    def _converted(self, name: str, format: str) -> Array:
        with self._image(name) as model:
            return converted(model, format)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.root, self.seed)

    def __repr__(self) -> str:
        return f"AssetLibrary({self.root!r}, seed={self.seed})"


def converted(model: Model, format: str) -> Array:
    """The first image of a Netpbm file in one of the `FORMATS`."""
    facts, image = model.metadata["images"][0], next(iter(model.values()))
    maxval, dtype = facts.get("maxval", 0), np.dtype(FORMATS[format])
    if facts["depth"] == 3 and maxval == 255:
        return image if format == "rgb888" else luminance(image).astype(dtype, copy=False)
    if facts["depth"] == 1 and 255 <= maxval <= np.iinfo(dtype).max:
        return np.stack([image] * 3, axis=-1) if format == "rgb888" else image.astype(dtype, copy=False)
    found = f"{facts['magic']} with depth {facts['depth']}" + (f" and maxval {maxval}" if maxval else "")
    raise Error(
        f"{model.files[0]!r} is {found}, which does not convert to {format}: that takes colour with maxval 255, or "
        f"grey with a maxval from 255 up that {dtype} holds. `tensorio.load` gives the samples as they are"
    )


def luminance(rgb: Array) -> Array:
    """`trunc((0.2126 R + 0.7152 G) + 0.0722 B)` of uint8 pixels on the last axis, with each step rounded to float32."""
    if rgb.dtype != np.uint8 or rgb.shape[-1:] != (3,):
        raise MismatchError(f"expected uint8 with a last axis of 3, but found {rgb.dtype} {rgb.shape}")
    pixels = rgb.reshape(-1, 3)
    result = np.empty(len(pixels), np.uint8)

    def kernel(cut: slice) -> None:
        red, green, blue = (pixels[cut, n].astype(np.float32) * _WEIGHTS[n] for n in range(3))
        result[cut] = red + green + blue

    in_blocks(len(pixels), kernel)
    return result.reshape(rgb.shape[:-1])


def validate_npy(
    source: SourceLike, dtype: Any, shape: Sequence[int], *, fastest_first: bool = False, **options: Any
) -> None:
    """Raise `MismatchError` unless a .npy header states this dtype, byte order included, and this shape.

    With `fastest_first`, `shape` starts with the axis that varies fastest, as in the Arm Compute Library: it is the
    reverse of a C-order file's and the same as a Fortran-order file's. The file may then lack its trailing 1s.
    `options` are those of `open`.
    """
    wanted_type, wanted = codecs.dtype_of(dtype), tuple(map(operator.index, shape))
    with open(source, format="npy", header_only=True, **options) as model:
        tensor, fortran = model.tensors["array"], model.metadata["fortran_order"]
        label = model.binding.source.label(model.files[0])
    found = tensor.shape[::-1] if fastest_first and not fortran else tensor.shape
    padded = found + (1,) * (len(wanted) - len(found)) if fastest_first else found
    if tensor.dtype != wanted_type or padded != wanted:
        expected, held = f"{_spelled(wanted_type)} {wanted}", f"{_spelled(tensor.dtype)} {found}"
        if fastest_first:
            expected += " fastest first"
            held += f" fastest first, stored as {tensor.shape} in {'Fortran' if fortran else 'C'} order"
        raise MismatchError(f"{label}: expected {expected}, but the file holds {held}")


def _spelled(dtype: codecs.DType) -> str:
    return str(dtype) if dtype.names else f"{dtype.name} ({dtype.str})"
