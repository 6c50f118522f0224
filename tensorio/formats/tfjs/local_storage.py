"""A model in a browser's local storage: five strings, as files of their own or in one JSON object."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorio.adapter.format import build
from tensorio.errors import Error, FormatError
from tensorio.formats.tfjs import shards
from tensorio.formats.tfjs.entries import Entry
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

_STRING_OR_NUMBER = r'("(?:[^"\\]|\\.)*+")|-?(?:\d[\d.e+-]*|Infinity|NaN)'


def prefix_in(store: Mapping[str, object], name: str | None) -> str:
    """What the keys of one model start with. A store of several models needs `name`."""
    first, last = tfjs.STORAGE_PREFIX, "/weight_specs"
    names = [key[len(first) : -len(last)] for key in store if key.startswith(first) and key.endswith(last)]
    if name not in names and (name is not None or len(names) != 1):
        holds = f"the models {', '.join(map(repr, names[:8]))}; choose one with `name=...`" if names else "no model"
        raise FormatError(f"the local storage holds {holds}")
    return f"{first}{names[0] if name is None else name}/"


def items_of(store: Mapping[str, object], prefix: str) -> dict[str, bytes]:
    """One model's items, by the last part of their keys."""
    found = {item: store[prefix + item] for item in tfjs.STORAGE_ITEMS if prefix + item in store}
    items = {}
    for item, text in found.items():
        if not isinstance(text, str | bytes):
            raise FormatError(f"must be a string, not {text!r:.60}", field=fields.key_step(prefix + item))
        items[item] = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return items


def written(
    header: Mapping[str, Any], tensors: list[Tensor], surplus: fields.Payload, before: Mapping[str, Any]
) -> dict[str, bytes]:
    """The items of a model. Those that were parsed `before` keep their text where it holds, and `info` its date."""
    entries, data = shards.laid_out(tensors, surplus)
    keys = dict(header)
    topology = keys.pop(tfjs.TOPOLOGY, None)
    items = {"weight_data": bytes(build(tfjs.STORAGE_ITEMS["weight_data"], {"data": data}))}
    changed = not before or len(data) != len(before["weight_data"]["data"])

    def add(item: str, value: object) -> None:
        if item in before:
            document = tfjs.Document(value, before[item]["document"].text)
            items[item] = bytes(build(tfjs.STORAGE_ITEMS[item], {"document": document}))
        elif value or not before:
            items[item] = stringified(value)

    for item, value in {"model_topology": topology, "weight_specs": entries, "model_metadata": keys}.items():
        add(item, value)
        changed |= item in before and items[item] != before[item]["document"].text
    old = before["info"]["document"].value if "info" in before else {}
    counts = info(topology, entries, len(data)) if changed else {}
    add("info", old | {key: value for key, value in counts.items() if key != "dateSaved" or not old})
    return {item: items[item] for item in tfjs.STORAGE_ITEMS if item in items}


def info(topology: object, entries: list[Entry] | None, data_size: int) -> dict[str, object]:
    """TensorFlow.js's `ModelArtifactsInfo`, dated now."""
    seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
    return {
        "dateSaved": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{milliseconds:03}Z",
        "modelTopologyType": "JSON",
        "modelTopologyBytes": _size(topology),
        "weightSpecsBytes": _size(entries),
        "weightDataBytes": data_size,
    }


def _size(value: object) -> int:
    return 0 if value is None else len(stringified(value))


def stringified(value: object) -> bytes:
    """The UTF-8 of `JSON.stringify`, which differs from `json.dumps` in how it spells numbers."""
    try:
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"cannot write the model's JSON: {error}") from None
    text = re.sub(_STRING_OR_NUMBER, lambda match: match[1] or _number(float(match[0])), text)
    return text.encode(errors="backslashreplace")


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "null"
    if 1e-6 <= abs(value) < 1e21 or not value:
        return np.format_float_positional(value + 0.0, trim="-")
    return np.format_float_scientific(value, trim="-", exp_digits=1)
