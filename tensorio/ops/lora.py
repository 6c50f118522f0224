"""Merging LoRA adapters, in PEFT's or kohya's spelling: a weight becomes `weight + factor * up @ down`."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorio import codecs
from tensorio.adapter import hub_config
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.files.source import SourceLike
from tensorio.model import Model, counted
from tensorio.ops.opening import is_arrays, using
from tensorio.ops.outcome import precision
from tensorio.schemas import fields
from tensorio.tensor import PART, Tensor

_Source: TypeAlias = SourceLike | Model | Mapping[str, Any]
Adapters: TypeAlias = _Source | Sequence[_Source]

_CONFIG = "adapter_config.json"
_PARTS = {
    "down": r"lora_A(?:\.\w+)?\.weight|lora[._]down\.weight",  # a state_dict has the adapter's name in between
    "up": r"lora_B(?:\.\w+)?\.weight|lora[._]up\.weight",
    "table_down": r"lora_embedding_A(?:\.\w+)?",
    "table_up": r"lora_embedding_B(?:\.\w+)?",
    "bias": r"lora_B(?:\.\w+)?\.bias",
    "alpha": r"alpha",
}
_PART = re.compile(rf"(.+)\.(?:{'|'.join(f'(?P<{part}>{name})' for part, name in _PARTS.items())})")
_ADAPTER_NAME = re.compile(r"\.lora_(?:embedding_)?[AB]\.(?!weight$|bias$)(\w+)")
_VARIANT = re.compile(r"\.(?:lora_|dora_|hada_|lokr_|oft_|trainable_tokens_)")
_WRAPPED = re.compile(r"\.(?:modules_to_save(?:\.default)?|original_module)(?=\.)")
"""The parts of PEFT's wrapper of a trained module. With `bias="all"` it saves their biases beside the module's own."""
_COMPONENT = re.compile(r"lora_[a-z]+\d*_|lycoris_|")
"""What kohya puts before a module's path, in which it writes `_` for each dot: `lora_unet_`, `lora_te1_`."""
_EMBEDDING = re.compile(r"(?:.*\.)?(?:embed_tokens|word_embeddings|wte|embed_in|shared)\.weight")
_HEAD = re.compile(r"(?:.*\.)?(?:lm_head|embed_out)\.(?:weight|bias)")
_PER_TOKEN = re.compile(rf"{_EMBEDDING.pattern}|{_HEAD.pattern}|.*(?:logits_|predictions\.)bias")
_OF_GPT2 = re.compile(r"(.*\.|)(?:c_attn|c_proj|c_fc|q_attn)\.weight")
"""The names that transformers gives a Conv1D, after the path of their module. Other models give them a Linear."""
_FLOATS = ("float16", "bfloat16", "float32", "float64")

