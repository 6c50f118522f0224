"""Finding the quantized weights of a safetensors or PyTorch checkpoint, from their names and its `config.json`."""

from __future__ import annotations

import json
import re
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter import hub_config
from tensorio.adapter.computed import by_rows
from tensorio.adapter.format import Scaled, codes_and_scales
from tensorio.codecs import Array
from tensorio.codecs.grouped import Grouped
from tensorio.errors import Error, FormatError
from tensorio.files.source import Source
from tensorio.formats.hub_schemes import SCHEMES, CodedLayer, PackedWeight, Scheme, Undecodable
from tensorio.tensor import Tensor

_PARAMETER = re.compile(r"scale|zero|biases|absmax|quant|codebook|g_idx|weight_shape|SCB|^s[uv]?h?$", re.IGNORECASE)
"""How libraries name what decodes a weight."""
_OF_FLOATS = re.compile(r"bias|lora")
"""What an unquantized layer may have besides its weight."""
_CODES = re.compile(r"weight|codes|\bW_q\b|_blocks$|trellis")
_OF_CODES = re.compile(
    r"(?:\b(?:weight_scale\w*|scale_weight|SCB|absmax|qzeros)|_scale_inv|_quantizer\.\w*scale)$", re.ASCII
)
"""Names that only a quantized layer has, whatever has become of its codes."""
_OWN_SCALE = re.compile(r"\b[qkv]_scale$")
_QUANTIZE_ACTIVATIONS = ("FP8", "int8", "compressed-tensors")
_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_CONV1D = re.compile(r"\b(?:c_attn|q_attn|c_proj|c_fc)(?:\.base_layer)?\.weight$")
"""These models hold such a matrix with its inputs first. Quantizers that replace the layer store it as a Linear's."""
_REPLACE_LAYERS = ("GPTQ", "AWQ", "bitsandbytes 4-bit", "bitsandbytes int8")
_NOTES = ("weight_shape", "comfy_quant", "weight_format", "__nf4", "__fp4")
"""The small tensors whose values a scheme reads in order to describe a layer."""
_MATRICES_KEPT = 2


def scales(tensors: Mapping[str, Tensor], source: Source) -> dict[str, Scaled]:
    """Every quantized weight, by the name of its codes. One that cannot be decoded has a `refusal`."""
    narrow = [t for t in tensors.values() if _is_narrow(t) or f"{t.name}.quant_map" in tensors]
    if not (narrow or any(map(_OF_CODES.search, tensors))):
        return {}
    try:
        config = hub_config.read(source)
        settings = hub_config.quantization(config) or _auto_gptq(source)
    except FormatError as error:
        return {
            name: item._replace(refusal=str(error))
            for name, item in _accounting_for_all({}, narrow, tensors, {}).items()
        }
    matrices, found = _Matrices(), dict[str, Scaled]()
    doubt, model_types = _doubt(settings, tensors), _model_types(config)
    notes = (t.payload for t in tensors.values() if t.name.endswith(_NOTES) and t.storage.data is not None)
    with source.scheduled(notes):
        for codes in narrow:
            if scaled := _scaled(codes, tensors, settings, doubt, model_types, matrices):
                found[codes.name] = scaled
    return _accounting_for_all(found, narrow, tensors, settings)


def comfy_notes(metadata: Mapping[str, Any]) -> dict[str, Tensor]:
    """What ComfyUI's metadata says about each layer, as the tensor in which its other files say that."""
    try:
        layers = json.loads(metadata[hub_config.COMFY_LAYERS])["layers"].items()
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        return {}
    notes = {f"{layer}.comfy_quant": json.dumps(note).encode() for layer, note in layers}
    return {name: Tensor.of(name, np.frombuffer(text, np.uint8)) for name, text in notes.items()}


def _is_narrow(tensor: Tensor) -> bool:
    name = tensor.codec.dtype_name
    if name == "int64":  # nearly always positions or a shape
        return tensor.name.endswith(("qweight", "_packed", "Qidxs"))
    return name in codecs.BITS.keys() - {"bfloat16"} or codecs.kind_of(name) == "int"


