"""Run a loader on many cases, and boil what it gets wrong down to one small case per bug."""

from __future__ import annotations

import math
import os
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar, cast

from tensorio.adapter import registry
from tensorio.errors import Error, printable
from tensorio.files.source import PathLike, SourceLike
from tensorio.fuzz import corpus
from tensorio.fuzz.cases import Case, cases, fault_kinds, shrink
from tensorio.fuzz.choices import EVERYTHING, Labels, Subset, labels_by_axis
from tensorio.fuzz.damage import CUT, MISSING
from tensorio.fuzz.loader import (
    ACCEPTED,
    CRASH,
    HANG,
    OUTCOMES,
    REFUSED,
    WRONG,
    Failure,
    Function,
    Loader,
    LoaderCommand,
    ReadFunction,
    Sign,
)
from tensorio.fuzz.subjects import FormatSubject, FuzzSubject, names_a_path, subject_of
from tensorio.host import threads
from tensorio.schemas import fields

T = TypeVar("T")
R = TypeVar("R")

USUAL_COUNT = 1000
STDERR, COMMAND = "stderr.txt", "command.txt"
_SHRINK_RUNS, _SHRINK_RUNS_FOR_A_HANG = 60, 6
_BY_CHANCE = 0.01
_PER_LABEL = 2
"""A list of labels is the likelier cause if, for each further label, it spares more than this many loaded models."""
_SEARCH_SHARE = 0.8
"""Of a budget of time. The rest is for shrinking."""


class Bug(NamedTuple):
    """A finding: the failures that are taken to have one cause."""

    failure: Failure
    """That of the smallest case, and of a valid one if there is any."""
    seen: int
    signs: frozenset[Sign]
    labels: Sequence[str]
    """Those that all its cases have and some other case lacks, such as `storage=typed`, the likeliest cause first.

    The first may be a list, such as `dtype=int8,uint8`, of which each case has one.
    """
    known: bool = False

    @property
    def outcome(self) -> str:
        return self.failure.outcome

    @property
    def detail(self) -> str:
        return self.failure.detail

    @property
    def case(self) -> Case:
        return self.failure.case

    @property
    def flag(self) -> str:
        """What leaves its cases out, if they share a label."""
        return f"--without {self.labels[0]}" if self.labels else ""

    def __repr__(self) -> str:
        field = f" with {fault.kind} {fault.field}" if (fault := self.case.fault) else ""
        shared = f" (all have {', '.join(self.labels)}; {self.flag} leaves them out)" if self.labels else ""
        return printable(f"{self.outcome} in {self.case.name}{field}, seen {self.seen}: {self.detail}{shared}")


class Results(NamedTuple):
    cases: int
    """How many were run, not counting those of shrinking."""
    findings: list[Bug]
    """The most severe first."""
    folder: str | None
    """Where their cases are. `run` takes it in place of a format, to run them again."""
    records: list[corpus.Record]
    """The findings as `index.json` has them."""

    @property
    def ok(self) -> bool:
        return all(bug.known for bug in self.findings)


class Series(NamedTuple):
    cases: Iterator[Case]
    total: int | None
    format: str | None
    subject: FuzzSubject | None = None
    folder: str | None = None
    """Where saved cases lie. They have no `subject`."""


def series_of(
    what: fields.Schema | SourceLike,
    count: int | None,
    usual_count: int | None,
    seed: int = 0,
    *,
    faults: Labels = None,
    format: str | None = None,
    allow_gaps: bool = False,
    **keywords: Labels,
) -> Series:
    """The cases of a subject or of a saved folder. A `count` of None means all saved cases, or else `usual_count`."""
    subset = Subset.of(keywords)
    is_path = isinstance(what, os.PathLike) or (isinstance(what, str) and names_a_path(what))
    if is_path and (folder := corpus.saved_folder(os.fspath(cast(PathLike, what)))):
        if subset != EVERYTHING or faults:
            raise Error("saved cases are run as they are, so no subset applies to them")
        records = corpus.read_index(folder)[:count]
        name = registry.get(format).name if format else next((record.get("format") for record in records), None)
        return Series((corpus.saved_case(folder, record, name) for record in records), len(records), name, None, folder)
    subject, count = subject_of(what, subset, format, allow_gaps), count or usual_count
    kinds = fault_kinds("none" if faults is None and subset.ordinary else faults)
    name = subject.format.name if isinstance(subject, FormatSubject) else None
    return Series(islice(cases(subject, seed, kinds), count), count, name, subject)


