"""Saving a model with its edits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.format import Files, build, needs_graph
from tensorio.adapter.parsed import Changes
from tensorio.codecs import zipped
from tensorio.errors import Error
from tensorio.formats.archive import write as archives
from tensorio.formats.archive.read import Archived
from tensorio.formats.tflite import precision, scales, sparsity
from tensorio.formats.tflite.constants import Part
from tensorio.formats.tflite.draft import Draft
from tensorio.formats.tflite.options import WriteOptions
from tensorio.formats.tflite.read import TaskBundle, TFLite
from tensorio.schemas import fields, flatbuffers, tflite
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Tensor

_STYLE = archives.Style(alignment=16)


def write(name: str, changes: Changes, base: TFLite | None, options: WriteOptions) -> Files:
    if base is None:
        raise needs_graph("tflite")
    if changes.restructured:
        raise Error("tflite models cannot be saved with tensors added, removed, resized or of another type")
    _refuse_stale_codes(changes)
    retyped = precision.planned(base, changes.tensors, options)
    edits: dict[Part, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    external = []
    for old, new in zip(base.tensors, changes.tensors, strict=True):
        is_external = old.file != base.files[0]
        external.append(new if is_external else old)
        new = retyped[old.name].stored if old.name in retyped else new
        if not is_external and new is not old:
            edits[old.site.part].append((old, new))
    companions = {file: base.reader.source.read(file) for file in base.files[1:]}
    companions_edited = placing.overlaid(companions, Changes(external, base=base), base)
    return {name: assembled(name, base, lambda draft: _model(draft, edits[draft.part], retyped)), **companions_edited}


def assembled(name: str, base: TFLite, model: Callable[[Draft], fields.Payload]) -> fields.Payload:
    """The whole file, given what makes the bytes of each model in it."""
    whole, container = base.whole, base.container
    if isinstance(whole, TaskBundle):
        if name != base.files[0] and name.lower().endswith(".tflite"):
            raise Error(f"this is a bundle of models, which LiteRT cannot load as {name!r}; unzip it, or name it .task")
        return _bundled(whole, model) or build(pkzip.File, container)
    if isinstance(container, flatbuffers.Record) and container.wire is whole.container.wire:
        return _with_archive(whole, model(Draft(whole, container)))
    if model(draft := Draft(whole, whole.container)) is not draft.root.wire.data:
        raise Error("a new `container` cannot be saved along with edits of tensors")
    return _with_archive(whole, build(tflite.File, container))


def _with_archive(part: Part, model: fields.Payload) -> fields.Payload:
    old, archive = part.root.wire.data, part.archive
    if archive is None:
        return model
    if len(model) == part.size:
        return fields.Rope([model, old[part.size :]])
    # Offsets that count from the archive's own start do not move with it.
    start = len(model) if archive.origin == part.start else archive.start - archive.origin
    return fields.Rope([model, archives.laid_out(list(map(archives.Item.of, archive.members)), archive, start, _STYLE)])


def _bundled(bundle: TaskBundle, model: Callable[[Draft], fields.Payload]) -> fields.Payload | None:
    """None if no member has changed."""
    items = []
    for member in bundle.archive.members:
        item, inner = archives.Item.of(member), bundle.models.get(member)
        if isinstance(inner, TaskBundle):
            if (nested := _bundled(inner, model)) is not None:
                item = item._replace(packed=_repacked(bundle, member, nested))
        elif inner and (data := model(draft := Draft(inner, inner.container))) is not draft.root.wire.data:
            item = item._replace(packed=_repacked(bundle, member, _with_archive(inner, data)))
        items.append(item)
    is_changed = any(item.old and item.packed is not item.old.packed for item in items)
    return archives.rewritten(items, bundle.archive, _STYLE) if is_changed else None


def _repacked(bundle: TaskBundle, member: Archived, data: fields.Payload) -> zipped.Packed:
    bundle.archive.contents(member)  # a new CRC must not vouch for damaged bytes
    return zipped.pack([(data, False)])[0]


def _refuse_stale_codes(changes: Changes) -> None:
    edited = {old.site[:3]: old.name for old, _ in changes.edits}
    for old, new in changes.edits:
        scheme = scales.scheme_of(old) if new.site and new.site.scaled else None
        for index in scheme.parameters if scheme else ():
            if holder := edited.get((old.site.part, old.site.subgraph, index)):
                raise Error(
                    f"tensor {old.name!r} was quantized with the old scales, but {holder!r} has changed too. "
                    "Assign integers along with new scales"
                )


def _model(draft: Draft, edits: list[tuple[Tensor, Tensor]], retyped: dict[str, precision.Change]) -> fields.Payload:
    with draft.part.reading():
        draft.replace([(old.site, _payload(draft, old, new)) for old, new in edits])
        for old, new in edits:
            if new.site and new.site.scales:
                draft.table(old.site)["quantization"]["scale"] = list(new.site.scales)
        changes = [(old.site, retyped[old.name]) for old, _ in edits if old.name in retyped]
        if not changes:
            return draft.patched()
        precision.rewire(draft, changes)
        return draft.afresh()


def _payload(draft: Draft, old: Tensor, new: Tensor) -> fields.Payload:
    if old.encoding != "sparse":
        codec = codecs.storage(new.codec.dtype_name) if old.codec.unit else old.codec
        return new.encoded(codec).payload if codec.unit else codec.encode(new.array())
    return codecs.storage(old.codec.dtype_name).encode(sparsity.kept_values(draft.table(old.site), new.array()))
