"""What ggml's reader (`gguf.cpp`) and llama.cpp refuse in a file that parses."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorio.adapter import placing
from tensorio.errors import Finding
from tensorio.formats.gguf import ggml_types, metadata, parts, precision, read
from tensorio.formats.gguf.metadata import Entry
from tensorio.formats.gguf.read import Gguf, Part
from tensorio.schemas import gguf
from tensorio.tensor import Tensor

_KIND = "runtime-rule"
_KEY_TYPES = {
    "uint32": (
        r"ARCH\.(?:block_count|context_length|embedding_length|feed_forward_length|expert_count|expert_used_count"
        r"|attention\.(?:head_count|head_count_kv|key_length|value_length)|rope\.dimension_count)"
        r"|tokenizer\.ggml\.(?:bos|eos|eot|eom|unknown|seperator|padding)_token_id"
    ),
    "float32": r"ARCH\.(?:attention\.layer_norm(?:_rms)?_epsilon|rope\.freq_base|rope\.scaling\.factor)",
    "bool": r"tokenizer\.ggml\.add_(?:bos_token|eos_token|space_prefix)",
    "array of float32": r"tokenizer\.ggml\.scores",
    "array of int32": r"tokenizer\.ggml\.token_type",
}
"""The keys that llama.cpp reads in every architecture, by the one type that it takes for them."""
_TOKENS = "tokenizer.ggml.tokens"
_NORM = r"(?:blk\.\d+\.\w+_norm|output_norm)\.(?:weight|bias)"


def findings(parsed: Gguf) -> Iterator[Finding]:
    label = parsed.reader.source.label
    for name, part in parsed.parts.items():
        if gguf.BYTE_ORDERS[part["version"]] == ">":
            cause = "is big-endian, which ggml loads only on a big-endian machine. `gguf-convert-endian` converts it"
            yield Finding("byte-order", cause, label(name), parsed.reader.offset_of(("version",), name))
        for cause in _part_faults(part):
            yield Finding(_KIND, cause, label(name))
    for_llama_cpp = precision.is_for_llama_cpp(parsed.entries)
    if for_llama_cpp:
        yield from _vocabulary_findings(parsed)
    counts = Counter(parsed.stated_names)
    for tensor, name in zip(parsed.tensors, parsed.stated_names, strict=True):
        causes = list(_tensor_faults(tensor, name, for_llama_cpp))
        if counts.pop(name, 0) > 1:
            causes.append("has a name that is repeated, which ggml refuses. Rename or remove one")
        for cause in causes:
            yield Finding(_KIND, f"tensor {name!r} {cause}", label(tensor.file or ""), tensor.offset, tensor.name)


def _vocabulary_findings(parsed: Gguf) -> Iterator[Finding]:
    listed = [entry for entry in parsed.entries if entry["key"] == _TOKENS and _type_of(entry) == "array of string"]
    if listed and (embedding := parsed.named.get("token_embd.weight")) and len(embedding.shape) == 2:
        rows, tokens = embedding.shape[0], len(listed[0]["value"]["elements"])
        if rows != tokens:
            cause = f"tensor {embedding.name!r} has {rows:,} rows, but {_TOKENS} has {tokens:,}"
            file = parsed.reader.source.label(embedding.file or "")
            yield Finding("shape-mismatch", f"{cause}, so llama.cpp refuses it", file, tensor=embedding.name)


def _part_faults(part: Part) -> Iterator[str]:
    entries = part["contents"]["entries"]
    if part["version"] == 1:
        yield "is of version 1, which ggml no longer loads. Convert the model again"
    for index, agrees in metadata.repeats(entries):  # which only `strict=False` has let through
        yield read.repeated_key(entries[index]["key"], agrees)
    for entry in entries:
        if not entry["key"]:
            yield "has an empty key, which ggml refuses. Remove it"
        if _type_of(entry) == "array of array":
            yield f"the key {entry['key']!r} holds arrays of arrays, which ggml refuses. Remove it, or flatten them"
    for entry, needed in mistyped(entries):
        yield f"the key {entry['key']!r} is {_type_of(entry)}, and llama.cpp needs {needed}. Give it that type"
    if (name := first_out_of_turn(part)) is not None:
        yield f"tensor {name!r} does not follow the one listed before it, as ggml demands. Convert the model again"


def first_out_of_turn(part: Part) -> str | None:
    """The name of the first tensor that is not where ggml expects it."""
    infos = part["contents"]["tensors"]
    if any(info["size"] is None for info in infos):
        return None
    misplaced = placing.first_misplaced(((info["offset"], info["size"]) for info in infos), part["alignment"])
    return str(infos[misplaced[0]]["name"]) if misplaced else None


def _type_of(entry: Entry) -> str:
    return f"array of {entry['value']['type']}" if entry["type"] == "array" else str(entry["type"])


def mistyped(entries: Sequence[Entry]) -> Iterator[tuple[Entry, str]]:
    """The entries whose type llama.cpp refuses or misreads, each with the type that it needs."""
    fixed = {gguf.ALIGNMENT: "uint32", **parts.KEY_TYPES}
    architecture = metadata.text(entries, metadata.ARCHITECTURE) or ""
    is_language_model = any(entry["key"] == f"{architecture}.block_count" for entry in entries)
    patterns = {type: re.compile(keys.replace("ARCH", re.escape(architecture))) for type, keys in _KEY_TYPES.items()}
    for entry in entries:
        key, type = entry["key"], _type_of(entry)
        needed = fixed.get(key)
        if is_language_model:
            needed = next((type for type, keys in patterns.items() if keys.fullmatch(key)), needed)
        is_per_block = type in ("array of uint32", "array of int32") and re.search("head_count|feed_forward", key)
        if needed not in (None, type) and not is_per_block:
            yield entry, str(needed)


def _tensor_faults(tensor: Tensor, name: str, for_llama_cpp: bool) -> Iterator[str]:
    if cause := ggml_types.beyond_limits(name, tensor.shape):
        yield f"{cause}. Only other readers of GGUF will load the model"
    type = getattr(tensor.codec, "type", None)
    if type in gguf.REMOVED_TYPES:
        yield f"has the type {type} ({gguf.REMOVED_TYPES[type]}), which llama.cpp has removed. Quantize the model again"
    elif isinstance(type, int):
        yield f"has the type {type}, which no ggml that tensorio knows of loads. It may be from a fork or a later one"
    if for_llama_cpp and (needs_widening(tensor) or tensor.codec.dtype_name == "float64"):
        yield f"is {tensor.codec.dtype_name}, on which llama.cpp aborts. Store it as float32"


def needs_widening(tensor: Tensor) -> bool:
    dtype = tensor.codec.dtype_name
    return dtype in ("float16", "bfloat16") and re.fullmatch(_NORM, tensor.name) is not None
