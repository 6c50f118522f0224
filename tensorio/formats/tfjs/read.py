"""From a manifest, or from a browser's local storage, to tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.formats.tfjs import groups, local_storage, misfits
from tensorio.formats.tfjs.entries import Entry
from tensorio.formats.tfjs.groups import ShardSet
from tensorio.formats.tfjs.options import ReadOptions
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Storage, Tensor

Fields: TypeAlias = dict[str, Any]
"""A value of a `Struct`, or a JSON object."""

MODEL_KEYS = (tfjs.MANIFEST, tfjs.TOPOLOGY)
"""The keys of `model.json` that are no metadata."""


class Tfjs(Parsed):
    """A tensor's `site` is its entry in the manifest."""

    def __init__(
        self,
        container: Fields,
        groups: list[ShardSet],
        tensors: list[Tensor],
        files: Iterable[str] = (),
        items: dict[str, Fields] | None = None,
        prefix: str = "",
    ) -> None:
        super().__init__(container, tensors, files)
        self.groups = groups
        self.items = items or {}
        """For a model in local storage, what each of its items parsed to."""
        self.prefix = prefix
        """For local storage in one file, what this model's keys start with."""
        self.weights_only = self.topology is None

    @property
    def keys(self) -> Fields:
        """What `model.json` holds, or would hold."""
        if not self.items:
            root = self.container["document"].value
            return root if isinstance(root, dict) else {}
        values = {item: parsed["document"].value for item, parsed in self.items.items() if "document" in parsed}
        keys = dict(values.get("model_metadata", {}))
        if values.get("model_topology") is not None:
            keys[tfjs.TOPOLOGY] = values["model_topology"]
        return keys

    @property
    def topology(self) -> object:
        return self.keys.get(tfjs.TOPOLOGY)

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries]

    def path_of(self, entry: Entry) -> fields.Path:
        return next((*g.path, index) for g in self.groups for index, other in enumerate(g.entries) if other is entry)

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        return self.reader.fault(self.path_of(tensor.site), f"tensor {tensor.name!r} {cause}")


def is_storage_item(source: Source) -> bool:
    return source.entry in tfjs.STORAGE_ITEMS and "weight_specs" in source


def read(reader: Reader, options: ReadOptions) -> Tfjs:
    if is_storage_item(reader.source):
        items, group, tensors = _read_items(reader, "weight_data")
        parsed = Tfjs(items[reader.entry], [group], tensors, items=items)
        parsed.schema = tfjs.STORAGE_ITEMS[reader.entry]
        return parsed
    container = reader.parse(tfjs.File)
    root = container["document"].value
    if isinstance(root, list):
        return _read_manifest(reader, container, root, ("document",))
    if any(root.get(key) is not None for key in MODEL_KEYS):
        return _read_manifest(reader, container, root.get(tfjs.MANIFEST) or [], ("document", tfjs.MANIFEST))
    if any(key.startswith(tfjs.STORAGE_PREFIX) for key in root):
        return _read_store(reader, container, options.name)
    cause = f"is JSON, but no TensorFlow.js model: it has neither {tfjs.MANIFEST!r} nor {tfjs.TOPOLOGY!r}"
    raise reader.source.error(cause, offset=0, kind="unknown-format")


def _read_manifest(reader: Reader, container: Fields, manifest: list[Fields], path: fields.Path) -> Tfjs:
    listed: dict[str, None] = {reader.entry: None}
    found: list[ShardSet] = []
    for number, stated in enumerate(manifest):
        files = [paths.normal(name) for name in stated["paths"]]
        for index, file in enumerate(files):
            if file in listed:
                raise reader.fault((*path, number, "paths", index), f"the file {file!r} is used twice")
            listed[file] = None
        if reader.strict and not reader.header_only and (cause := misfits.disorder(files)):
            raise reader.fault((*path, number, "paths"), f"group {number + 1} {cause}", kind="shard-order")
        found.append(ShardSet(stated, files, number, (*path, number, "weights")))
    reader.source.expect(list(listed)[1:])
    last = next((group for group in reversed(found) if group.files), None)
    tensors = [tensor for group in found for tensor in groups.read(reader, group, group.codecs(reader), group is last)]
    return Tfjs(container, found, tensors, listed)


def _read_store(reader: Reader, container: Fields, name: str | None) -> Tfjs:
    """Local storage as one JSON object, whose items are read as if they were files."""
    store, prefix = container["document"].value, ""
    try:
        prefix = local_storage.prefix_in(store, name)
        inner = Reader(Source(local_storage.items_of(store, prefix)), reader.strict, reader.header_only)
        items, group, tensors = _read_items(inner, reader.entry)
    except FormatError as error:
        path = ("document", prefix + error.file) if error.file else ("document",)
        raise reader.fault(path, str(error), kind=error.kind, missing=error.missing) from None
    return Tfjs(container, [group], tensors, items=items, prefix=prefix)


def _read_items(reader: Reader, file: str) -> tuple[dict[str, Fields], ShardSet, list[Tensor]]:
    """What each item of local storage parses to, the one group, and its tensors, which are said to lie in `file`."""
    needed = ["weight_specs"] if reader.header_only else ["weight_specs", "weight_data"]
    present = [item for item in tfjs.STORAGE_ITEMS if item in reader.source]
    items = {item: reader.parse(tfjs.STORAGE_ITEMS[item], item) for item in dict.fromkeys([*needed, *present])}
    group = ShardSet({"weights": items["weight_specs"]["document"].value}, ["weight_data"], 0, ("document",))
    data = items["weight_data"]["data"] if "weight_data" in items else b""
    decoded = Reader(Source({"weight_data": data}), reader.strict, reader.header_only)
    tensors = groups.read(decoded, group, group.codecs(reader, "weight_specs"), is_last=True)
    # The bytes lie in no file as they are, so they have no offset and give no view.
    size = max((tensor.start + tensor.nbytes for tensor in tensors), default=0)
    storage = Storage(None if reader.header_only else fields.Rope([data]), file, size=size)
    for tensor in tensors:
        tensor.storage = storage
    return items, group, tensors
