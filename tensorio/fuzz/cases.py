"""An endless, reproducible series of valid and damaged models that gets to every field early, and smaller ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count, islice
from typing import NamedTuple

from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.fuzz.choices import LARGE, Drawing, Labels, Quantity, Stretch, Tape, labels_of
from tensorio.fuzz.damage import CUT, KINDS, Fault, Files, Sort
from tensorio.fuzz.subjects import FuzzSubject, Specimen

_FAULTS_PER_MODEL = 3
_CUT_EVERY = 6
_LARGE_TURNS = (1, 3)
"""Which of every five valid cases are large. That is one in ten of all cases."""
_SWEEPS = {"text": LARGE["text"][-1], "count": 65}
"""What several quantities at once are made. Sizes would multiply, and longer lists take too long to draw."""


class Recording(NamedTuple):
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
    labels: Mapping[str, list[str]]
    fault: Fault | None = None
    recording: Recording | None = None

    @property
    def files(self) -> Files:
        return self.fault.applied(self.original) if self.fault else self.original

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))


def case_of(name: str, specimen: Specimen, fault: Fault | None, recording: Recording | None) -> Case:
    return Case(name, specimen.files, specimen.tensors, specimen.labels, fault, recording)


def fault_kinds(faults: Labels) -> Collection[str]:
    """The kinds of fault that a user has asked for. `none` leaves only valid cases."""
    kinds = [kind for kind in labels_of("all" if faults is None else faults) if kind != "none"]
    if kinds == ["all"]:
        return KINDS
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise Error(f"there is no fault of the kind {unknown[0]!r}; there are {', '.join(KINDS)}")
    return kinds


def cases(subject: FuzzSubject, seed: int = 0, kinds: Collection[str] = KINDS) -> Iterator[Case]:
    """Every fourth case is valid. Each other has one fault, of a sort that has come up least so far.

    A real model is valid only once, and its series ends when no new fault turns up.
    """
    series = _drawn_cases(subject, seed, kinds) if subject.drawn else _cases_of_one_model(subject, seed, kinds)
    for number, case in enumerate(series):
        yield case._replace(name=f"{number:05}-{case.fault.kind if case.fault else 'valid'}")


class _FaultTurns:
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
        waited = (self.seen[sort] + 1) * (self._seen_kinds[sort[0]] + 1)
        return waited + (0 if is_due else (self._total + 1) ** 2)

    def note(self, fault: Fault) -> None:
        self.seen[fault.sort] += 1
        self._seen_kinds[fault.kind] += 1
        self._total += 1


def _drawn_cases(subject: FuzzSubject, seed: int, kinds: Collection[str]) -> Iterator[Case]:
    turns, swept, stretched = _FaultTurns(kinds), set[Quantity](), Counter[Quantity]()
    for turn in count():
        label = f"{seed}/{turn}"
        specimen = subject.specimen(tape := Tape(label))
        is_large = turn % 5 in _LARGE_TURNS if kinds else turn % 10 == _LARGE_TURNS[0]
        if is_large and specimen.quantities:
            stretch = _sweep(specimen, swept) or _next_stretch(specimen, stretched, Drawing(Tape(f"{label}/large")))
            yield case_of("", subject.specimen(again := Tape(label), stretch), None, Recording(again, stretch))
        else:
            yield case_of("", specimen, None, Recording(tape, None))
        # Drawing and tracing a model costs more than a run of most loaders, so one takes several faults.
        target = subject.target(specimen) if kinds else None
        for number in range(_FAULTS_PER_MODEL):
            fault_seed = f"{label}/fault/{number}"
            if target and (fault := subject.fault(target, Tape(fault_seed), turns)):
                turns.note(fault)
                yield case_of("", specimen, fault, Recording(tape, None, fault_seed))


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


def _cases_of_one_model(subject: FuzzSubject, seed: int, kinds: Collection[str]) -> Iterator[Case]:
    specimen, turns, made = subject.specimen(Tape()), _FaultTurns(kinds), set[Fault]()
    yield case_of("", specimen, None, None)
    target, repeats = subject.target(specimen), 0
    for number in count():
        fault = subject.fault(target, Tape(f"{seed}/{number}"), turns)
        if fault is None or repeats > 4 * len(turns.seen):
            return
        turns.note(fault)
        repeats = repeats + 1 if fault in made else 0
        if not repeats:
            made.add(fault)
            yield case_of("", specimen, fault, None)


# Shrinking edits the picks that a case was drawn from, which keeps the model valid


_EFFORT = 12_000
"""How many picks may be spent on drawing smaller cases. Counting those, not seconds, makes every run end alike."""
_LEAST_EFFORT = 40


def shrink(
    case: Case, subject: FuzzSubject, still_fails: Callable[[Case], bool], runs: int, go_on: Callable[[], bool]
) -> Case:
    """The smallest case found that `still_fails`, which is asked at most `runs` times and only about smaller ones."""
    effort, position, improved = _EFFORT, 0, False
    asked: set[tuple[bytes, ...]] = set()
    while case.recording and effort > 0 and runs and go_on():
        simpler = next(islice(_simpler(case.recording), position, None), None)
        if simpler is None:
            if not improved:
                break
            position, improved = 0, False
            continue
        smaller, spent = _redrawn(
            case, Recording(Tape(picks=simpler[0]), simpler[1], case.recording.fault_seed), subject
        )
        effort -= max(spent, _LEAST_EFFORT)
        if smaller and smaller.size < case.size and (files := tuple(map(bytes, smaller.files.values()))) not in asked:
            asked.add(files)
            runs -= 1
            if still_fails(smaller):
                if simpler[1] != case.recording.stretch:  # there may be another half to take away
                    position = 0
                case, improved = smaller, True
                continue
        position += 1
    return case


def _redrawn(case: Case, recording: Recording, subject: FuzzSubject) -> tuple[Case | None, int]:
    """The case with another model, if that is smaller and can take the same fault; and the picks it took."""
    try:
        specimen = subject.specimen(recording.tape, recording.stretch)
    except Error:
        return None, _EFFORT // 10
    if case.fault is None:
        return case_of(case.name, specimen, None, recording), specimen.effort
    if sum(map(len, specimen.files.values())) >= sum(map(len, case.original.values())):
        return None, specimen.effort
    sort = case.fault.sort
    fault = subject.fault(
        subject.target(specimen), Tape(recording.fault_seed), lambda other: 0 if other == sort else None
    )
    return fault and case_of(case.name, specimen, fault, recording), 2 * specimen.effort


def _simpler(recording: Recording) -> Iterator[tuple[list[int], Stretch | None]]:
    """What is large is made less so first, which also tells the size of a buffer that it overflows."""
    if stretch := recording.stretch:
        yield recording.tape.picks, None
        if half := len(stretch.quantities) // 2:
            for quantities in stretch.quantities[:half], stretch.quantities[half:]:
                yield recording.tape.picks, stretch._replace(quantities=quantities)
        for value in LARGE[stretch.kind]:
            if value < stretch.value:
                yield recording.tape.picks, stretch._replace(value=value)
        stretch = stretch._replace(instance=0)
    for picks in _simpler_picks(recording.tape):
        yield picks, stretch


def _simpler_picks(tape: Tape) -> Iterator[list[int]]:
    """The boldest edits first: everything after a point zeroed, list items removed, then blocks zeroed or removed."""
    picks = tape.picks
    for keep in range(8):
        if any(picks[len(picks) * keep // 8 :]):
            yield picks[: len(picks) * keep // 8]
    for at, start, stop in sorted(tape.items, key=lambda item: item[1] - item[2]):
        if at < start and picks[at]:
            yield [*picks[:at], picks[at] - 1, *picks[at + 1 : start], *picks[stop:]]
    size = len(picks)
    while size := size // 2:
        for start in reversed(range(0, len(picks), size)):
            if any(block := picks[start : start + size]):
                yield picks[:start] + [0] * len(block) + picks[start + size :]
                yield picks[:start] + picks[start + size :]
    for index, pick in enumerate(picks):
        if pick > 1:
            yield [*picks[:index], 1, *picks[index + 1 :]]
