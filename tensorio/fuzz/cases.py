"""An endless, reproducible series of valid and damaged models that gets to every field early."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import NamedTuple

from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.fuzz.choices import LARGE, Drawing, Quantity, Stretch
from tensorio.fuzz.damage import CUT, KINDS, Fault, Files, Sort
from tensorio.fuzz.scope import Labels, labels_of
from tensorio.fuzz.subjects import Specimen, Subject
from tensorio.fuzz.tape import Tape

_FAULTS_PER_MODEL = 3
_CUT_EVERY = 6
_LARGE_TURNS = (1, 3)
"""Which of every five valid cases are large. That is one in ten of all cases."""
_SWEEPS = {"text": LARGE["text"][-1], "count": 65}
"""What several quantities at once are made. Sizes would multiply, and longer lists take too long to draw."""


class Recipe(NamedTuple):
    """How a case was drawn, for drawing simpler ones like it."""

    tape: Tape
    stretch: Stretch | None
    fault_seed: str = ""


class Case(NamedTuple):
    """A valid model, or one with a fault."""

    name: str
    original: Files
    tensors: Mapping[str, Array]
    """Those of the original."""
    tags: Mapping[str, list[str]]
    fault: Fault | None = None
    recipe: Recipe | None = None

    @property
    def files(self) -> Files:
        return self.fault.applied(self.original) if self.fault else self.original

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))


def case_of(name: str, specimen: Specimen, fault: Fault | None, recipe: Recipe | None) -> Case:
    large = {"large": [recipe.stretch.kind]} if recipe and recipe.stretch else {}
    return Case(name, specimen.files, specimen.tensors, {**specimen.tags, **large}, fault, recipe)


def fault_kinds(faults: Labels) -> Collection[str]:
    """The kinds of fault that a user has asked for. `none` leaves only valid cases."""
    kinds = KINDS if faults is None else [kind for kind in labels_of(faults) if kind != "none"]
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise Error(f"there is no fault of the kind {unknown[0]!r}; there are {', '.join(KINDS)}")
    return kinds


def cases(subject: Subject, seed: int = 0, kinds: Collection[str] = KINDS) -> Iterator[Case]:
    """Every fourth case is valid. Each other has one fault, of a sort that has come up least so far.

    A real model is valid only once, and its series ends when no new fault turns up.
    """
    series = _drawn_cases(subject, seed, kinds) if subject.drawn else _cases_of_one_model(subject, seed, kinds)
    for number, case in enumerate(series):
        yield case._replace(name=f"{number:05}-{case.fault.kind if case.fault else 'valid'}")


class _Rota:
    """Takes the sorts of fault in turn."""

    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = kinds
        self._total = 0
        self.seen: Counter[Sort] = Counter()
        self._seen_kinds: Counter[str] = Counter()

    def __call__(self, sort: Sort) -> int | None:
        if sort[0] not in self._kinds:
            return None
        # Every field can be cut, so cuts would crowd out the faults that find more bugs.
        is_due = (sort[0] == CUT) == (self._total % _CUT_EVERY == _CUT_EVERY - 1)
        # The kind counts too, or one that few fields can take would wait for all the others each time.
        turns = (self.seen[sort] + 1) * (self._seen_kinds[sort[0]] + 1)
        return turns + (0 if is_due else (self._total + 1) ** 2)

    def note(self, fault: Fault) -> None:
        self.seen[fault.sort] += 1
        self._seen_kinds[fault.kind] += 1
        self._total += 1


def _drawn_cases(subject: Subject, seed: int, kinds: Collection[str]) -> Iterator[Case]:
    rota, swept, stretched = _Rota(kinds), set[Quantity](), Counter[Quantity]()
    for turn in count():
        label = f"{seed}/{turn}"
        specimen = subject.specimen(tape := Tape(label))
        is_large = turn % 5 in _LARGE_TURNS if kinds else turn % 10 == _LARGE_TURNS[0]
        if is_large and specimen.quantities:
            stretch = _sweep(specimen, swept) or _next_stretch(specimen, stretched, Drawing(Tape(f"{label}/large")))
            yield case_of("", subject.specimen(again := Tape(label), stretch), None, Recipe(again, stretch))
        else:
            yield case_of("", specimen, None, Recipe(tape, None))
        # Drawing and tracing a model costs more than a run of most loaders, so one takes several faults.
        target = subject.target(specimen) if kinds else None
        for number in range(_FAULTS_PER_MODEL):
            fault_seed = f"{label}/fault/{number}"
            if target and (fault := subject.fault(target, Tape(fault_seed), rota)):
                rota.note(fault)
                yield case_of("", specimen, fault, Recipe(tape, None, fault_seed))


def _sweep(specimen: Specimen, swept: set[Quantity]) -> Stretch | None:
    """All the names, or all the lists, that have not been large yet. One by one, they take hundreds of cases."""
    for kind, value in _SWEEPS.items():
        new = tuple(quantity for quantity in specimen.quantities if quantity.kind == kind and quantity not in swept)
        if len(new) > 1:
            swept.update(new)
            return Stretch(new, 0, value)
    return None


def _next_stretch(specimen: Specimen, stretched: Counter[Quantity], draw: Drawing) -> Stretch:
    """Of the quantity that has been large least often. Its first value is the greatest, which overflows the most."""
    fewest = min(stretched[quantity] for quantity in specimen.quantities)
    due = [quantity for quantity in specimen.quantities if stretched[quantity] == fewest]
    # What a model has many of, such as the names of layers, is what a loader is likeliest to keep.
    quantity = draw.choice([quantity for quantity in due for _ in range(specimen.quantities[quantity])])
    stretched[quantity] += 1
    values = LARGE[quantity.kind]
    return Stretch((quantity,), draw.pick(specimen.quantities[quantity]), draw.choice(values) if fewest else values[-1])


def _cases_of_one_model(subject: Subject, seed: int, kinds: Collection[str]) -> Iterator[Case]:
    specimen, rota, made = subject.specimen(Tape()), _Rota(kinds), set[Fault]()
    yield case_of("", specimen, None, None)
    target, repeats = subject.target(specimen), 0
    for number in count():
        fault = subject.fault(target, Tape(f"{seed}/{number}"), rota)
        if fault is None or repeats > 4 * len(rota.seen):
            return
        rota.note(fault)
        repeats = repeats + 1 if fault in made else 0
        if not repeats:
            made.add(fault)
            yield case_of("", specimen, fault, None)
