"""Making a failing case smaller by editing the picks that it was drawn from, which keeps the model valid."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from tensorio.fuzz.corpus import Case
from tensorio.fuzz.damage import Subject
from tensorio.fuzz.tape import Tape

_TRIES = 500


def shrink(case: Case, subject: Subject, still_fails: Callable[[Case], bool], runs: int) -> Case:
    """The smallest case found that `still_fails`, which is asked at most `runs` times and only about smaller ones."""
    tries, position, asked = _TRIES, 0, set()
    improved = False
    while tries and runs:
        picks = next(islice(_simpler(case.tape), position, None), None)
        if picks is None:
            if not improved:
                break
            position, improved = 0, False
            continue
        tries -= 1
        smaller = _redrawn(case, picks, subject)
        if smaller and smaller.size < case.size and (files := tuple(smaller.files.values())) not in asked:
            asked.add(files)
            runs -= 1
            if still_fails(smaller):
                case, improved = smaller, True
                continue
        position += 1
    return case


def _redrawn(case: Case, picks: list[int], subject: Subject) -> Case | None:
    """The case with another example, if that has a place for the same fault."""
    example, fault = subject.example(tape := Tape(picks=picks)), case.fault and case.fault.fault
    damaged = fault and subject.damaged(example, Tape(case.seed), lambda other: 0 if other == fault else None)
    return None if fault and not damaged else case._replace(example=example, fault=damaged or None, tape=tape)


def _simpler(tape: Tape) -> Iterator[list[int]]:
    """The boldest edits first: everything after a point zeroed, list items removed, then blocks zeroed or removed."""
    picks = tape.picks
    for keep in range(8):
        if any(picks[len(picks) * keep // 8 :]):
            yield picks[: len(picks) * keep // 8]
    for count, start, stop in sorted(tape.items, key=lambda item: item[1] - item[2]):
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
