"""The generators as hypothesis strategies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from tensorio.adapter.format import Example
from tensorio.errors import Error
from tensorio.files.source import SourceLike
from tensorio.fuzz import values
from tensorio.fuzz.cases import fault_kinds
from tensorio.fuzz.choices import Labels, Pick, Subset, Tape
from tensorio.fuzz.samples import Damaged, example_of, stretched, with_fault
from tensorio.fuzz.subjects import FormatSubject, FuzzSubject, Specimen, subject_of
from tensorio.schemas import fields

try:
    from hypothesis import reject
    from hypothesis import strategies as st
except ImportError as error:
    raise Error("strategies need hypothesis, which the `fuzz` extra installs") from error

T = TypeVar("T")
_SEEDS = 1 << 32
_LARGE_PICK = 7
"""One that hypothesis does not favour, as it does the ends of a range."""
_MOST_DRAWS = 4


@st.composite
def _picked(draw: st.DrawFn, make: Callable[[Pick, st.DrawFn], T]) -> T:
    # Were each pick a strategy, hypothesis would spend a third of its examples swapping picks that change nothing.
    source = draw(st.randoms(use_true_random=False))
    return make(lambda options: source.randint(0, options - 1), draw)


def from_schema(
    schema: fields.Schema,
    overrides: Mapping[str, object] | None = None,
    /,
    *,
    allow_gaps: bool = False,
    **params: Any,
) -> st.SearchStrategy[Any]:
    """Values that any construct schema builds, in the form that it parses them back to.

    `overrides` maps field paths without indexes (`header.count`; `items[]` for each item of a list) to a strategy, a
    constant, or a function of the field's context. `params` are the keywords that the schema is built with.
    Raises `tensorio.Error`, naming the field, if the schema has one for which no value can be found. With `allow_gaps`
    it does not if values can do without that field, as when it lies in one branch of a `Switch`.
    """
    given = {**(overrides or {}), **params.pop("overrides", {})}
    drawn = {path: strategy for path, strategy in given.items() if isinstance(strategy, st.SearchStrategy)}
    subset, probed = Subset(unusual=True), not drawn
    if probed:
        values.probe(schema, given, subset, params, allow_gaps)

    def make(pick: Pick, draw: st.DrawFn) -> object:
        nonlocal probed
        # A strategy gives values only inside a test. These are drawn every time, as hypothesis wants no variation.
        stand_ins = {path: draw(strategy) for path, strategy in drawn.items()}
        if not probed:
            values.probe(schema, given | stand_ins, subset, params, allow_gaps)
            probed = True
        functions = {path: partial(_draw_from, draw, strategy) for path, strategy in drawn.items()}
        return values.draw_value(pick, schema, given | functions, subset, params)[0]

    return _picked(make)


def _draw_from(draw: st.DrawFn, strategy: st.SearchStrategy[T], context: object) -> T:
    return draw(strategy)


def models(format: str, *, large: bool = True, **subset: Labels) -> st.SearchStrategy[Example]:
    """Whole, consistent models: `.files`, the entry first, and the `.tensors` that a loader must get from them.

    ordinary: make only the form that the reference writer gives to plain arrays by default.
    unusual: also make forms that are legal but that the format's reference implementation refuses.
    runnable: make only graphs that the format's runtime executes.
    ascii: use only ASCII in names.
    large: make about one model in ten large.
    without: leave out labels, given as `"storage=typed"` or a list of such.
    Any other keyword narrows an axis of the format, such as `dtype`, `version` or `entry`, to one label or a list.
    """
    subject = FormatSubject(format, Subset.of(subset))
    return _picked(lambda pick, draw: example_of(_specimen(subject, pick, large)))


def _specimen(subject: FuzzSubject, pick: Pick, large: bool) -> Specimen:
    """Hypothesis favours zeros and repeats, which alone would make half the models empty or alike.

    So a model without values is mostly drawn again. Nothing here comes from a seed, which would not shrink.
    """
    picks: list[int] = []

    def noted(options: int) -> int:
        picks.append(pick(options))
        return picks[-1]

    for _ in range(_MOST_DRAWS):
        picks.clear()
        specimen = subject.specimen(noted)
        if any(array.size for array in specimen.tensors.values()):
            # Last, so that a shrinker can take the size away and be left with the same model.
            is_large = large and pick(10) == _LARGE_PICK
            return stretched(subject, specimen, picks, pick) if is_large else specimen
        if not pick(_SEEDS):
            break
    return specimen


def damaged(
    what: fields.Schema | SourceLike | None = None,
    /,
    *,
    faults: Labels = None,
    format: str | None = None,
    allow_gaps: bool = False,
    **subset: Labels,
) -> st.SearchStrategy[Damaged]:
    """Models that each have one labelled fault, of the kinds in `faults`.

    `what` is a format's name, a schema, or a source of a real model (of `format`, if it cannot be recognised).
    The other keywords are those of `models` and `from_schema`.
    """
    if what is None:
        what, format = format or "", None
    subject = subject_of(what, Subset.of(subset), format, allow_gaps)
    kinds = fault_kinds(faults)
    real = None
    if not subject.drawn:  # read once, so that a fault copies only the file that it damages
        real = subject.specimen(Tape())
        real = real._replace(files=example_of(real).files)

    def make(pick: Pick, draw: st.DrawFn) -> Damaged:
        seed = pick(_SEEDS)  # first, so that the fault stays the same while the model shrinks
        return with_fault(subject, real or _specimen(subject, pick, large=False), Tape(seed), kinds) or reject()

    return _picked(make)
