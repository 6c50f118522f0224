"""What users hold of a TensorFlow.js model, and what `tf.io` offers beside loading and saving files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from tensorio.adapter import registry
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.files.source import Source
from tensorio.formats.tfjs import encoding, local_storage, shards, write
from tensorio.formats.tfjs.entries import Entry, entry_of
from tensorio.formats.tfjs.read import Tfjs
from tensorio.model import Model, model_of
from tensorio.schemas import tfjs
from tensorio.tensor import Tensor


class TfjsModel(Model):
    """`metadata` holds the keys of `model.json` other than the manifest and the `topology`.

    If there is no topology, tensors can be added and removed.
    """

    @property
    def topology(self) -> Any:
        """`modelTopology`, or None. Changes within it are saved."""
        return cast(Tfjs, self.binding.parsed).topology


def encode_weights(
    tensors: Mapping[str, object] | Iterable[Mapping[str, object] | tuple[str, object]], group: str | None = None
) -> tuple[bytes, list[Entry]]:
    """The bytes and the manifest entries ("specs") that `tf.io.encodeWeights` gives. `group` labels each entry.

    `tensors` maps names to arrays, or lists pairs or, as in JavaScript, `{"name": ..., "tensor": ...}`.
    """
    listed = list(map(_named, tensors.items() if isinstance(tensors, Mapping) else tensors))
    entries, data = shards.laid_out(encoding.stored(listed, default="none"))
    return bytes(data), entries if group is None else [entry | {"group": group} for entry in entries]


def _named(item: object) -> Tensor:
    match item:
        case (str(name), values) | {"name": str(name), "tensor": values}:
            return Tensor.of(name, values)
    raise Error(f"expected a pair of a name and an array, or a mapping with 'name' and 'tensor', not {item!r:.60}")


def decode_weights(buffer: Any, specs: Sequence[Mapping[str, object]], *, strict: bool = True) -> dict[str, Array]:
    """The arrays that `tf.io.decodeWeights` gives: read-only views of `buffer`, unless they are quantized or strings.

    `buffer` may be a list or tuple of shards. With `strict=False`, bytes beyond the last tensor are ignored.
    """
    shards = {"buffer": buffer}
    if isinstance(buffer, list | tuple):
        shards = {f"buffer[{number}]": shard for number, shard in enumerate(buffer)}
    for name, shard in shards.items():
        try:
            memoryview(shard)
        except TypeError:
            raise Error(f"{name} must be bytes or another buffer, not {shard!r:.60}") from None
    try:
        manifest = json.dumps([{"paths": list(shards), "weights": specs}], default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise Error(f"the specs are not JSON values: {error}") from None
    return dict(model_of(registry.get("tfjs"), Source({"specs": manifest, **shards}), strict))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value)


def artifacts_info(model: Model) -> dict[str, object]:
    """What `tf.io.getModelArtifactsInfoForJSON` says of the model with its edits: the date, and three byte counts."""
    parsed, tensors = _parsed(model), list(model.current().values())
    size = sum(tensor.nbytes for tensor in tensors) + len(write.surplus_of(parsed.groups))
    has_specs = tensors or parsed.groups or parsed.topology is None or parsed.keys.get(tfjs.MANIFEST) is not None
    return local_storage.info(parsed.topology, list(map(entry_of, tensors)) if has_specs else None, size)


def to_local_storage(model: Model, name: str) -> dict[str, str]:
    """The keys and strings that `model.save("localstorage://" + name)` leaves in a browser."""
    parsed = _parsed(model)
    if not name or model.header_only:
        raise Error("local storage needs a name for the model, and a model that was opened with its weights")
    changes = model.binding.changes()
    keys = {key: value for key, value in write.keys_of(changes, parsed).items() if key != tfjs.MANIFEST}
    surplus = write.surplus_of([group for group in parsed.groups if group.copies == 1])
    items = local_storage.written(keys, changes.tensors, surplus, {})
    return {f"{tfjs.STORAGE_PREFIX}{name}/{item}": text.decode() for item, text in items.items()}


def from_local_storage(store: Mapping[str, object], name: str | None = None, *, strict: bool = True) -> TfjsModel:
    """Open a model from the keys and strings of a browser's local storage. `name` chooses among several."""
    items = local_storage.items_of(store, local_storage.prefix_in(store, name))
    return cast(TfjsModel, model_of(registry.get("tfjs"), Source(items), strict))


def _parsed(model: Model) -> Tfjs:
    if not isinstance(model, TfjsModel):
        raise Error(f"this needs a TensorFlow.js model from `tensorio.open`, not {model!r:.60}")
    return cast(Tfjs, model.binding.parsed)