def _is_float(tensor: Tensor) -> bool:
    return codecs.kind_of(tensor.codec.dtype_name) == "float"


def _auto_gptq(source: Source) -> dict[str, Any]:
    own = hub_config.read(source, "quantize_config.json")  # which at first named no method
    return {"quant_method": "gptq", **own} if own else {}


def _model_types(config: Mapping[str, Any]) -> set[str]:
    """Those of the model and of its parts, such as a decoder."""
    return {str(part["model_type"]) for part in (config, *config.values()) if _is_dict_with(part, "model_type")}


def _is_dict_with(value: object, key: str) -> bool:
    return isinstance(value, dict) and key in value


def _doubt(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Why the settings let no layer be decoded, if so."""
    if settings.get("transform_config") or settings.get("rotation"):
        return "config.json says that its weights were rotated"
    # MLX's 8 bits in groups of 32 have the shapes of 4 bits in groups of 64, so a layer is known only by its name.
    for name, own in settings.items():
        if _is_dict_with(own, "bits") and own["bits"] != settings.get("bits") and f"{name}.scales" not in tensors:
            return f"config.json gives other bits to {name!r}, and no layer has that name"
    return ""


def _scaled(
    codes: Tensor,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    doubt: str,
    model_types: set[str],
    matrices: _Matrices,
) -> Scaled | None:
    """None if the names are those of no known scheme."""
    alike = [(scheme, stem) for scheme in SCHEMES if (stem := _stem(scheme, codes, tensors)) is not None]
    method = settings.get("quant_method")
    allowed = [(scheme, stem) for scheme, stem in alike if method in scheme.methods]
    if not allowed:
        stated = "no config.json beside it says so" if method is None else f"config.json says {method!r}"
        return _refused(codes, f"it may be {' or '.join(s.name for s, _ in alike)}, but {stated}") if alike else None
    scheme, stem = allowed[0]
    layer = CodedLayer(codes, stem, tensors, settings)
    name = codes.name if scheme.weight is None else stem + scheme.weight
    may_be_transposed = scheme.name in _REPLACE_LAYERS and _CONV1D.search(name)
    try:
        if doubt:
            raise Undecodable(doubt)
        if may_be_transposed and not model_types:
            raise Undecodable("GPT-2 holds such a layer transposed, and no config.json states the `model_type`")
        if name != codes.name and name in tensors:
            raise Undecodable(f"there is a {name!r} already")
        packed = scheme.decode(layer)
    except (Undecodable, Error) as error:
        return _refused(codes, f"as {scheme.name}, {error}")._replace(parameters=layer.parameters)
    values, steps = (
        by_rows(name, packed.shape, packed.matrix[1], partial(matrices.compute, packed, kernel))
        for kernel in (Grouped.values, Grouped.steps)
    )
    if may_be_transposed and model_types & _CONV1D_MODELS:
        values, steps = _transposed(values), _transposed(steps)
    return Scaled(values, steps.array, layer.parameters, scheme=scheme.name)


def _stem(scheme: Scheme, codes: Tensor, tensors: Mapping[str, Tensor]) -> str | None:
    """What the names of the layer start with, if they are the scheme's."""
    if scheme.dtypes and codes.codec.dtype_name not in scheme.dtypes:
        return None
    if not (named := re.fullmatch(scheme.codes, codes.name, re.DOTALL)):
        return None
    stem, rest = named[1], codes.name[named.end(1) :]
    return stem if any(stem + other.replace("*", rest) in tensors for other in scheme.companions) else None


def _refused(codes: Tensor, reason: str) -> Scaled:
    return Scaled(codes, codes.array, refusal=reason)


def _transposed(matrix: Tensor) -> Tensor:
    return Tensor.lazy(matrix.name, matrix.shape[::-1], matrix.dtype, lambda: matrix.array().T)


def _accounting_for_all(
    found: dict[str, Scaled], narrow: list[Tensor], tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> dict[str, Scaled]:
    """Refuse the codes that no scheme took, those beside a parameter that it did not read, and stray parameters."""
    used = {name for codes, scaled in found.items() for name in (codes, *scaled.parameters)}
    unread, activations = defaultdict[str, list[str]](list), []
    # Such a layer has a weight and a bias. Whatever else it has, such as smoothing factors, is part of the scheme.
    layers = {scaled.values.name.removesuffix(".weight") for scaled in found.values() if scaled.scheme}
    layers |= {t.name.removesuffix(".weight") for t in narrow if len(t.shape) > 1 and _is_float(t)}
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        if name not in used and hub_config.ACTIVATION_SCALE.fullmatch(name):
            activations.append(name)
        elif name not in used and (_PARAMETER.search(leaf) or (module in layers and not _OF_FLOATS.search(leaf))):
            unread[module].append(name)
    # Among scaled floats, those with no scale may be another layer's codes, as a tied head is.
    has_scaled_floats = any(scaled.scheme == "FP8" for scaled in found.values())
    for codes in narrow:
        module, _, leaf = codes.name.rpartition(".")
        beside = [name for name in (*unread.get(module, ()), *unread.get(codes.name, ())) if name != codes.name]
        if scaled := found.get(codes.name):
            if beside:
                refusal = scaled.refusal or f"{scaled.scheme} does not explain {beside[0]!r}"
                found[codes.name] = _refused(codes, refusal)._replace(parameters=[*scaled.parameters, *beside])
        elif codes.name not in used and _may_be_codes(codes, leaf, bool(beside), bool(settings), has_scaled_floats):
            method = f" ({settings['quant_method']!r})" if "quant_method" in settings else ""
            found[codes.name] = _refused(codes, f"its scheme{method} is not known")._replace(parameters=beside)
    # AWQ divides some activations by scales of their own, for which the unquantized model has no place.
    divisors = [name for names in unread.values() for name in names if name.endswith(".scales")]
    if settings.get("quant_method") == "awq":
        found |= {name: _refused(tensors[name], "AWQ divides an activation by it") for name in divisors}
    # Codes that were cast to bfloat16 look like any weight, so only their scale gives them away.
    for name in sorted(tensors.keys() - codes_and_scales(found)):
        if _OF_CODES.search(name):
            found[name] = _refused(tensors[name], "it belongs to a quantized layer, but to no codes of a known scheme")
    # A model may have a parameter of its own under such a name, as `q_scale` is with normalised queries.
    if settings.get("quant_method") != "compressed-tensors":
        activations = [name for name in activations if tensors[name].size == 1 or not _OWN_SCALE.search(name)]
    holders = [name for name, scaled in found.items() if scaled.scheme in _QUANTIZE_ACTIVATIONS or scaled.refusal]
    if first := min(holders, key=lambda name: bool(found[name].refusal), default=None):
        found[first] = found[first]._replace(parameters=[*found[first].parameters, *activations])
    return found


def _may_be_codes(tensor: Tensor, leaf: str, has_parameters: bool, is_quantized: bool, has_scaled_floats: bool) -> bool:
    """Not a mask or a list of indices, nor 8-bit floats that were simply cast."""
    if _PARAMETER.search(leaf) or leaf == "bias" or tensor.size < 2:
        return False
    is_matrix = len(tensor.shape) > 1
    if has_parameters:
        return is_matrix or bool(_CODES.search(leaf))
    return is_matrix and (is_quantized or (has_scaled_floats if _is_float(tensor) else bool(_CODES.search(leaf))))


class _Matrices:
    """The codes and scales of the last few matrices of one model. Each is read once, however its rows are cut."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[PackedWeight, int], Grouped] = OrderedDict()

    def compute(
        self, packed: PackedWeight, kernel: Callable[[Grouped, int, Array], None], first: int, out: Array
    ) -> None:
        while len(out):
            number, row = divmod(first, packed.matrix[0])
            count = min(len(out), packed.matrix[0] - row)
            kernel(self._get(packed, number), row, out[:count])
            first, out = first + count, out[count:]

    def _get(self, packed: PackedWeight, number: int) -> Grouped:
        with self._lock:
            if (packed, number) not in self._kept:
                if len(self._kept) == _MATRICES_KEPT:
                    self._kept.popitem(last=False)
                self._kept[packed, number] = packed.load(number)
            return self._kept[packed, number]
