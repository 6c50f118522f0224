"""What `tf.io` offers beside loading and saving files."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.files.source import Source
from tensorio.formats.tfjs.adapter import TfjsModel
from tensorio.formats.tfjs.entries import entry_of
from tensorio.model import Model
from tensorio.schemas import tfjs
from tensorio.tensor import Tensor


def encode_weights(
    tensors: Mapping[str, Any] | Iterable[Mapping[str, Any] | tuple[str, Any]], group: str | None = None
) -> tuple[bytes, list[dict[str, Any]]]:
    """The bytes and the manifest entries ("specs") that `tf.io.encodeWeights` gives. `group` labels each entry.

    `tensors` maps names to arrays, or lists pairs or, as in JavaScript, `{"name": ..., "tensor": ...}`.
    """
    from tensorio.formats.tfjs import encoding, writing

    listed = list(map(_named, tensors.items() if isinstance(tensors, Mapping) else tensors))
    entries, data = writing.laid_out(encoding.stored(listed, default="none"))
    return bytes(data), entries if group is None else [entry | {"group": group} for entry in entries]


def _named(item: Any) -> Tensor:
    match item:
        case (name, values) | {"name": name, "tensor": values}:
            return Tensor.of(name, values)
    raise Error(f"expected a pair of a name and an array, or a mapping with 'name' and 'tensor', not {item!r:.60}")


def decode_weights(buffer: Any, specs: Sequence[Mapping[str, Any]], *, strict: bool = True) -> dict[str, Array]:
    """The arrays that `tf.io.decodeWeights` gives: read-only views of `buffer`, unless they are quantized or strings.

    `buffer` may be a list of shards. With `strict=False`, bytes beyond the last tensor are ignored.
    """
    shards = {f"buffer[{n}]": shard for n, shard in enumerate(buffer)} if type(buffer) is list else {"buffer": buffer}
    try:
        manifest = json.dumps([{"paths": list(shards), "weights": specs}], default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise Error(f"the specs are not JSON values: {error}") from None
    return dict(TfjsModel(Source({"specs": manifest, **shards}), strict=strict))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value)


def artifacts_info(model: Model) -> dict[str, Any]:
    """What `tf.io.getModelArtifactsInfoForJSON` says of the model with its edits: the date, and three byte counts."""
    from tensorio.formats.tfjs import storage

    model = _tfjs(model)
    tensors = list(model._tensors.values())
    size = sum(tensor.nbytes for tensor in tensors) + len(model._surplus())
    has_specs = tensors or model._groups or model.topology is None or model._keys.get(tfjs.MANIFEST) is not None
    return storage.info(model.topology, list(map(entry_of, tensors)) if has_specs else None, size)


def to_local_storage(model: Model, name: str) -> dict[str, str]:
    """The keys and strings that `model.save("localstorage://" + name)` leaves in a browser."""
    from tensorio.formats.tfjs import storage

    model = _tfjs(model)
    if not name or model.header_only:
        raise Error("local storage needs a name for the model, and a model that was opened with its weights")
    header = {key: value for key, value in model._header().items() if key != tfjs.MANIFEST}
    items = storage.written(header, list(model._tensors.values()), model._surplus(), {})
    return {f"{tfjs.STORAGE_PREFIX}{name}/{item}": text.decode() for item, text in items.items()}


def from_local_storage(store: Mapping[str, Any], name: str | None = None, *, strict: bool = True) -> TfjsModel:
    """Open a model from the keys and strings of a browser's local storage. `name` chooses among several."""
    from tensorio.formats.tfjs import storage

    return TfjsModel(Source(storage.items_of(store, storage.prefix_in(store, name))), strict=strict)


def _tfjs(model: Model) -> TfjsModel:
    if not isinstance(model, TfjsModel):
        raise Error(f"this needs a TensorFlow.js model from `tensorio.open`, not {model!r:.60}")
    return model
