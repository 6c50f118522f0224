"""Files that are well-formed, but lack the weights that their name or their `config.json` promises."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tensorio.adapter import hub_config
from tensorio.errors import Finding, FormatError, Note
from tensorio.model import Model, counted
from tensorio.ops.diagnosis.advice import advised

_ADAPTER = r"(?i)(?!.*(?:optim|sched|scaler|rng|args|config)).*(?:adapter|(?<![a-z])lora)"
"""The name of an adapter's file. A trainer's other files often hold no tensor, and rightly."""
_WEIGHT = r"(?:.*\.)?(?:weight|lora_embedding_[AB])"
_PER_TOKEN = r"(?:\w+\.)?(?:(?:decoder\.|embeddings\.)?(?:embed_tokens|word_embeddings)|wte|embed_in|shared)\.weight"


def findings(model: Model) -> Iterator[Finding]:
    parsed, source = model.binding.parsed, model.binding.source
    if not parsed.weights_only:
        return
    entry, tensors = source.label(source.entry), model.current()
    if not tensors and re.match(_ADAPTER, source.entry):
        yield Finding("no-weights", advised("is named as an adapter, but no weights were saved", "no-weights"), entry)
    if empty := [name for name, tensor in tensors.items() if tensor.shape == (0,) and re.fullmatch(_WEIGHT, name)]:
        cause = (
            f"holds {counted(len(empty), 'weight')} of the shape [0], such as {empty[0]!r}, "
            "as DeepSpeed's ZeRO-3 and FSDP leave in place of those on other devices"
        )
        yield Finding("no-weights", advised(cause, "no-weights"), entry, tensor=empty[0], amount=len(empty))
    embeddings = [tensor for name, tensor in tensors.items() if re.fullmatch(_PER_TOKEN, name)]
    config = {}
    if embeddings and hub_config.PRETRAINED.fullmatch(source.entry):
        try:
            config = hub_config.read(source)
        except FormatError as error:  # no finding, as the file may be another program's
            yield Note("not-checked", f"the embedding was not compared with {error}", entry)
    if "model_type" not in config or not isinstance(size := config.get("vocab_size"), int):
        return
    # A model of several parts, or with code of its own, may add rows to what `vocab_size` says.
    is_plain = not any(re.search(r"auto_map|(?<!quantization)_config$|_vocab_size", key) for key in config)
    for tensor in embeddings:
        if len(tensor.shape) == 2 and tensor.shape[0] != size and tensor.shape[1] > 1:  # packed codes are one column
            cause = f"tensor {tensor.name!r} has {tensor.shape[0]:,} rows, but config.json says vocab_size {size:,}"
            cause = advised(f"{cause}, so transformers refuses it", "shape-mismatch") if is_plain else cause
            yield (Finding if is_plain else Note)("shape-mismatch", cause, entry, tensor=tensor.name)
