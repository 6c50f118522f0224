"""A checkpoint for the fuzzer: a drawn tree of objects, emitted as opcodes, in a drawn layout."""

from __future__ import annotations

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Example
from tensorio.codecs import Array
from tensorio.formats import hub_index
from tensorio.formats.archive.example import style
from tensorio.formats.torch import write
from tensorio.formats.torch.building import CallWriter, array_call, window_call
from tensorio.formats.torch.calls import c_strides
from tensorio.formats.torch.pickles import DICT, ORDERED_DICT, Global, Record, Value, call, dictionary, emit
from tensorio.schemas import fields, torch
from tensorio.tensor import Tensor

_LETTERS = "ab_0 /é重<"
"""No dot, so that different keys give different names."""
_INDEX = ".bin.index.json"


def example(draw: fields.Draw) -> Example:
    entry = draw.variant("entry", [".pt"] * 7 + [_INDEX])
    names = draw.names(draw.count(least=min(draw.integer(0, 7), 1)), _LETTERS)
    if entry != _INDEX or not names:
        data, arrays = _file(draw, names, is_nested=True)
        return Example({"model.pt": data}, arrays)
    cut = draw.integer(1, len(names))
    groups = [group for group in (names[:cut], names[cut:]) if group]
    index = "pytorch_model" + _INDEX
    shards = hub_index.named(index, [_file(draw, group, False) for group in groups], write.SHARD_SUFFIX)
    homes = {shard: [Tensor.of(*item) for item in arrays.items()] for shard, (_, arrays) in shards.items()}
    text = hub_index.built(homes, {}, sum(map(write.total_size, homes.values())))
    files = {index: bytes(text), **{shard: data for shard, (data, _) in shards.items()}}
    return Example(files, {name: array for _, arrays in shards.values() for name, array in arrays.items()})


def _file(draw: fields.Draw, names: list[str], is_nested: bool) -> tuple[bytes, dict[str, Array]]:
    is_stream = draw.variant("layout", ["zip", "zip", "stream"]) == "stream"
    # `weights_only=True` takes no other protocol, no class of the user's and no numpy array.
    protocol = draw.variant("version", [2, 2, 3, 4, 5] if draw.unusual else [2])
    drawer = _Drawer(draw, CallWriter(is_stream=is_stream))
    root = drawer.holder(names, "", 2 if is_nested else 0, is_root=True)
    emitted, storages = emit(root, protocol), drawer.builder.storages
    if is_stream:
        system = dictionary([("protocol_version", torch.STREAM_VERSION), ("little_endian", True)])
        head = {"magic": torch.MAGIC_NUMBER, "version": torch.STREAM_VERSION, "system": system}
        pickles = {key: emit(value, protocol).program for key, value in head.items()}
        return bytes(write.new_stream(pickles, emitted, storages, protocol)), drawer.arrays
    deflate = draw.variant("compression", ["stored"] * 3 + ["deflate"]) == "deflate"
    return bytes(write.new_archive(emitted, storages, style(draw), deflate)), drawer.arrays


class _Drawer:
    def __init__(self, draw: fields.Draw, builder: CallWriter) -> None:
        self.draw = draw
        self.builder = builder
        self.arrays: dict[str, Array] = {}
        self._earlier: list[tuple[Record, Array]] = []

    def holder(self, names: list[str], prefix: str, levels: int, is_root: bool = False) -> Value:
        """A container with something under each name, or under each position."""
        draw = self.draw
        kinds = ["dict", "OrderedDict"] + ([] if is_root else ["list", "tuple"])
        kind = draw.variant("container", kinds + (["object"] if draw.unusual and levels else []))
        if kind in ("list", "tuple"):
            items = [self._value(f"{prefix}{index}", levels) for index in range(len(names))]
            return items if kind == "list" else tuple(items)
        entries = [(name, self._value(prefix + name, levels)) for name in names]
        if levels and draw.feature("plain_values"):
            entries.append(("epoch", draw.choice([7, -1, 1 << 40, 0.25, None, True, "text", [1, 2]])))
        if kind != "object":
            return dictionary(entries, call(ORDERED_DICT) if kind == "OrderedDict" else Record(DICT))
        instance = Record("NEWOBJ", Global("argparse", "Namespace"))
        instance.states = [dictionary([*entries, ("itself", instance)])]
        return instance

    def _value(self, name: str, levels: int) -> Value:
        draw = self.draw
        if levels and draw.variant("nesting", ["flat"] * 4 + ["nested"]) == "nested":
            return self.holder(draw.names(draw.count(least=1), _LETTERS), f"{name}.", levels - 1)
        kinds = ["plain"] * 5 + ["parameter", "strided", "quantized", "sparse", "tied"] + ["numpy"] * draw.unusual
        record, self.arrays[name] = self._tensor(draw.variant("storage", kinds))
        self._earlier.append((record, self.arrays[name]))
        return record

    def _tensor(self, kind: str) -> tuple[Record, Array]:
        draw, builder = self.draw, self.builder
        if kind == "tied" and self._earlier:
            return draw.choice(self._earlier)
        options = {
            "quantized": ["int8", "uint8", "int32"],
            "sparse": ["float32", "int64"],
            "numpy": ["float32", "uint8"],
        }
        dtype = draw.variant("dtype", options.get(kind, builder.dtypes))
        array = draw.array(dtype, draw.shape(2, 2) if kind == "sparse" else draw.shape(), finite=kind == "sparse")
        tensor = Tensor.of("", array)
        if kind == "numpy":
            return array_call(tensor), array
        if kind == "sparse":
            array = array + array.dtype.type(0)  # adding to a dense zero makes -0.0 positive
            return builder.sparse(Tensor.of("", array), draw.variant("sparse", ["coo", "csr", "csc"])), array
        if kind == "quantized":
            storage = builder.storage(builder.payload(tensor), f"q{dtype}")
            scheme = Global("torch", "per_tensor_affine"), 0.5, draw.integer(0, 3)
            arguments = storage, 0, array.shape, c_strides(array.shape), scheme, False, call(ORDERED_DICT)
            return call(torch.QUANTIZED, *arguments), array
        if kind == "strided":  # transposed, after one element that belongs to no tensor
            width = codecs.plain(dtype).size(1)
            storage = builder.storage(bytes(width) + np.transpose(array).tobytes(), dtype)
            return window_call(storage, dtype, 1, array.shape, c_strides(array.shape[::-1])[::-1]), array
        record = builder.tensor(tensor)
        if kind == "parameter":
            record = call(torch.PARAMETER, record, dtype in ("float32", "float16"), call(ORDERED_DICT))
        return record, array
