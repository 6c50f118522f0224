"""Single models and values from a seed, in the forms that users get. None of this needs hypothesis."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

from tensorio.adapter.format import Example
from tensorio.codecs import Array
from tensorio.fuzz.choices import LARGE, Drawing, Labels, Pick, Stretch, Subset, Tape
from tensorio.fuzz.damage import KINDS, Files
from tensorio.fuzz.subjects import FormatSubject, FuzzSubject, Specimen
from tensorio.fuzz.values import draw_value
from tensorio.schemas import fields


class Damaged(NamedTuple):
    """A valid model with one fault."""

    files: dict[str, bytes]
    kind: str
    file: str
    offset: int
    field: str
    must_refuse: bool
    """Whether the result breaks a rule of the format. If not, a loader may accept or refuse it, but must not crash."""
    original: Example
    rule: str = ""
    """The rule that it breaks."""

    @property
    def tensors(self) -> Mapping[str, Array]:
        """What the model held before the damage."""
        return self.original.tensors


def sample(schema: fields.Schema, seed: int = 0, *, unusual: bool = False, **params: object) -> Any:
    """One value of a schema. The same seed gives the same value."""
    return draw_value(Tape(seed), schema, {}, Subset(unusual), params)[0]


def example(format: str, seed: int = 0, *, large: bool = False, **subset: Labels) -> Example:
    """One model of a format, a `large` one if asked. The same seed gives the same model. See `models` for the rest."""
    subject = FormatSubject(format, Subset.of(subset))
    specimen = subject.specimen(tape := Tape(seed))
    return example_of(stretched(subject, specimen, list(tape.picks), tape) if large else specimen)


def stretched(subject: FuzzSubject, specimen: Specimen, picks: list[int], pick: Pick) -> Specimen:
    """A model drawn again from its picks, with one of the things that it has large."""
    draw = Drawing(pick)
    if not specimen.quantities:
        return specimen
    # First the kind, since a model has far more texts than lists.
    kind = draw.choice(sorted({quantity.kind for quantity in specimen.quantities}))
    quantity = draw.choice([quantity for quantity in specimen.quantities if quantity.kind == kind])
    stretch = Stretch((quantity,), draw.pick(specimen.quantities[quantity]), draw.choice(LARGE[kind]))
    return subject.specimen(Tape(draw.pick(1 << 16) or None, picks), stretch)


def example_of(specimen: Specimen) -> Example:
    example = Example(_as_bytes(specimen.files), cast("dict[str, Array]", specimen.tensors))
    example.variant = specimen.labels
    return example


def with_fault(subject: FuzzSubject, specimen: Specimen, pick: Pick, kinds: Collection[str] = KINDS) -> Damaged | None:
    """None if the model has no place for a fault of these kinds."""
    fault = subject.fault(subject.target(specimen), pick, lambda sort: 0 if sort[0] in kinds else None)
    if fault is None:
        return None
    original = example_of(specimen)
    files = _as_bytes(fault.applied(original.files))
    return Damaged(files, fault.kind, fault.file, fault.offset, fault.field, bool(fault.rule), original, fault.rule)


def _as_bytes(files: Files) -> dict[str, bytes]:
    """A file that is `bytes` already is shared, not copied."""
    return {name: bytes(data) for name, data in files.items()}