def run(
    what: fields.Schema | SourceLike,
    reader: ReadFunction | str | Sequence[str],
    count: int | None = None,
    *,
    seconds: float | None = None,
    seed: int = 0,
    timeout: float = 10,
    jobs: int = threads.CORES,
    out: PathLike | None = None,
    overwrite: bool = False,
    known: PathLike | None = None,
    progress: Callable[[int, int], object] | None = None,
    **which: Any,
) -> Results:
    """Test a reader, as `tensorio fuzz --run` does. Each keyword is a flag of that command.

    `what` is a format's name, a schema, a model, or a folder of saved cases.
    `reader` is a command, or a function from a path to arrays by name, which refuses a file by raising an exception.
    `which` are the keywords of `damaged`.
    """
    if out:
        corpus.claim(out, overwrite)
    old = corpus.read_index(os.fspath(known)) if known else []
    with tempfile.TemporaryDirectory(prefix="tensorio-fuzz-", ignore_cleanup_errors=True) as scratch:
        loader = Function(reader, scratch, timeout) if callable(reader) else LoaderCommand(reader, scratch, timeout)
        campaign = _Campaign(loader, jobs, seconds or math.inf)
        series = series_of(what, count, None if seconds else USUAL_COUNT, seed, **which)
        # Known cases are run again, since saved line numbers would not survive an edit of the loader.
        present = campaign.failures(corpus.saved_case(os.fspath(known or ""), record, series.format) for record in old)
        known_signs = {sign for _, failure in present if failure for sign in failure.signs}
        bugs = campaign.finished(campaign.search(series, progress), series.subject)
    if series.folder and campaign.runs < (series.total or 0):
        raise Error(f"--seconds ran out after {campaign.runs} of the {series.total} saved cases")
    bugs = sorted((bug._replace(known=not known_signs.isdisjoint(bug.signs)) for bug in bugs), key=_severity)
    records = [_record_of(bug, loader, series.format) for bug in bugs]
    if not (out or series.folder or all(bug.known for bug in bugs)):
        out = tempfile.mkdtemp(prefix="tensorio-findings-")
    if out:
        for bug in bugs:
            _save(out, bug, loader)
        corpus.write_index(out, records)
    return Results(campaign.runs, bugs, os.fspath(out) if out else series.folder, records)