_KNOWN_SETTINGS = {
    # Those that are read here.
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("modules_to_save", "init_lora_weights", "task_type", "auto_mapping"),
    # Those that say which tensors there are, as the tensors do themselves.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # Those about training and bookkeeping, and those that count only beside a setting that is refused.
    *("lora_dropout", "inference_mode", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    *("eva_config", "merge_weights", "megatron_core", "qalora_group_size"),
}
"""Any other setting of PEFT's must be off."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
"""The values of `init_lora_weights` that leave the base as it is. PiSSA, OLoRA, LoftQ and their like change it."""


class NoPlaceError(Error):
    """The base has no tensor for one of the adapter's."""


class _Delta(NamedTuple):
    """`up @ down`, as matrices of float32, is added to a tensor."""

    up: Array
    down: Array


class _AdaptedLayer(NamedTuple):
    down: Array
    up: Array
    factor: float
    bias: Array | None
    is_table: bool


class Adapter:
    """An adapter's tensors, in memory: `layers` by module, and those that replace the base's `whole`, by name."""

    def __init__(self, source: _Source, scale: float | None) -> None:
        self.label, self.config = "the adapter", dict[str, Any]()
        if is_arrays(source):
            arrays = {name: Tensor.of(name, values).array() for name, values in source.items()}
        else:
            with using(_entry(source)) as model:
                arrays = {name: tensor.array().copy() for name, tensor in model.current().items()}
                files = model.binding.source
                self.label = files.label(files.entry)
                if not any(".lora_down." in name for name in arrays):
                    self.config = hub_config.read(files, _CONFIG)
        self._require_plain_lora()
        if len(names := {name for key in arrays for name in _ADAPTER_NAME.findall(key)}) > 1:
            raise self.error(f"holds several adapters, {sorted(names)}, and does not say which is active")
        self.whole: dict[str, Array] = {}
        modules: dict[str, dict[str, Array]] = defaultdict(dict)
        for key, array in arrays.items():
            name = key.removeprefix("base_model.model.")
            if (match := _PART.fullmatch(name)) and match.lastgroup:
                if modules[match[1]].setdefault(match.lastgroup, array) is not array:
                    raise self.error(f"holds several adapters for {match[1]!r}")
            elif _VARIANT.search(name):
                raise self.error(f"tensor {key!r} belongs to DoRA or another variant; only plain LoRA can be merged")
            elif not _WRAPPED.search(name):
                self.whole[name.replace(".base_layer.", ".")] = array
            elif _WRAPPED.sub("", key) not in arrays:
                raise self.error(f"tensor {key!r} is named as in a running PEFT model; use its `save_pretrained`")
        if not modules:
            raise self.error("holds no LoRA matrices")
        self.layers = {
            module.replace(".base_layer.", "."): self._layer(module, parts, scale) for module, parts in modules.items()
        }

    def error(self, cause: str, kind: type[Error] = Error) -> Error:
        return kind(f"{self.label}: {cause}")

    def _require_plain_lora(self) -> None:
        unknown = [key for key, value in self.config.items() if value and key not in _KNOWN_SETTINGS]
        if self.config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            unknown.insert(0, "init_lora_weights")
        if not isinstance(self.config.get("modules_to_save"), list | None):
            unknown.append("modules_to_save")
        if self.config.get("peft_type", "LORA") != "LORA":
            unknown.insert(0, "peft_type")
        if unknown:
            setting = f"{unknown[0]!r} to {self.config[unknown[0]]!r:.60}"
            raise self.error(f"{_CONFIG} sets {setting}; only plain LoRA can be merged, so leave this one to PEFT")

    def _layer(self, module: str, parts: dict[str, Array], scale: float | None) -> _AdaptedLayer:
        is_table = "table_down" in parts
        pair = ("table_down", "table_up") if is_table else ("down", "up")
        if parts.keys() - {"alpha", "bias"} != set(pair):
            raise self.error(f"{module!r} does not have both of its matrices")
        for array in parts.values():
            if array.dtype.hasobject or not np.isfinite(array.astype(np.float32)).all():
                raise self.error(f"{module!r} has values that are not finite numbers")
        down, up = parts[pair[0]], parts[pair[1]]
        if {codecs.name_of(down.dtype), codecs.name_of(up.dtype)} - set(_FLOATS):
            raise self.error(f"the matrices of {module!r} are quantized")
        if min(down.ndim, up.ndim) < 2 or not up.size or not len(down) == up.shape[1] == up.size // len(up):
            raise self.error(f"the matrices of {module!r}, {list(up.shape)} and {list(down.shape)}, have no product")
        rank = len(down)
        if self._setting(module, "r", "rank_pattern") not in (None, rank):
            raise self.error(f"{module!r} has the rank {rank}, which is not what {_CONFIG} says")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        if "alpha" in parts:
            if parts["alpha"].size != 1:
                raise self.error(f"the alpha of {module!r} is not one number")
            alpha = float(parts["alpha"].item()) or rank  # kohya reads 0 as no scaling
        if alpha is None and scale is None:
            raise self.error(
                f"the alpha of {module!r} is stated neither by a tensor nor by an {_CONFIG} beside the file. "
                "Give alpha divided by the rank as `lora_scale=`"
            )
        factor = 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return _AdaptedLayer(down, up, factor * (1.0 if scale is None else scale), parts.get("bias"), is_table)

    def _setting(self, module: str, key: str, patterns: str) -> float | None:
        """The first pattern that matches the end of a module's path overrides the general value."""
        module = module.partition(".base_layer.")[0]  # MultiheadAttention hands its own on to `out_proj`
        try:
            special = dict(self.config.get(patterns) or {})
            matching = (value for end, value in special.items() if re.fullmatch(rf"(.*\.)?({end})", module))
            value = next(matching, self.config.get(key))
        except (re.error, TypeError, ValueError) as error:
            raise self.error(f"cannot read {patterns!r} in {_CONFIG}: {error}") from None
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise self.error(f"{key!r} in {_CONFIG} is {value!r:.60}, which is no number")
        return value

    def has_head(self, name: str) -> bool:
        """As `saves`, for a module at the top of the model. Only such a one may be new to the base."""
        return any(re.match(rf"[^.]*{re.escape(str(it))}\.", name) for it in self.config.get("modules_to_save") or ())

    def saves(self, name: str) -> bool:
        """Whether a tensor is of a module that was trained as a copy of its own, such as a new head."""
        return any(f"{module}." in name for module in self.config.get("modules_to_save") or ())


def adapters_of(lora: Adapters | None, scale: float | Sequence[float] | None) -> list[Adapter]:
    sources: list[Any] = [] if lora is None else list(lora) if isinstance(lora, list | tuple) else [lora]
    if scale is None:
        return [Adapter(source, None) for source in sources]
    scales = np.ravel(scale)
    if not sources or len(scales) not in (1, len(sources)) or scales.dtype.kind not in "iuf":
        raise Error("`lora_scale=` takes one number, or one for each adapter in `lora=`")
    if not np.isfinite(scales).all():
        raise Error("`lora_scale=` must be finite")
    return list(map(Adapter, sources, np.broadcast_to(scales, len(sources)).tolist()))


def _entry(source: Any) -> Any:
    """A trainer's folder also holds the optimizer's state."""
    if not isinstance(source, str | os.PathLike):
        return source
    paths = (os.path.join(source, f"adapter_model.{suffix}") for suffix in ("safetensors", "bin"))
    return next(filter(os.path.isfile, paths), source)


def merged(tensors: list[Tensor], adapters: Sequence[Adapter], dequantize: bool, widens: bool) -> list[Tensor]:
    """The tensors with all of the adapters in them. The sums are computed when they are used."""
    stored = {tensor.name: tensor for tensor in tensors}
    tied: dict[object, list[str]] = defaultdict(list)
    for tensor in tensors:
        tied[_window(tensor)].append(tensor.name)
    replaced: dict[str, Tensor] = {}
    deltas: dict[str, list[_Delta]] = defaultdict(list)
    for adapter in adapters:
        weights, shift = _places(adapter, stored)
        for name, array in _replacements(adapter, stored, shift).items():
            is_own = name not in stored or adapter.saves(name)
            for alias in [name] if is_own else tied[_window(stored[name])]:
                if alias in replaced and not np.array_equal(replaced[alias].array(), array):
                    raise adapter.error(f"replaces {alias!r}, which has been replaced by other values already")
                replaced[alias] = Tensor.of(alias, array)
        if len({_window(stored[name]) for name in weights.values()}) < len(weights):
            raise adapter.error("two of its layers are for the same tensor, or for tensors that are tied")
        for name, delta in _deltas(adapter, weights, stored | replaced).items():
            for alias in tied[_window(stored[name])]:
                deltas[alias].append(delta)
    result = stored | replaced
    _require_one_vocabulary(stored, result)
    for name in replaced | deltas:
        original = stored.get(name, result[name])
        dtype, encoding = precision(original)
        if name in deltas and (encoding or dtype not in _FLOATS):
            if not (dequantize and codecs.kind_of(original.codec.dtype_name) == "float"):
                raise needs_floats(name)
            dtype = "float32"
        elif widens and dtype in ("float16", "bfloat16"):
            dtype = "float32"
        codec = codecs.plain(dtype)
        result[name] = _sum(result[name], deltas[name], codec) if name in deltas else result[name].encoded(codec)
    return list(result.values())


def _require_one_vocabulary(stored: Mapping[str, Tensor], result: Mapping[str, Tensor]) -> None:
    """PEFT saves an embedding that has grown, but not all that grew with it, such as BART's `final_logits_bias`."""
    sizes = {old.shape[0]: name for name, old in stored.items() if old.shape[:1] != result[name].shape[:1]}
    for name, tensor in result.items():
        if _PER_TOKEN.fullmatch(name) and (size := max(tensor.shape, default=0)) in sizes:
            raise Error(f"the adapter changes the number of tokens in {sizes[size]!r}, but {name!r} keeps {size:,}")


def needs_floats(name: str) -> Error:
    return Error(
        f"tensor {name!r} is quantized, and an adapter can be merged only into floats. "
        "`tensorio.convert` makes them with `dequantize=True`"
    )


def _window(tensor: Tensor) -> object:
    """What tied tensors have in common."""
    return tensor.storage, tensor.start, tensor.shape, tensor.strides


def _places(adapter: Adapter, names: Collection[str]) -> tuple[dict[str, str], Callable[[str], str]]:
    """The base's weight for each layer, and how the adapter's other names become the base's.

    A model with a head holds its body under a prefix, such as `transformer.`, which either side may lack.
    """
    is_flat = not any("." in module for module in adapter.layers)
    weights = {name.rpartition(".")[0]: name for name in names if name.endswith((".weight", ".in_proj_weight"))}
    spelled: dict[str, list[str]] = defaultdict(list)
    for module in weights:
        spelled[module.replace(".", "_") if is_flat else module].append(module)
    components: dict[str, list[str]] = defaultdict(list)
    for module in adapter.layers:
        components[_COMPONENT.findall(module)[0] if is_flat else ""].append(module)

    def found(modules: list[str], old: str, new: str) -> dict[str, str]:
        new = new.replace(".", "_") if is_flat else new
        keys = {module: new + module.removeprefix(old) for module in modules}
        return {module: weights[spelled[key][0]] for module, key in keys.items() if len(spelled.get(key, ())) == 1}

    places: dict[str, str] = {}
    for component, modules in components.items():
        first = modules[0].removeprefix(component)
        outer = {path[: -len(first)] for key, paths in spelled.items() if key.endswith(first) for path in paths}
        shifts = [(component, ""), *((component, prefix) for prefix in sorted(outer) if prefix.endswith("."))]
        shifts += [] if is_flat else [(step + ".", "") for step in sorted({it.partition(".")[0] for it in modules})]
        fits = {shift: found(modules, *shift) for shift in shifts}
        old, new = max(fits, key=lambda shift: len(fits[shift]))
        if lost := [module for module in modules if module not in fits[old, new]]:
            cause = f"the base has no weight for {counted(len(lost), 'layer')}, such as {lost[0]!r}"
            if _HEAD.fullmatch(f"{lost[0]}.weight"):
                cause += ". A head that is tied to the embedding cannot be changed alone"
            raise adapter.error(cause, NoPlaceError)
        if (old, new) != shifts[0] and sum(len(fit) == len(modules) for fit in fits.values()) > 1:
            cause = f"fits the base under {new!r} and elsewhere too; take one part with `select=`"
            raise adapter.error(cause, NoPlaceError)
        places |= fits[old, new]
    return places, lambda name: name if name in names else new + name.removeprefix(old)


def _replacements(adapter: Adapter, stored: Mapping[str, Tensor], shift: Callable[[str], str]) -> dict[str, Array]:
    """Trained biases, `modules_to_save`, and embeddings that have grown, under the base's names."""
    whole = {shift(name): array for name, array in adapter.whole.items()}
    heads = {shift(name) for name in adapter.whole if adapter.has_head(name)}
    embeddings = [name for name in whole if _EMBEDDING.fullmatch(name)]
    for name, array in list(whole.items()):
        if name in stored:
            free = 1 if name in embeddings or _HEAD.fullmatch(name) else 0  # tokens may have been added
            if array.shape[free:] != stored[name].shape[free:]:
                raise adapter.error(f"has {name!r} as {list(array.shape)}, and the base as {list(stored[name].shape)}")
        elif _HEAD.fullmatch(name) and any(np.array_equal(array, whole[other]) for other in embeddings):
            del whole[name]  # still tied, so the base's one tensor serves for both
        elif name not in heads or any(_is_other_name(other, name) for other in stored.keys() - whole.keys()):
            raise adapter.error(f"the base has no tensor {name!r}", NoPlaceError)
    predicts_tokens = re.search(
        "LM|Generation", f"{adapter.config.get('task_type')} {adapter.config.get('auto_mapping')}"
    )
    has_head = any(map(_HEAD.fullmatch, [*stored, *adapter.whole]))
    if predicts_tokens and not has_head and any(map(adapter.saves, embeddings)):
        raise adapter.error(f"{embeddings[0]!r} was trained apart from the head, which the base has tied to it")
    return whole


def _is_other_name(stored: str, name: str) -> bool:
    """transformers renames some tensors as it loads them, and would take the base's in place of an added one."""
    is_head = all(_HEAD.fullmatch(it) and it.endswith(".weight") for it in (stored, name))
    return is_head or stored.endswith(f".{name}")


def _transposed(adapter: Adapter, weights: Mapping[str, str], tensors: Mapping[str, Tensor]) -> dict[str, bool]:
    """By module, whether the base holds the matrix transposed, as an embedding and GPT-2's Conv1D do."""
    known: dict[str, bool] = {}
    for module, layer in adapter.layers.items():
        shape, product = tensors[weights[module]].shape, (len(layer.up), *layer.down.shape[1:])
        fits = {False: _squeezed(shape) == _squeezed(product), True: len(shape) == 2 and shape == product[::-1]}
        ways = [way for way in ([True] if layer.is_table else fits) if fits[way]]
        if not ways:
            cause = f"{module!r} gives {list(product)}, which does not fit {weights[module]!r}, {list(shape)}"
            raise adapter.error(f"{cause}. It may be for another base")
        parent = _OF_GPT2.fullmatch(weights[module])
        sibling = tensors.get(re.sub(r"\bmlp\.$", "attn.", parent[1]) + "c_attn.weight") if parent else None
        if len(ways) == 1:
            known[module] = ways[0]
        elif sibling and len(set(sibling.shape)) > 1:
            # An adapter that was trained on a quantized GPT-2 saw Linear layers, so the base is the better witness.
            known[module] = sibling.shape[0] == len(layer.up) < sibling.shape[-1]
    # PEFT asks each module for its kind, and saves only the last one's answer as `fan_in_fan_out`.
    matrices = [module for module, layer in adapter.layers.items() if not layer.is_table]
    flag = adapter.config.get("fan_in_fan_out")
    if len(matrices) == 1 and flag is not None:
        known.setdefault(matrices[0], bool(flag))
    of_gpt2 = {module for module in matrices if _OF_GPT2.fullmatch(weights[module])}
    conv1d = {module for module in matrices if known.get(module)}
    has_other_conv1d = bool(conv1d - of_gpt2 or (flag and not conv1d))
    attentions = {name for name in weights.values() if name.endswith("in_proj_weight")}
    for module in matrices:
        # MultiheadAttention takes over the answer of the module before it, for its `out_proj`.
        may_inherit = conv1d and weights[module].replace("out_proj.weight", "in_proj_weight") in attentions
        if module not in known and (has_other_conv1d or module in of_gpt2 or may_inherit):
            cause = f"nothing shows whether the square {weights[module]!r} is transposed, as `fan_in_fan_out` means"
            raise adapter.error(cause)
    return dict.fromkeys(matrices, False) | known


def _deltas(adapter: Adapter, weights: Mapping[str, str], tensors: Mapping[str, Tensor]) -> dict[str, _Delta]:
    transposed, deltas = _transposed(adapter, weights, tensors), {}
    for module, layer in adapter.layers.items():
        name = weights[module]
        up = layer.up.astype(np.float32).reshape(len(layer.up), -1) * np.float32(layer.factor)
        down = layer.down.astype(np.float32).reshape(len(layer.down), -1)
        deltas[name] = _Delta(down.T, up.T) if transposed[module] else _Delta(up, down)
        if layer.bias is not None:
            bias = tensors.get(name.removesuffix("weight") + "bias")
            if bias is None or bias.shape != layer.bias.shape:
                raise adapter.error(f"the base has no bias for that of {module!r}")
            deltas[bias.name] = _Delta(layer.bias.astype(np.float32)[:, None], np.full((1, 1), layer.factor, "f4"))
    return deltas


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Stable Diffusion's projections are matrices in one release, and convolutions of 1x1 in another."""
    return shape[:2] if set(shape[2:]) == {1} else shape


def _sum(base: Tensor, deltas: Sequence[_Delta], codec: codecs.Plain) -> Tensor:
    """Follows the base's own `parts`, so that its checksum is verified in the same pass."""
    width = deltas[0].down.shape[1]

    def encode(first_row: int, values: Callable[[], Array]) -> bytes | memoryview:
        rows = values().astype(np.float32).reshape(-1, width)
        for up, down in deltas:
            rows += up[first_row : first_row + len(rows)] @ down
        return codec.encode(codecs.cast(rows.reshape(-1), codec.dtype, base.name))

    step = max(PART // width, 1)
    parts = enumerate(base.parts(step * width))
    pieces = [fields.Deferred(codec.size(count), partial(encode, n * step, values)) for n, (count, values) in parts]
    return base.replaced(codec, fields.Rope(pieces))
