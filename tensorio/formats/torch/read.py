"""Reading a checkpoint, which is one file or an index and its shards: where its tensors' bytes are."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter import placing, registry
from tensorio.adapter.format import Scaled
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.codecs import Array, Codec, zipped
from tensorio.codecs.linear import Linear
from tensorio.codecs.strided import Strided
from tensorio.errors import Error
from tensorio.files.source import Source
from tensorio.formats import hub_index
from tensorio.formats.torch import calls, tree, values
from tensorio.formats.torch.calls import Described, SparseCall, Window, c_strides
from tensorio.formats.torch.layouts import CheckpointFile, Pickled, layout_of
from tensorio.formats.torch.pickles import Blob, Value, is_dict, wrong
from tensorio.schemas import fields, pickle, safetensors, torch
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Storage, Tensor

_USUAL_NAME = r"(?:diffusion_)?pytorch_model[\w.-]*\.bin"
_LEAST_END, _MOST_END = 1 << 12, 1 << 17
_MOST_SEARCHED = 1 << 22
"""How much of an archive's directory is searched for `data.pkl`."""


class Checkpoint(Parsed):
    """A tensor's `site` is a `PickleSite`."""

    def __init__(
        self, layouts: dict[str, CheckpointFile], tensors: Sequence[Tensor], index: hub_index.Sharded | None = None
    ) -> None:
        if index:
            super().__init__(index.container, tensors, index.files)
            self.schema = safetensors.Index
        else:
            (layout,) = layouts.values()
            super().__init__(layout.container, tensors)
            self.schema = layout.schema
        self.layouts = layouts
        """By file name."""
        self.index = index
        self.weights_only = not any(layout.is_script for layout in layouts.values())

    def tied(self) -> list[list[str]]:
        groups = defaultdict(list)
        for tensor in self.tensors:
            groups[tensor.site.file, tensor.site.stem, tensor.site.identity].append(tensor.name)
        return [names for names in groups.values() if len(names) > 1]

    def valueless(self) -> list[str]:
        mains = [it.pickles[0] for it in self.layouts.values() if any(name.path == torch.META for name in it.names)]
        walks = (tree.walk(main.loaded.root, main.program, wanted=calls.is_meta) for main in mains)
        return [leaf.name for walk in walks for leaf in walk.found]

    def renaming_fault(self, new_name: Callable[[str], str]) -> str | None:
        """Renaming gives a tensor another key in its dict. It moves no dict, and no entry that is not a tensor."""
        for name, key, is_tensor in self._entries():
            branch, new = name.removesuffix(key), new_name(name)
            if new == name or new in self.named:
                continue
            if name in self.named and self.named[name].codec.name.startswith("sparse"):
                return f"{name!r} is sparse, and would become dense"
            if is_tensor and not (key and new.startswith(branch)):
                return f"{name!r} would leave the branch {branch.removesuffix('.')!r}"
            if not is_tensor and ("." in key or key == "_extra_state"):  # a module's, unlike `epoch`
                return f"{name!r} is no tensor, so it would keep its name"
        return None

    def require_flat_shards(self, prefix: str = "") -> None:
        """Shards are joined, cut anew and selected from as flat dicts of tensors."""
        for name, _, is_tensor in self._entries():
            if not is_tensor and name.startswith(prefix):
                raise Error(f"{name!r} is no tensor, and would be lost. For the tensors alone, convert to .safetensors")

    def _entries(self) -> Iterator[tuple[str, str, bool]]:
        """Each entry of the dicts around the tensors: its name, its key if a text, and whether it is a tensor."""
        for layout in self.layouts.values():
            root, program = layout.pickles[0].loaded.root, layout.pickles[0].program
            found, editor = tree.walk(root, program).found, tree.TreeEditor(root, set())
            with_tensors = {id(value) for entry in found for value in editor.way(entry.trail)}
            dicts = {tree.ROOT: ""} if is_dict(root) else {}
            for name, _, trail in found:
                part, index = trail[-1]
                key = editor.get(trail[:-1]).pairs[index - 1] if part == "pairs" else None
                if type(key) is str:
                    dicts[trail[:-1]] = name.removesuffix(key)
                yield name, key if type(key) is str else "", True
            for trail, branch in dicts.items():
                for key, value in editor.get(trail).entries():
                    if type(key) is str and id(value) not in with_tensors:
                        yield branch + key, key, False


