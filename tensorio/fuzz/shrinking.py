"""Making a failing case smaller by editing the picks that it was drawn from, which keeps the model valid."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from tensorio.errors import Error
from tensorio.fuzz.cases import Case, Recipe, case_of
from tensorio.fuzz.choices import LARGE, Stretch
from tensorio.fuzz.subjects import Subject
from tensorio.fuzz.tape import Tape

_EFFORT = 12_000
"""How many picks may be spent on drawing smaller cases. Counting those, not seconds, makes every run end alike."""
_LEAST_EFFORT = 40


def shrink(
    case: Case, subject: Subject, still_fails: Callable[[Case], bool], runs: int, go_on: Callable[[], bool]
) -> Case:
    """The smallest case found that `still_fails`, which is asked at most `runs` times and only about smaller ones."""
    effort, position, improved = _EFFORT, 0, False
    asked: set[tuple[bytes, ...]] = set()
    while case.recipe and effort > 0 and runs and go_on():
        simpler = next(islice(_simpler(case.recipe), position, None), None)
        if simpler is None:
            if not improved:
                break
            position, improved = 0, False
            continue
        smaller, spent = _redrawn(case, Recipe(Tape(picks=simpler[0]), simpler[1], case.recipe.fault_seed), subject)
        effort -= max(spent, _LEAST_EFFORT)
        if smaller and smaller.size < case.size and (files := tuple(map(bytes, smaller.files.values()))) not in asked:
            asked.add(files)
            runs -= 1
            if still_fails(smaller):
                if simpler[1] != case.recipe.stretch:  # there may be another half to take away
                    position = 0
                case, improved = smaller, True
                continue
        position += 1
    return case


def _redrawn(case: Case, recipe: Recipe, subject: Subject) -> tuple[Case | None, int]:
    """The case with another model, if that is smaller and has a place for the same fault; and the picks it took."""
    try:
        specimen = subject.specimen(recipe.tape, recipe.stretch)
    except Error:
        return None, _EFFORT // 10
    if case.fault is None:
        return case_of(case.name, specimen, None, recipe), specimen.effort
    if sum(map(len, specimen.files.values())) >= sum(map(len, case.original.values())):
        return None, specimen.effort
    sort = case.fault.sort
    fault = subject.fault(subject.target(specimen), Tape(recipe.fault_seed), lambda other: 0 if other == sort else None)
    return fault and case_of(case.name, specimen, fault, recipe), 2 * specimen.effort


def _simpler(recipe: Recipe) -> Iterator[tuple[list[int], Stretch | None]]:
    """What is large is made less so first, which also tells the size of a buffer that it overflows."""
    if stretch := recipe.stretch:
        yield recipe.tape.picks, None
        if half := len(stretch.quantities) // 2:
            for quantities in stretch.quantities[:half], stretch.quantities[half:]:
                yield recipe.tape.picks, stretch._replace(quantities=quantities)
        for value in LARGE[stretch.kind]:
            if value < stretch.value:
                yield recipe.tape.picks, stretch._replace(value=value)
        stretch = stretch._replace(instance=0)
    for picks in _simpler_picks(recipe.tape):
        yield picks, stretch


def _simpler_picks(tape: Tape) -> Iterator[list[int]]:
    """The boldest edits first: everything after a point zeroed, list items removed, then blocks zeroed or removed."""
    picks = tape.picks
    for keep in range(8):
        if any(picks[len(picks) * keep // 8 :]):
            yield picks[: len(picks) * keep // 8]
    for count, start, stop in sorted(tape.items, key=lambda item: item[1] - item[2]):
        if count < start and picks[count]:
            yield [*picks[:count], picks[count] - 1, *picks[count + 1 : start], *picks[stop:]]
    size = len(picks)
    while size := size // 2:
        for start in reversed(range(0, len(picks), size)):
            if any(block := picks[start : start + size]):
                yield picks[:start] + [0] * len(block) + picks[start + size :]
                yield picks[:start] + picks[start + size :]
    for index, pick in enumerate(picks):
        if pick > 1:
            yield [*picks[:index], 1, *picks[index + 1 :]]
