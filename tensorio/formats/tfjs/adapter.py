"""A manifest's entries as tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter import registry
from tensorio.codecs import Array
from tensorio.errors import Error, FormatError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.formats.tfjs import groups
from tensorio.model import Example, Files, Model, build
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Role, Tensor

_KEYS = (tfjs.MANIFEST, tfjs.TOPOLOGY)
_MANIFEST = rb'\[\s*\{.*?"(paths|weights)"\s*:'
_OBJECT = rb'\{.*?"(weightsManifest"\s*:|modelTopology"\s*:|tensorflowjs_models\\?/)'


@registry.register
class TfjsModel(Model):
    """`metadata` holds the keys of `model.json` other than the manifest and the `topology`.

    If there is no topology, tensors can be added and removed.
    """

    format = "tfjs"
    schema = tfjs.File
    signature = rb"(\xef\xbb\xbf)?\s*(%s|%s)" % (_MANIFEST, _OBJECT)
    metadata_editable = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return _is_storage_item(source) or super().recognises(source)

    @property
    def topology(self) -> Any:
        """`modelTopology`, or None. Changes within it are saved."""
        self.source  # noqa: B018 - refuses a closed model
        return self._keys.get(tfjs.TOPOLOGY)

    def _read(self, *, name: str | None = None) -> list[Tensor]:
        source = self.source
        self._groups: list[groups.Group] = []
        self._items: dict[str, Any] = {}
        """For a model in local storage, what each of its items parsed to."""
        self._prefix = ""
        """For local storage in one file, what this model's keys start with."""
        if _is_storage_item(source):
            tensors = self._read_storage(source, "weight_data")
            self.schema, self.container = tfjs.STORAGE_ITEMS[source.entry], self._items[source.entry]
            return tensors
        self.container = source.parse(tfjs.File)
        root = self.container["document"].value
        if isinstance(root, list):
            return self._read_manifest(root, "document")
        if any(root.get(key) is not None for key in _KEYS):
            return self._read_manifest(root.get(tfjs.MANIFEST) or [], f"document.{tfjs.MANIFEST}")
        if any(key.startswith(tfjs.STORAGE_PREFIX) for key in root):
            return self._read_store(root, name)
        cause = f"is JSON, but no TensorFlow.js model: it has neither {tfjs.MANIFEST!r} nor {tfjs.TOPOLOGY!r}"
        raise source.error(cause, offset=0, kind="unknown-format")

    def _read_manifest(self, manifest: list[Any], field: str) -> list[Tensor]:
        source, listed, tensors = self.source, {self.source.entry: None}, []
        for number, stated in enumerate(manifest):
            files, here = [paths.normal(path) for path in stated["paths"]], f"{field}[{number}]"
            for index, file in enumerate(files):
                if file in listed:
                    raise source.field_error(f"the file {file!r} is used twice", f"{here}.paths[{index}]")
                listed[file] = None
            if self.strict and not self.header_only and (cause := groups.disorder(files)):
                raise source.field_error(f"group {number + 1} {cause}", f"{here}.paths", kind="shard-order")
            sites = groups.sites_of(source, stated["weights"], number, f"{here}.weights")
            group, found = groups.read(source, stated, files, sites, self.strict, self.header_only)
            self._groups.append(group)
            tensors += found
        self.files = list(listed)
        return tensors

    def _read_store(self, store: dict[str, Any], name: str | None) -> list[Tensor]:
        from tensorio.formats.tfjs import storage

        try:
            self._prefix = storage.prefix_in(store, name)
            return self._read_storage(Source(storage.items_of(store, self._prefix)), self.source.entry)
        except FormatError as error:
            field = "document" + (fields.key_step(self._prefix + error.file) if error.file else "")
            raise self.source.field_error(str(error), field, kind=error.kind, missing=error.missing) from None

    def _read_storage(self, items: Source, file: str) -> list[Tensor]:
        from tensorio.formats.tfjs import storage

        self._items, group, tensors = storage.read(items, self.strict, self.header_only)
        self._groups.append(group)
        for tensor in tensors:
            tensor.file = file
        return tensors

    @property
    def _keys(self) -> dict[str, Any]:
        """What `model.json` holds, or would hold."""
        if self._items:
            from tensorio.formats.tfjs import storage

            return storage.header_of(self._items)
        root = self.container["document"].value
        return root if isinstance(root, dict) else {}

    def _describe(self) -> dict[str, Any]:
        return {key: value for key, value in self._keys.items() if key not in _KEYS}

    def _header(self) -> dict[str, Any]:
        """`_keys` with the changes to `metadata`."""
        if not self._metadata_changed():
            return self._keys
        return {key: value for key, value in self._keys.items() if key in _KEYS or key in self.metadata} | self.metadata

    def _surplus(self) -> fields.Rope:
        return fields.Rope(group.surplus for group in self._groups)

    def _roles(self) -> Mapping[str, Role]:
        from tensorio.formats.tfjs.roles import roles

        return roles(self.topology, self._tensors)

    def _encode(self, old: Tensor, array: Array) -> Tensor:
        from tensorio.formats.tfjs import encoding

        return encoding.replacement(old, array)

    def __setitem__(self, name: str, values: Any) -> None:
        if name in self or self.header_only or self.topology is not None:
            return super().__setitem__(name, values)
        from tensorio.formats.tfjs import encoding

        (new,) = encoding.stored([Tensor.of(name, np.array(values))])
        self._tensors[name] = new.replaced(new.codec, fields.joined(new.payload).toreadonly())

    def __delitem__(self, name: str) -> None:
        if name not in self or self.topology is not None:
            return super().__delitem__(name)
        del self._tensors[name]

    def close(self) -> None:
        super().close()
        self._groups, self._items = [], {}

    def _write(self, name: str, *, dtype: Any = None, shard_size: int | None = None, quantize: Any = None) -> Files:
        from tensorio.formats.tfjs import encoding, writing

        tensors = encoding.stored(list(self._tensors.values()), quantize, _quantization_for(dtype))
        keeps_form = name == self.files[0] or (self._prefix and name != "model.json" and not _names_manifest(name))
        if self._items and keeps_form and shard_size is None:
            return self._write_storage(name, tensors)
        regroups = shard_size is not None or self._items or (tensors and not self._groups)
        layout = [self._merged_groups()] if regroups else self._groups
        foreign = () if self._keeps_names(name) else set(self.files)
        manifest, files = writing.sharded(name, layout, tensors, shard_size, foreign)
        old, header = tfjs.Document(None) if self._items else self.container["document"], self._header()
        if not header and (isinstance(old.value, list) or (self._items and _names_manifest(name))):
            root: Any = manifest
        else:
            root = header | {tfjs.MANIFEST: manifest} if manifest or self._groups else header
        return {name: self._built_file(tfjs.Document(root, old.text)), **files}

    def _merged_groups(self) -> groups.Group:
        """One group, not yet cut, with the keys of all. A lone group's shards may keep their names."""
        others = {key: value for group in self._groups for key, value in group.stated.items() if key != "paths"}
        listed = self._groups[0].stated.get("paths", []) if len(self._groups) == 1 else []
        return groups.Group({"paths": listed, **others}, [], [], self._surplus())

    def _write_storage(self, name: str, tensors: list[Tensor]) -> Files:
        from tensorio.formats.tfjs import storage

        items = storage.written(self._header(), tensors, self._surplus(), self._items)
        if not self._prefix:
            return {name: items[name], **items}
        texts = {self._prefix + item: text.decode(errors="surrogatepass") for item, text in items.items()}
        return {name: self._built_file(self.container["document"].updated(texts))}

    @staticmethod
    def _built_file(document: Any) -> fields.Rope:
        return build(tfjs.File, {"document": document})

    @classmethod
    def _create(
        cls, name: str, tensors: list[Tensor], metadata: Any, *, shard_size: int | None = None, quantize: Any = None
    ) -> Files:
        from tensorio.formats.tfjs import encoding, writing

        tensors = encoding.stored([_unsited(tensor) for tensor in tensors], quantize)
        manifest, files = writing.sharded(name, [groups.Group({"paths": []}, [], [])], tensors, shard_size)
        bare = not metadata and _names_manifest(name)
        return {name: cls._built_file(manifest if bare else {**(metadata or {}), tfjs.MANIFEST: manifest}), **files}

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        from tensorio.formats.tfjs.example import example

        return example(draw)


def _unsited(tensor: Tensor) -> Tensor:
    """A tensor without the note of the model that it was read from."""
    if tensor.site is not None:
        tensor = copy(tensor)
        tensor.site = None
    return tensor


def _is_storage_item(source: Source) -> bool:
    return source.entry in tfjs.STORAGE_ITEMS and source.exists("weight_specs")


def _names_manifest(name: str) -> bool:
    return name.lower().endswith("manifest.json")


def _quantization_for(dtype: Any) -> str | None:
    name = dtype if dtype is None or (isinstance(dtype, str) and dtype in codecs.BITS) else codecs.dtype_of(dtype).name
    if name not in (None, "float32", "float16"):
        raise Error(f"a TensorFlow.js model stores floats as float32 or float16, not {name}; for codes, use quantize")
    return "none" if name == "float32" else name