def recognises(head: bytes, source: Source) -> bool:
    if re.match(b"|".join([torch.STREAM_SIGNATURE, torch.ZIP_SIGNATURE, torch.TAR_SIGNATURE]), head):
        return True
    if head.startswith(pkzip.MEMBER) and b".npy" not in head[:256]:  # zipped again, in any order
        if registry.by_suffix(source.entry) == ["torch"]:
            return True
        start = pkzip.find_directory(source.data)
        return start is not None and b"data.pkl" in bytes(source.data[max(start, 0) : start + _MOST_SEARCHED])
    if re.fullmatch(_USUAL_NAME, source.entry):  # whatever has happened to it, unless it is some other model
        return not any(registry.get(name).recognises(head, source) for name in registry.built_in() if name != "torch")
    shard = hub_index.first_shard(head, source)
    return shard is not None and (shard or source.entry.encode()).lower().endswith(
        (b".bin", b".pt", b".pth", b".bin.index.json")
    )


def read(reader: Reader, options: object) -> Checkpoint:
    layouts: dict[str, CheckpointFile] = {}

    def read_file(name: str) -> list[Tensor]:
        layouts[name] = layout = layout_of(reader, name)
        lister = TensorLister(layout)
        return [tensor for pickled in layout.pickles for tensor in lister.tensors(pickled)]

    head = reader.source.head()
    is_file = head.startswith(pkzip.MEMBER) or re.match(pickle.START, head)
    if not is_file and (hub_index.names_index(reader.entry) or hub_index.first_shard(head, reader.source) is not None):
        index = hub_index.read(reader, read_file, _ends)
        return Checkpoint(layouts, index.tensors, index)
    return Checkpoint(layouts, read_file(reader.entry))


