"""TensorFlow.js: layers models, graph models, bare manifests and a browser's local storage."""

from tensorio.formats.tfjs.format import TfjsFormat, TfjsModel
from tensorio.formats.tfjs.functions import (
    artifacts_info,
    decode_weights,
    encode_weights,
    from_local_storage,
    to_local_storage,
)

__all__ = [
    "TfjsFormat",
    "TfjsModel",
    "artifacts_info",
    "decode_weights",
    "encode_weights",
    "from_local_storage",
    "to_local_storage",
]