class _Campaign:
    """Runs a loader on `jobs` cases at a time, until `seconds` have passed."""

    def __init__(self, loader: Loader, jobs: int, seconds: float) -> None:
        self.loader = loader
        self.runs = 0
        """How many cases `search` has judged."""
        self._loaded = 0
        self._with_label: Counter[str] = Counter()
        self._loaded_with_label: Counter[str] = Counter()
        self._failed_labels: defaultdict[Sign, set[frozenset[str]]] = defaultdict(set)
        """The labels of each valid case that was refused or misread, under one sign of its failure."""
        self._jobs = jobs
        started = time.monotonic()
        self._search_until, self._shrink_until = started + _SEARCH_SHARE * seconds, started + seconds

    def failures(self, cases: Iterable[Case]) -> Iterator[tuple[Case, Failure | None]]:
        return self._map(lambda case: (case, self.loader.judge(case)), cases)

    def search(self, series: Series, progress: Callable[[int, int], object] | None) -> list[Bug]:
        groups = _Groups()
        in_time = takewhile(lambda _: not self.runs or time.monotonic() < self._search_until, series.cases)
        for case, failure in self.failures(in_time):
            self.runs += 1
            self._with_label.update(labels := _labels(case))
            if failure:
                groups.add(Bug(failure, 1, failure.signs, labels))
                if failure.outcome in (REFUSED, WRONG):
                    self._failed_labels[min(failure.signs)].add(frozenset(labels))
            elif not case.fault:
                self._loaded += 1
                self._loaded_with_label.update(labels)
            if progress:
                progress(self.runs, series.total or self.runs)
        return groups.bugs()

    def finished(self, bugs: Sequence[Bug], subject: FuzzSubject | None) -> list[Bug]:
        """The bugs shrunk, each with the full output of its case."""
        groups = _Groups()  # a smaller case may leave a stack that shows two bugs to be one
        for bug in self._map(partial(self._finished, subject), bugs):
            groups.add(bug)
        return [bug._replace(labels=self._telling(bug)) for bug in groups.bugs()]

    def _telling(self, bug: Bug) -> list[str]:
        """Those that set some cases apart. The fewer models with a label were loaded, the likelier it is a cause."""
        # Only a refusal or wrong values point to an unsupported form. Other findings may share a label by chance.
        chance = 1 if bug.outcome in (REFUSED, WRONG) else _BY_CHANCE
        some = [label for label in bug.labels if (self._with_label[label] / self.runs) ** bug.seen < chance]
        some.sort(key=lambda label: (self._loaded_with_label[label], self._with_label[label], label))
        if bug.outcome not in (REFUSED, WRONG):
            return some
        # A cause may have several labels, as "any float8" has. A long list fits by chance, so each label has a cost.
        best, lists = self._loaded_with_label[some[0]] if some else self._loaded, []
        for axis, labels in sorted(self._covering(bug).items()):
            cost = sum(self._loaded_with_label[f"{axis}={label}"] for label in labels) + _PER_LABEL * (len(labels) - 1)
            if len(labels) > 1 and cost < best:
                best, lists = cost, [f"{axis}={','.join(sorted(labels))}"]
        return lists + some

    def _covering(self, bug: Bug) -> dict[str, set[str]]:
        """For each axis that all its cases have: the label of each case that the fewest loaded models have."""
        cases = [
            labels_by_axis(sorted(labels, key=lambda label: (self._loaded_with_label[label], label)))
            for sign in bug.signs
            for labels in self._failed_labels.get(sign, ())
        ]
        axes = set(cases[0]).intersection(*cases) if cases else set()
        return {axis: {case[axis][0] for case in cases} for axis in axes}

    def _finished(self, subject: FuzzSubject | None, bug: Bug) -> Bug:
        first = best = bug.failure

        def is_same(failure: Failure | None) -> bool:
            return failure is not None and not failure.signs.isdisjoint(first.signs)

        def still_fails(case: Case) -> bool:
            nonlocal best
            if (failure := self.loader.judge(case)) and is_same(failure):
                best = failure
            return best is failure

        if subject:
            runs = _SHRINK_RUNS_FOR_A_HANG if first.outcome == HANG else _SHRINK_RUNS
            shrink(first.case, subject, still_fails, runs, lambda: time.monotonic() < self._shrink_until)
        # The search saves time by leaving names out of stacks, and by waiting less long for a hang.
        time_to_wait = time.monotonic() + self.loader.timeout < self._shrink_until
        if best.where or (best.outcome == HANG and time_to_wait):
            again = self.loader.judge(best.case, thorough=True)
            best = again if again and is_same(again) else first
        labels = [label for label in _labels(best.case) if label in bug.labels]
        return bug._replace(failure=best, signs=bug.signs | best.signs, labels=labels)

    def _map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order. Only a few items are made ahead, since there may be no end to them."""
        if isinstance(self.loader, Function):  # it may not be safe for threads
            yield from map(work, items)
            return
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
    """Joins failures that share a sign, directly or through others. Only the best of each group is kept."""

    def __init__(self) -> None:
        self._bugs: list[Bug] = []
        self._fatal_fields: dict[str, Sign] = {}
        """For each field whose damage has crashed or hung the loader, a sign of that bug."""

    def add(self, new: Bug) -> None:
        related = [new, *(bug for bug in self._bugs if not bug.signs.isdisjoint(new.signs))]
        self._bugs = [bug for bug in self._bugs if bug.signs.isdisjoint(new.signs)]
        best = min((bug.failure for bug in related), key=_preference)
        signs = new.signs.union(*(bug.signs for bug in related))
        labels = [label for label in new.labels if all(label in bug.labels for bug in related)]
        self._bugs.append(Bug(best, sum(bug.seen for bug in related), signs, labels))
        failure, fault = new.failure, new.failure.case.fault
        if failure.outcome in (CRASH, HANG) and fault and fault.kind not in (CUT, MISSING):
            self._fatal_fields.setdefault(fault.pattern, min(failure.signs))

    def bugs(self) -> list[Bug]:
        """A field that is not checked crashes the loader with some values, and is merely accepted with others."""
        kept = [bug for bug in self._bugs if bug.outcome != ACCEPTED]
        for bug in self._bugs:
            if bug.outcome != ACCEPTED:
                continue
            fatal = [self._fatal_fields.get(sign[2]) for sign in sorted(bug.signs) if sign[1] == "field"]
            index = next((at for at, other in enumerate(kept) if fatal and fatal[0] in other.signs), None)
            # A crash that valid files cause too says nothing about the field.
            if index is not None and all(fatal) and (crash := kept[index]).failure.case.fault:
                labels = [label for label in crash.labels if label in bug.labels]
                kept[index] = Bug(crash.failure, crash.seen + bug.seen, crash.signs | bug.signs, labels)
            else:
                kept.append(bug)
        return kept


def _preference(failure: Failure) -> tuple[bool, bool, int, str]:
    return failure.case.fault is not None, not failure.where, failure.case.size, failure.case.name


def _severity(bug: Bug) -> tuple[bool, int, bool, str]:
    return bug.known, OUTCOMES.index(bug.outcome), bug.case.fault is not None, bug.case.name


def _labels(case: Case) -> list[str]:
    return [f"{axis}={label}" for axis, labels in case.labels.items() for label in labels]


def _record_of(bug: Bug, loader: Loader, format: str | None) -> corpus.Record:
    found = {"outcome": bug.outcome, "seen": bug.seen, "where": bug.failure.where, "detail": bug.detail}
    more = {"labels": bug.labels, "flag": bug.flag, "known": bug.known, "command": loader.command}
    return found | more | corpus.record_of(bug.case, format)


def _save(folder: PathLike, bug: Bug, loader: Loader) -> None:
    """Write a bug's case, with what the loader said and the command that repeats it."""
    entry, own = corpus.write_case(folder, bug.case), os.path.join(folder, bug.case.name)
    notes = {STDERR: bug.failure.stderr.encode()}
    if isinstance(loader, LoaderCommand):
        notes[COMMAND] = os.fsencode(loader.shell_line(bug.case, entry, os.path.join(own, "values")) + "\n")
    corpus.write_files(own, notes)