def _ends(size: int) -> list[tuple[int, int]]:
    """Where a file's pickle and directory are likely to lie, within the share of it that listing may fetch."""
    reach = min(max(size // 200, _LEAST_END), _MOST_END)
    return [(0, reach), (max(size - reach, 0), size)]


def scales(parsed: Checkpoint) -> dict[str, Scaled]:
    found = {}
    for name, tensor in parsed.named.items():
        if tensor.site.linear:
            values = Tensor.lazy(name, tensor.shape, np.dtype(np.float32), partial(_dequantized, tensor))
            found[name] = Scaled(values, partial(_step, tensor))
    return found


def _dequantized(tensor: Tensor) -> Array:
    """As torch does it: the difference is rounded to float32, and then the product."""
    scale, zero_point = tensor.site.linear()
    with np.errstate(all="ignore"):
        return np.asarray((tensor.array().real - zero_point).astype(np.float32) * scale)


def _step(tensor: Tensor) -> Array:
    return np.asarray(np.abs(tensor.site.linear().scale))


FLAT_WEIGHTS = "_flat_weights."
_TOO_LARGE = (
    f"would bring the file's values past the limit of {torch.VALUE_ALLOWANCE:,} bytes and {torch.VALUE_RATIO:,} times "
    "its size, so it is not decoded. Leave it out with `exclude=`"
)


class PickleSite(NamedTuple):
    """Where a tensor is described: the `number`th that a walk of a pickle finds."""

    file: str
    stem: str
    number: int
    identity: Hashable
    """Within one pickle, it is the same for the names of a tied tensor."""
    linear: Callable[[], Linear] | None = None
    """For a quantized tensor, what its integers stand for."""


class Geometry(NamedTuple):
    """What a dtype, a shape and strides come to. A model has few, however many tensors it has."""

    codec: Codec
    element_size: int
    extent: int
    """The bytes from the first value to the end of the last."""
    size: int
    """The bytes of a copy."""


@lru_cache(maxsize=4096)
def form_of(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], is_big_endian: bool) -> Geometry:
    name = torch.STORED_AS.get(dtype, dtype)
    plain = codecs.plain(name)
    width = plain.size(1)
    if is_big_endian and width > 1:
        plain = codecs.plain(np.dtype("uint16" if name == "bfloat16" else name).newbyteorder(">"))
    size = math.prod(shape) * width
    if not size or all(count == 1 or a == b for count, a, b in zip(shape, strides, c_strides(shape), strict=True)):
        return Geometry(plain, width, size, size)
    steps = tuple(0 if count == 1 else step * width for count, step in zip(shape, strides, strict=True))
    codec = Strided(plain.dtype, steps)
    return Geometry(codec, width, codec.extent(shape), size)


def extent_of(window: Window) -> placing.Extent:
    """The bytes of its storage that a window spans."""
    form = form_of(window.dtype, window.shape, window.strides, False)
    return window.storage.first + window.offset * form.element_size, form.extent


def overlapping(windows: Iterable[Window]) -> set[tuple[str, placing.Extent]]:
    """The extents that share bytes with a different one, each with the key of its storage."""
    by_key: dict[str, list[Window]] = defaultdict(list)
    for window in windows:
        by_key[window.storage.key].append(window)
    found: set[tuple[str, placing.Extent]] = set()
    for key, members in by_key.items():
        if len(members) > 1:
            extents = list(set(map(extent_of, members)))
            found.update((key, extents[index]) for index in placing.overlapping(extents))
    return found


def followers(found: list[tree.Leaf], described: list[Described]) -> dict[int, int]:
    """The number of each entry of a recurrent module's `_flat_weights`, and of the parameter that it repeats.

    They are not in `state_dict()`, so they are not listed. The module computes with them, so they follow edits.
    """
    flat = {n: entry.name.rpartition(FLAT_WEIGHTS)[0] for n, entry in enumerate(found) if FLAT_WEIGHTS in entry.name}
    if not flat:
        return {}
    owners: dict[tuple[str, object], int] = {}
    for number, (entry, what) in enumerate(zip(found, described, strict=True)):
        if number not in flat and type(what) is Window:
            owners.setdefault((entry.name[: entry.name.rfind(".") + 1], what[:-1]), number)
    keys = {n: (module, described[n][:-1]) for n, module in flat.items() if type(described[n]) is Window}
    # In a flat dict, a key of that spelling is an entry of its own.
    return {n: owners[key] for n, key in keys.items() if key in owners and found[n].trail[-1][0] != "pairs"}


class TensorLister:
    """Makes the tensors of one file."""

    def __init__(self, layout: CheckpointFile) -> None:
        self._layout = layout
        self._file = layout.reader.storage(layout.file, 0, len(layout.reader.source.read(layout.file)))
        self._room = torch.VALUE_ALLOWANCE + torch.VALUE_RATIO * layout.size
        self._inflated: dict[zipped.Packed, memoryview] = {}
        self._as_one: dict[str, Storage | None] = {}
        """The storages whose tensors overlap. Such a one is read whole, so that their views share memory."""

    def tensors(self, pickled: Pickled) -> list[Tensor]:
        layout, tensors = self._layout, []
        name = None
        try:
            described: list[Described] = []
            found = tree.walk(pickled.loaded.root, pickled.program).found
            for name, record, _ in found:  # noqa: B007 - the name is for an error
                described.append(calls.described(record))
            windows = [what for what in described if type(what) is Window]
            self._as_one = dict.fromkeys(key for key, _ in overlapping(windows))
            unlisted = followers(found, described)
            for number, ((name, record, _), what) in enumerate(zip(found, described, strict=True)):
                if number in unlisted:
                    continue
                linear = self._linear(pickled, what) if type(what) is Window and what.quantizer else None
                site = PickleSite(
                    layout.file, pickled.stem, number, what[:-1] if type(what) is Window else record, linear
                )
                tensors.append(self._tensor(pickled.prefix + name, pickled, what, site))
        except fields.Malformed as error:
            raise layout.error(pickled, error, name) from None
        return tensors

    def tensor(self, pickled: Pickled, what: Described) -> Tensor:
        """A storage or an array that is not listed."""
        try:
            return self._tensor("", pickled, what)
        except fields.Malformed as error:
            raise self._layout.error(pickled, error) from None

    def _tensor(self, name: str, pickled: Pickled, what: Described, site: PickleSite | None = None) -> Tensor:
        if isinstance(what, Window):
            return self._window(name, pickled, what, site)
        if isinstance(what, SparseCall):
            return self._sparse(name, pickled, what, site)
        return self._array(name, pickled, what, site)

    def _window(self, name: str, pickled: Pickled, window: Window, site: PickleSite | None) -> Tensor:
        identity, dtype, offset, shape, strides, conjugate, negative, _ = window
        codec, width, extent, size = form_of(dtype, shape, strides, self._layout.is_big_endian)
        start, stored_size, packed, is_lost = self._layout.place(pickled, identity)
        skip = identity.first + offset * width if extent else 0
        if dtype in ("quint4x2", "quint2x4"):  # their shapes and strides do not say where the values lie
            codec, skip, extent = (
                values.Undecoded(dtype, "uint8", f"has the dtype {dtype}, which is not decoded"),
                0,
                identity.size,
            )
        elif skip + extent > identity.size:
            raise wrong(f"{extent:,} bytes at {skip:,}, outside its storage of {identity.size:,}")
        elif dtype in _UNLIKE_NUMPY or conjugate or negative:
            codec, shape = _derived(codec, window)
        if is_lost and not self._layout.reader.header_only:
            return Tensor(name, shape, values.LostTensor(codec.dtype_name), self._file, self._file.size, 0, site)
        storage, is_shared = self._file, identity.key in self._as_one
        if (room := self._room - size) < 0:
            codec = values.Undecoded(codec.name, codec.dtype_name, _TOO_LARGE)
        else:
            self._room = room
        if packed is not None and packed.method != pkzip.STORED:
            if codec.decodable:
                codec = zipped.Compressed(codec, packed, skip, extent, self._inflated if extent < packed.size else None)
            return Tensor(name, shape, codec, storage, start, stored_size, site)
        if packed is not None and not packed.is_checked and codec.decodable:
            codec = zipped.Stored(codec, packed, skip)
        if is_shared or start + stored_size > storage.size:
            own = self._as_one.get(identity.key) or self._layout.reader.storage(
                storage.file, start, stored_size, whole=True
            )
            storage, start = own, 0
            self._as_one[identity.key] = own
        return Tensor(name, shape, codec, storage, start + skip, extent, site)

    def _sparse(self, name: str, pickled: Pickled, sparse: SparseCall, site: PickleSite | None) -> Tensor:
        indices = [self._window(name, pickled, part, None) for part in sparse.indices]
        if any(codecs.kind_of(part.codec.dtype_name) != "int" for part in indices):
            raise wrong("sparse indices that are no integers")
        stored = self._window(name, pickled, sparse.values, None)
        label, inner = f"sparse {sparse.layout.upper()}", stored.codec
        dense_size = math.prod(sparse.shape) * calls.element_size(sparse.values.dtype)
        codec: Codec = values.Undecoded(label, inner.dtype_name, _TOO_LARGE)
        if dense_size <= self._room:
            self._room -= dense_size
            densify = partial(values.dense, sparse.layout, [part.array for part in indices], sparse.shape)
            codec = values.Derived(label, inner.dtype_name, inner, stored.shape, densify)
        return Tensor(name, sparse.shape, codec, stored.storage, stored.start, stored.nbytes, site)

    def _array(self, name: str, pickled: Pickled, array: calls.NumpyArray, site: PickleSite | None) -> Tensor:
        dtype, shape, axes, blob = array
        size, codec = math.prod(shape) * dtype.itemsize, _ordered(dtype, shape, axes)
        data = pickled.program.arguments[blob.index] if isinstance(blob, Blob) else blob
        as_text = isinstance(blob, Blob) and blob.is_text
        if not size <= len(data) <= (2 * size if as_text else size):
            raise wrong(f"{len(data):,} bytes, but its shape needs {size:,}")
        self._room -= size
        is_in_place = isinstance(blob, Blob) and not pickled.is_compressed
        if self._room < 0:
            codec = values.Undecoded(codec.name, codec.dtype_name, _TOO_LARGE)
        elif as_text or not is_in_place:
            codec = values.InPickle(codec, size, as_text)
        if not (isinstance(blob, Blob) and is_in_place):
            return Tensor(name, shape, codec, Storage(data, self._layout.file), 0, len(data), site)
        skip = pickled.program.offsets[blob.index + 1] - len(data)
        if pickled.member and not pickled.member.packed.is_checked and codec.decodable:
            codec = zipped.Stored(codec, pickled.member.packed, skip)
        return Tensor(name, shape, codec, self._file, pickled.start + skip, len(data), site)

    def _linear(self, pickled: Pickled, window: Window) -> Callable[[], Linear]:
        assert window.quantizer
        scale, zero_point, axis = window.quantizer
        if axis is None:
            return partial(_linear, partial(np.array, scale), partial(np.array, zero_point), ())
        shape = tuple(size if other == axis else 1 for other, size in enumerate(window.shape))
        scales, zero_points = (self._per_channel(pickled, part, shape[axis]) for part in (scale, zero_point))
        return partial(_linear, scales, zero_points, shape)

    def _per_channel(self, pickled: Pickled, value: Value, count: int) -> Callable[[], Array]:
        if type(value) is list and len(value) == count:
            return partial(_numbers, value)
        if type(value) is list or math.prod((window := calls.window(value)).shape) != count:
            raise wrong(f"scales or zero points that are not one for each of its {count:,} channels")
        return self._window("scales", pickled, window, None).array


_UNLIKE_NUMPY = frozenset(["bfloat16", "complex32", "float4_e2m1fn_x2"])


def _derived(codec: Codec, window: Window) -> tuple[Codec, tuple[int, ...]]:
    """The codec and the shape of a window whose stored elements may not be its values."""
    shape = window.shape
    if window.dtype == "bfloat16" and codec.dtype_name != "bfloat16":
        codec = values.Derived("big-endian", "bfloat16", codec, shape, values.bfloat16_from_bits)
    elif window.dtype == "complex32":
        codec = values.Derived("complex32", "complex64", codec, shape, values.complex_from_halves)
    elif window.dtype == "float4_e2m1fn_x2":
        codec = values.Derived("packed 4-bit", "float4_e2m1fn", codec, shape, values.float4_from_pairs)
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    if window.conjugate or window.negative:
        change = partial(values.flagged, window.conjugate, window.negative)
        codec = values.Derived("conjugated" if window.conjugate else "negated", codec.dtype_name, codec, shape, change)
    return codec, shape


def _ordered(dtype: codecs.DType, shape: tuple[int, ...], axes: tuple[int, ...]) -> Codec:
    if list(axes) == sorted(axes) or 0 in shape:
        return codecs.plain(dtype)
    steps = c_strides(tuple(shape[axis] for axis in axes))
    return Strided(dtype, tuple(steps[axes.index(axis)] * dtype.itemsize for axis in range(len(shape))))


def _numbers(items: list[Value]) -> Array:
    """Old files have lists in place of tensors. What is no number becomes NaN, which `check` then finds."""
    return np.array(
        [item if type(item) in (int, float) and abs(item) < 1e300 else np.nan for item in items], np.float64
    )


def _linear(scale: Callable[[], Array], zero_point: Callable[[], Array], shape: tuple[int, ...]) -> Linear:
    with np.errstate(all="ignore"):
        return Linear(
            scale().real.astype(np.float32).reshape(shape), zero_point().real.astype(np.float64).reshape(shape)
        )
