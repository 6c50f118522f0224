"""Which blobs a graph reads, and what to say when the weights do not fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from tensorio.adapter.names import unique_names
from tensorio.errors import Error, FormatError
from tensorio.formats.ncnn import graph
from tensorio.schemas import fields, ncnn


class Step(NamedTuple):
    """A layer's type with its params applied. Layers that are alike share one."""

    type: str
    layout: ncnn.notation.Layout | None
    params: dict[int, Any]
    slots: list[ncnn.notation.Slot]

    def value(self, expression: str) -> Any:
        assert self.layout
        return self.layout.value(expression, self.params)


class Planned(NamedTuple):
    """One layer of a plan."""

    name: str
    step: Step
    members: dict[str, tuple[str, ncnn.notation.Slot]]
    """The tensor's name and the slot of each member."""


class Plan:
    """The blobs of a graph in file order. Raises `Malformed`, with the layer's field."""

    def __init__(self, file: Any, layouts: Mapping[str, ncnn.notation.Layout]) -> None:
        layers: Iterable[tuple[str, str, Any]]
        pairs: Any
        if graph.is_binary(file):
            layers, pairs = [(it.type, it.name, tuple(it.params.items())) for it in graph.layers_of(file)], iter
        else:
            layers, pairs = map(itemgetter("type", "name", "params"), file["layers"]), ncnn.params.Reader().pairs
        known: dict[tuple[str, Any], Step] = {}
        self.steps: list[tuple[str, Step]] = []
        """Each layer's name and step."""
        for type, name, spelled in layers:
            step = known.get((type, spelled))
            if step is None:
                try:
                    layout, params = layouts.get(type), dict(pairs(spelled))
                    step = known[type, spelled] = Step(type, layout, params, layout.slots(params) if layout else [])
                except fields.Malformed as error:
                    field = f"layers[{len(self.steps)}].params"
                    raise fields.Malformed(f"layer {name!r} ({type}): {error}", field=field) from None
            self.steps.append((name, step))
        self.slots = [slot for _, step in self.steps for slot in step.slots]
        self.names = [f"{name}.{slot.blob.member}" for name, step in self.steps for slot in step.slots]
        if len(set(self.names)) < len(self.names):
            self.names = unique_names(self.names)

    def layers(self) -> Iterator[Planned]:
        names = iter(self.names)
        for name, step in self.steps:
            yield Planned(name, step, {slot.blob.member: (next(names), slot) for slot in step.slots})

    @cached_property
    def owners(self) -> dict[str, Planned]:
        """The layer that each tensor belongs to."""
        return {name: layer for layer in self.layers() for name, _ in layer.members.values()}

    def custom_types(self) -> list[str]:
        return list(dict.fromkeys(step.type for _, step in self.steps if step.type not in ncnn.types.INDEXES))

    def outline(self) -> list[tuple[str, tuple[int, ...]]]:
        """What two graphs have in common if one `.bin` serves both."""
        return [(slot.blob.storage, slot.shape) for slot in self.slots]

    def blobs_before(self, error: FormatError) -> int:
        """How many blobs were read before an error in the weights."""
        field = error.field or ""
        return int(field[len("blobs[") : field.index("]")]) if field.startswith("blobs[") else len(self.slots)

    def explain(self, error: FormatError, blobs: list[Any], unread_text: bool) -> None:
        """Reword an error in the weights in terms of layers. `blobs` are those that were read before it."""
        if len(blobs) < len(self.slots):
            error.field = name = self.names[len(blobs)]
            error.missing += sum(map(ncnn.weights.least_size, self.slots[len(blobs) + 1 :]))
            error.cause = f"the weights end within {self._layer(name)}, at least {error.missing:,} bytes too early"
        elif blobs:
            error.cause += f", after {self._layer(self.names[-1])}, the last with weights"
        notes = [error.cause]
        for name, blob in zip(self.names, blobs, strict=False):
            if ncnn.weights.has_codebook(blob["tag"]) and blob["tag"] != ncnn.weights.CODEBOOK_TAG:
                place = f"0x{blob['tag']:08X} at offset {blob['offset'] - len(blob['codebook']) - 4:,}"
                notes.append(f"The first that looks wrong is {self._layer(name)}: {place} is no known storage tag")
                break
        declared = {step.type for _, step in self.steps if step.layout}
        if custom := [type for type in self.custom_types() if type not in declared]:
            listed = ", ".join(map(repr, custom[:10]))
            notes.append(
                f"Custom layers were taken to have no weights ({listed}); declare any they have with `custom=`"
            )
        if unread_text:
            notes.append(f"The graph goes on after the {len(self.steps):,} layers that its second line announces")
        notes.append("The two files may not belong together")
        error.cause = ". ".join(notes)
        error.args = (error.cause,)

    def _layer(self, tensor: str) -> str:
        name, step, _ = self.owners[tensor]
        return f"layer {name!r} ({step.type})"


def layouts_with(custom: Mapping[str, Any] | None) -> Mapping[str, ncnn.notation.Layout]:
    """The built-in layouts and a user's own, which may replace them."""
    if not custom:
        return ncnn.LAYOUTS
    if not isinstance(custom, Mapping) or not all(isinstance(it, ncnn.notation.Layout) for it in custom.values()):
        raise Error("`custom` maps the types of layers to `Layout`s")
    return {**ncnn.LAYOUTS, **custom}
