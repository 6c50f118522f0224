"""The `config.json` that lies beside a safetensors or PyTorch model from the Hugging Face Hub."""

from __future__ import annotations

import json
from typing import Any

from tensorio.files.source import Source

_LARGEST = 1 << 25


def read(source: Source, name: str = "config.json") -> dict[str, Any]:
    """Its settings, or none if there is no such file. It does not become one of the model's files."""
    folder = (source.original or source).variant({})
    if name not in folder:
        return {}
    data = folder.read(name)
    if len(data) > _LARGEST:
        raise folder.error(f"has {len(data):,} bytes; the limit is {_LARGEST:,}", name, 0)
    try:
        value = json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise folder.error(f"is not JSON: {error}", name, getattr(error, "pos", 0)) from None
    return value if isinstance(value, dict) else {}
