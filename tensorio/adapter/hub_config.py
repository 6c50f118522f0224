"""The names in a model from the Hugging Face Hub, and the `config.json` that lies beside its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from tensorio.files.source import Source

PRETRAINED = re.compile(r"(?:diffusion_)?(?:pytorch_)?model(?:\.\w+)?\.(?:safetensors|bin)(?:\.index\.json)?")
"""The names of the files that transformers and diffusers load with the `config.json` beside them."""
WHOLE_FILES = {f"{name}.index.json": name for name in ("model.safetensors", "pytorch_model.bin")}
"""For an index, the file that transformers loads in its place if both are there."""
ACTIVATION_SCALE = re.compile(
    r"(?:.*\.)?(?:(?:input|output|activation|[qkv]|kv)_(?:scale|zero_point|scale_ub)|scale_input|scaled_fp8)"
)
"""What only a runtime that computes on the codes reads."""
COMFY_LAYERS = "_quantization_metadata"
"""The key of the metadata in which ComfyUI says how each layer is quantized."""
_LARGEST = 1 << 25


def read(source: Source, name: str = "config.json") -> dict[str, Any]:
    """Its settings, or none if there is no such file. It does not become one of the model's files."""
    while source.original:
        source = source.original
    folder = source.variant({})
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


def quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """How a config says that its model is quantized, if it does."""
    if isinstance(config.get("quantization"), dict):
        return {**config["quantization"], "quant_method": "mlx"}
    for place in config, *config.values():  # those of a part, such as `text_config`
        for key in "quantization_config", "compression_config":
            if isinstance(place, dict) and isinstance(place.get(key), dict):
                return dict(place[key])
    return {}
