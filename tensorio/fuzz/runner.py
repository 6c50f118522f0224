"""Run a loader on many cases, and boil what it gets wrong down to one small case per bug."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from typing import NamedTuple, TypeVar

from tensorio.fuzz import corpus
from tensorio.fuzz.cases import Case
from tensorio.fuzz.damage import CUT, MISSING
from tensorio.fuzz.loader import ACCEPTED, CRASH, HANG, OUTCOMES, Loader, Sign, Verdict
from tensorio.fuzz.shrinking import shrink
from tensorio.fuzz.subjects import Subject

T = TypeVar("T")
R = TypeVar("R")

STDERR, COMMAND = "stderr.txt", "command.txt"
_SHRINK_RUNS, _SHRINK_RUNS_FOR_A_HANG = 60, 6
_SEARCH_SHARE = 0.8
"""Of a budget of time. The rest is for shrinking."""


class Bug(NamedTuple):
    """Verdicts that are taken to have one cause."""

    verdict: Verdict
    """That of the smallest case, and of a valid one if there is any."""
    seen: int
    signs: frozenset[Sign]
    known: bool = False


class Campaign:
    """Runs a loader on `jobs` cases at a time, until `seconds` have passed."""

    def __init__(self, loader: Loader, jobs: int, seconds: float = float("inf")) -> None:
        self.loader = loader
        self.runs = 0
        """How many cases `search` has judged."""
        self._jobs = jobs
        started = time.monotonic()
        self._search_until, self._shrink_until = started + _SEARCH_SHARE * seconds, started + seconds

    def verdicts(self, cases: Iterable[Case]) -> Iterator[Verdict | None]:
        """One for each case, in order."""
        return self._map(self.loader.judge, cases)

    def search(self, cases: Iterable[Case], progress: Callable[[int], object] | None = None) -> list[Bug]:
        groups = _Groups()
        in_time = takewhile(lambda pair: not pair[0] or time.monotonic() < self._search_until, enumerate(cases))
        for verdict in self.verdicts(case for _, case in in_time):
            self.runs += 1
            if verdict:
                groups.add(Bug(verdict, 1, verdict.signs))
            if progress:
                progress(self.runs)
        return groups.bugs()

    def finished(self, bugs: Sequence[Bug], subject: Subject | None) -> list[Bug]:
        """The bugs shrunk, each with the full output of its case."""
        groups = _Groups()  # a smaller case may leave a stack that shows two bugs to be one
        for bug in self._map(partial(self._finished, subject), bugs):
            groups.add(bug)
        return groups.bugs()

    def _finished(self, subject: Subject | None, bug: Bug) -> Bug:
        first = best = bug.verdict

        def is_same(verdict: Verdict | None) -> bool:
            return verdict is not None and not verdict.signs.isdisjoint(first.signs)

        def still_fails(case: Case) -> bool:
            nonlocal best
            if (verdict := self.loader.judge(case)) and is_same(verdict):
                best = verdict
            return best is verdict

        if subject:
            runs = _SHRINK_RUNS_FOR_A_HANG if first.outcome == HANG else _SHRINK_RUNS
            shrink(first.case, subject, still_fails, runs, lambda: time.monotonic() < self._shrink_until)
        # The search saves time by leaving names out of stacks, and by waiting less long for a hang.
        time_to_wait = time.monotonic() + self.loader.timeout < self._shrink_until
        if best.where or (best.outcome == HANG and time_to_wait):
            again = self.loader.judge(best.case, thorough=True)
            best = again if again and is_same(again) else first
        return bug._replace(verdict=best, signs=bug.signs | best.signs)

    def _map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order. Only a few items are made ahead, since there may be no end to them."""
        pending: deque[Future[R]] = deque()
        pool = ThreadPoolExecutor(self._jobs)
        try:
            for item in items:
                pending.append(pool.submit(work, item))
                while pending and (pending[0].done() or len(pending) > 4 * self._jobs):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BaseException:
            self.loader.interrupt()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


class _Groups:
    """Joins verdicts that share a sign, directly or through others. Only the best of each group is kept."""

    def __init__(self) -> None:
        self._bugs: list[Bug] = []
        self._fatal_fields: dict[str, Sign] = {}
        """For each field whose damage has crashed or hung the loader, a sign of that bug."""

    def add(self, new: Bug) -> None:
        related = [new, *(bug for bug in self._bugs if not bug.signs.isdisjoint(new.signs))]
        self._bugs = [bug for bug in self._bugs if bug.signs.isdisjoint(new.signs)]
        best = min((bug.verdict for bug in related), key=_preference)
        signs = new.signs.union(*(bug.signs for bug in related))
        self._bugs.append(Bug(best, sum(bug.seen for bug in related), signs))
        verdict, fault = new.verdict, new.verdict.case.fault
        if verdict.outcome in (CRASH, HANG) and fault and fault.kind not in (CUT, MISSING):
            self._fatal_fields.setdefault(fault.pattern, min(verdict.signs))

    def bugs(self) -> list[Bug]:
        """A field that is not checked crashes the loader with some values, and is merely accepted with others."""
        kept = [bug for bug in self._bugs if bug.verdict.outcome != ACCEPTED]
        for bug in self._bugs:
            if bug.verdict.outcome != ACCEPTED:
                continue
            fatal = [self._fatal_fields.get(sign[2]) for sign in sorted(bug.signs) if sign[1] == "field"]
            index = next((at for at, other in enumerate(kept) if fatal and fatal[0] in other.signs), None)
            # A crash that valid files cause too says nothing about the field.
            if index is not None and all(fatal) and (crash := kept[index]).verdict.case.fault:
                kept[index] = crash._replace(seen=crash.seen + bug.seen, signs=crash.signs | bug.signs)
            else:
                kept.append(bug)
        return kept


def _preference(verdict: Verdict) -> tuple[bool, bool, int, str]:
    return verdict.case.fault is not None, not verdict.where, verdict.case.size, verdict.case.name


def _gravity(bug: Bug) -> tuple[bool, int, bool, str]:
    case = bug.verdict.case
    return bug.known, OUTCOMES.index(bug.verdict.outcome), case.fault is not None, case.name


def ranked(bugs: Iterable[Bug], known: Iterable[Verdict | None]) -> list[Bug]:
    """The bugs, marked if they are known, the gravest first.

    `known` are the loader's present verdicts on old findings, since saved line numbers would not survive an edit.
    """
    signs = {sign for verdict in known if verdict for sign in verdict.signs}
    return sorted((bug._replace(known=not signs.isdisjoint(bug.signs)) for bug in bugs), key=_gravity)


def record_of(bug: Bug, loader: Loader, format: str | None) -> corpus.Record:
    verdict = bug.verdict
    found = {"outcome": verdict.outcome, "seen": bug.seen, "where": verdict.where, "detail": verdict.detail}
    return found | {"known": bug.known, "command": loader.command} | corpus.record_of(verdict.case, format)


def save(folder: str, bugs: Sequence[Bug], loader: Loader, format: str | None) -> None:
    """Write each bug's case, with what the loader said and the command that repeats it, and an index."""
    for bug in bugs:
        entry, own = corpus.write_case(folder, bug.verdict.case), os.path.join(folder, bug.verdict.case.name)
        command = loader.shell_line(bug.verdict.case, entry, os.path.join(own, "values")) + "\n"
        corpus.write_files(own, {STDERR: bug.verdict.stderr.encode(), COMMAND: os.fsencode(command)})
    corpus.write_index(folder, [record_of(bug, loader, format) for bug in bugs])
