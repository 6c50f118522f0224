"""Which blobs a graph reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from tensorio.adapter.names import unique_names
from tensorio.errors import Error
from tensorio.formats.ncnn.layers import Record, is_binary, layers_of
from tensorio.schemas import fields, ncnn

Slot: TypeAlias = ncnn.notation.Slot
Layouts: TypeAlias = Mapping[str, ncnn.notation.Layout]


class BadLayer(fields.Malformed):
    """The params of the layer at `index` do not say what it reads."""

    def __init__(self, cause: str, index: int) -> None:
        super().__init__(cause)
        self.index = index


class Stage(NamedTuple):
    """A layer's type with its params applied."""

    type: str
    layout: ncnn.notation.Layout | None
    params: ncnn.notation.Values
    slots: list[Slot]

    def value(self, expression: str) -> Any:
        assert self.layout
        return self.layout.value(expression, self.params)


class Planned(NamedTuple):
    """One layer of a plan."""

    name: str
    step: Stage
    tensors: dict[str, str]
    """The name of each member's tensor."""

    def blobs(self) -> Iterator[tuple[str, ncnn.notation.Blob]]:
        return ((self.tensors[slot.blob.member], slot.blob) for slot in self.step.slots)

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.step.type})"


class Plan:
    """The blobs of a graph in file order. Raises `BadLayer`."""

    @classmethod
    def of(cls, file: Record, layouts: Layouts) -> Plan:
        if is_binary(file):
            return cls([(it.type, it.name, it.params) for it in layers_of(file)], layouts)
        return cls(map(itemgetter("type", "name", "params"), file["layers"]), layouts)

    def __init__(self, layers: Iterable[tuple[str, str, bytes | ncnn.notation.Values]], layouts: Layouts) -> None:
        """Each layer is its type, its name, and its params: as a text graph spells them, or as ids with values."""
        self.layouts = layouts
        self.steps: list[tuple[str, Stage]] = []
        """Each layer's name and step."""
        reader = ncnn.params.PairParser()
        for type, name, spelled in layers:
            try:
                params = dict(reader.pairs(spelled)) if isinstance(spelled, bytes) else spelled
                layout = layouts.get(type)
                self.steps.append((name, Stage(type, layout, params, layout.slots(params) if layout else [])))
            except fields.Malformed as error:
                raise BadLayer(f"layer {name!r} ({type}): {error}", len(self.steps)) from None
        self.old_spelling = reader.old_spelling
        self.slots = [slot for _, step in self.steps for slot in step.slots]
        self.names = unique_names([f"{name}.{slot.blob.member}" for name, step in self.steps for slot in step.slots])

    @cached_property
    def layers(self) -> list[Planned]:
        names = iter(self.names)
        return [Planned(name, step, {it.blob.member: next(names) for it in step.slots}) for name, step in self.steps]

    @cached_property
    def owners(self) -> dict[str, Planned]:
        """The layer that each tensor belongs to."""
        return {name: layer for layer in self.layers for name in layer.tensors.values()}

    def custom_types(self) -> list[str]:
        return list(dict.fromkeys(step.type for _, step in self.steps if step.type not in ncnn.types.INDEXES))

    def undeclared_types(self) -> list[str]:
        """The custom types that were taken to have no weights."""
        return [type for type in self.custom_types() if type not in self.layouts]

    def outline(self) -> list[tuple[str, tuple[int, ...]]]:
        """What two graphs have in common if one `.bin` serves both."""
        return [(slot.blob.storage, slot.shape) for slot in self.slots]


def layouts_with(custom: Layouts | None) -> Layouts:
    """The built-in layouts and a user's own, which may replace them."""
    if not custom:
        return ncnn.LAYOUTS
    if not isinstance(custom, Mapping) or not all(isinstance(it, ncnn.notation.Layout) for it in custom.values()):
        raise Error("`custom` maps the types of layers to `Layout`s")
    return {**ncnn.LAYOUTS, **custom}
