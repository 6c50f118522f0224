"""`check`: why a model does not load, or why its output is garbage."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tensorio.adapter import read_back, registry
from tensorio.adapter.options import Patterns
from tensorio.errors import Error, Finding, FormatError, Note
from tensorio.files import paths, places
from tensorio.files.local import Access
from tensorio.files.saving import Progress
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.model import Model
from tensorio.ops import hollow, ignoring, renaming, scanning
from tensorio.ops.diagnosis.advice import ADVICE
from tensorio.ops.diagnosis.causes import Diagnosis
from tensorio.ops.finding import SearchResult
from tensorio.ops.opening import checkpoint_prefix_error, opened, opener_for

REPAIRABLE = "`tensorio repair` can fix this"
KINDS = {*ADVICE, "byte-order", "changed", "dangling-edge", "interrupted-save", "runtime-rule", "shard-size"}
KINDS |= {"undecodable", "unknown-layer", "unreadable", "unsupported-format", "unsupported-version", "wrong-count"}
KINDS |= {"custom-operator", "limit", "not-checked", "not-decoded", "pickle-imports", "repeated-weights"}
KINDS |= {"stale-copy", "unity-layout", "wrapper-prefix"}
"""The kinds of the findings and notes of the built-in formats."""
_LEVELS_UP = 2


class Report(NamedTuple):
    """What `check` found. True if `ok`."""

    source: str
    format: str | None
    findings: list[Finding]
    notes: list[Finding]
    """What is no fault: a tensor that we cannot decode, another format's file in a folder, a kind that was allowed."""
    tensors: int = 0

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


class Workload(NamedTuple):
    """What there is to check."""

    models: list[SourceLike]
    reports: list[Report]
    """What a search had to say of a folder, besides its models."""
    ignored: int
    strangers: int


def check(
    source: SourceLike | Model,
    *,
    float16: bool = False,
    jobs: int = 1,
    exclude: Patterns = (),
    allow: Patterns = (),
    **options: Any,
) -> Report:
    """Open a model and read all its values. Bad input is reported, not raised.

    float16: also report the values that converting to float16 would turn into infinity or zero.
    jobs: for a folder, which gives one report on all models below it, the number of processes.
    exclude: for a folder, patterns of paths to leave out, as in a `.gitignore`.
    allow: kinds of findings to report as notes.
    options: those of `open`; and `progress`, which for a URL is called with the bytes fetched and the bytes in all.
    """
    if isinstance(source, Model) or not places.is_folder(source, options.get("storage_options")):
        return _allowing(_known_kinds(allow, options), _check_one(source, float16, **options))
    plan = planned([source], exclude, options.get("storage_options"))
    reports = list(check_all(plan, float16=float16, jobs=jobs, allow=allow, **options))
    formats = {report.format for report in reports if report.format}
    return Report(
        paths.shown(os.fspath(source)),
        formats.pop() if len(formats) == 1 else None,
        [finding for report in reports for finding in report.findings],
        [note for report in reports for note in report.notes],
        sum(report.tensors for report in reports),
    )


def planned(
    sources: Iterable[SourceLike], exclude: Patterns = (), storage_options: Mapping[str, Any] | None = None
) -> Workload:
    """The models among files and below folders. A file that belongs to another of them is checked with that one."""
    patterns, access = _listed(exclude), Access(storage_options=storage_options)
    excluded = ignoring.excluding(patterns, os.curdir)
    models: list[SourceLike] = []
    named: list[str] = []
    reports, ignored, strangers = [], 0, 0
    for source in sources:
        if places.is_folder(source, storage_options):
            survey = SearchResult(access)
            survey.add_tree(os.fspath(source), patterns)
            models += survey.models
            reports += _reports_on(survey, paths.shown(os.fspath(source)))
            ignored, strangers = ignored + survey.ignored, strangers + survey.strangers
        elif not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
            models.append(source)
        elif ignoring.ignores(excluded, os.fspath(source), is_folder=False):
            ignored += 1
        else:
            named.append(os.fspath(source))
    if len(named) > 1:
        survey = SearchResult(access)
        survey.add_files(dict.fromkeys(named), named=True)
        named = [*survey.models, *(finding.file or "" for finding in (*survey.findings, *survey.unread))]
    return Workload([*named, *models], reports, ignored, strangers)


def planned_for_changes(files: Iterable[str], exclude: Patterns = ()) -> Workload:
    """The models that any of these files belongs to, as a hook before a commit needs. Other files are left alone."""
    excluded = ignoring.excluding(_listed(exclude), os.curdir)
    changed = [path for path in files if not ignoring.ignores(excluded, path, is_folder=False)]
    survey, unused = SearchResult(), set(map(os.path.abspath, changed))
    for folder in sorted({folder for path in changed for folder in _folders_above(path)}, key=os.path.abspath):
        with suppress(PermissionError):
            survey.add_files(places.listing(folder)[0])
    wanted, plan = frozenset(unused), Workload([], [], 0, 0)
    for entry, own in survey.models.items():
        if touched := wanted.intersection(map(os.path.abspath, own)):
            plan.models.append(entry)
            unused -= touched
    for finding in survey.findings:
        if os.path.abspath(finding.file or "") in wanted:
            plan.reports.append(Report(finding.file or "", None, [finding], []))
    return plan._replace(strangers=len(unused) - len(plan.reports))


def _folders_above(path: str) -> Iterator[str]:
    """Where the entry of a file's model may lie: up to the top of its repository, or else a few folders up."""
    folder = os.path.normpath(os.path.dirname(path))
    top = ignoring.repository_of(os.path.abspath(folder))
    steps = _LEVELS_UP if top is None else len(Path(os.path.abspath(folder)).relative_to(top).parts)
    for _ in range(steps + 1):
        yield folder
        folder = os.path.normpath(os.path.join(folder, os.pardir))


def _reports_on(survey: SearchResult, top: str) -> list[Report]:
    reports = [Report(finding.file or top, None, [finding], []) for finding in survey.findings]
    if survey.models and survey.unread:
        reports.append(Report(top, None, [], survey.unread))
    elif survey.unread:  # with nothing else to check, passing would vouch for what was never read
        reports.append(Report(top, None, survey.unread, []))
    elif not (survey.models or reports):
        skipped = ", apart from what was skipped; name such a file or folder to check it" if survey.ignored else ""
        reports.append(Report(top, None, [Finding("missing-file", f"the folder holds no model{skipped}", top)], []))
    return reports


def check_all(
    plan: Workload, *, float16: bool = False, jobs: int = 1, allow: Patterns = (), **options: Any
) -> Iterator[Report]:
    """A report for each model, in order, and then the plan's own."""
    work, allowing = partial(_check_one, float16=float16, **options), partial(_allowing, _known_kinds(allow, options))
    if jobs < 2 or len(plan.models) < 2:
        yield from map(allowing, map(work, plan.models))
    else:
        from concurrent.futures import ProcessPoolExecutor

        with ProcessPoolExecutor(min(jobs, len(plan.models))) as pool:
            yield from map(allowing, pool.map(work, plan.models, chunksize=min(len(plan.models) // (4 * jobs) + 1, 16)))
    yield from map(allowing, plan.reports)


def _listed(patterns: Patterns | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def _known_kinds(allow: Patterns, options: Mapping[str, Any]) -> list[str]:
    """A misspelt kind would allow nothing, and not say so. Only a plugin may have kinds that we do not know."""
    kinds = _listed(allow)
    unknown = [kind for kind in kinds if kind not in KINDS]
    if unknown and ":" not in (options.get("format") or "") and registry.names() == registry.built_in():
        raise Error(f"no finding has the kind {unknown[0]!r}; the kinds are {', '.join(sorted(KINDS))}")
    return kinds


def _allowing(allowed: Collection[str], report: Report) -> Report:
    findings = [finding for finding in report.findings if finding.kind not in allowed]
    return report._replace(findings=findings, notes=report.notes + [f for f in report.findings if f.kind in allowed])


def _check_one(
    source: SourceLike | Model,
    float16: bool,
    *,
    progress: Progress | None = None,
    format: str | None = None,
    strict: bool = True,
    root: PathLike | None = None,
    in_memory: bool = False,
    mmap: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    if isinstance(source, Model):
        read_back.require_container_edits(source.binding.parsed)
        return _report_on(source, float16, progress)
    try:
        files = Source(source, root, Access(in_memory, mmap, storage_options))
    except FormatError as error:
        error = (error.kind == "missing-file" and checkpoint_prefix_error(source)) or error
        return Report(error.file or "", None, [scanning.finding_of(error)], [])
    opener = opener_for(format, options)
    try:
        try:
            report = _report_on(opened(files, opener, strict), float16, progress)
        except FormatError as error:
            faults = [error, *Diagnosis(files, opener).other_faults(error)]
            report = Report(files.label(files.entry), format, list(map(scanning.finding_of, faults)), [])
        if report.findings:
            from tensorio.ops.repairing import can_repair

            if can_repair(files, opener, report.findings):
                report.findings[:] = [f._replace(message=f"{f.message}. {REPAIRABLE}") for f in report.findings]
        return report
    finally:
        files.close()


def _report_on(model: Model, float16: bool, progress: Progress | None) -> Report:
    if model.header_only:
        raise Error("a model opened for its header only has no values to check")
    report = Report(model.binding.source.label(model.files[0]), model.format, [], [], len(model))
    # Such a file is sound, but was probably renamed in the hope of converting it.
    suffix, named = registry.suffix_of(model.files[0]), registry.by_suffix(model.files[0])
    if named and model.format not in named and suffix and suffix not in registry.VAGUE_SUFFIXES:
        message = f"is named as {named[0]}, but its content is {model.format}; only a loader of that will take it"
        report.notes.append(Note("runtime-rule", message, report.source))
    if model.binding.parsed.weights_only:
        report.notes.extend(renaming.wrapper_notes(model.binding.parsed, report.source))
    for finding in (*hollow.findings(model), *scanning.findings(model, float16, progress)):
        (report.notes if isinstance(finding, Note) else report.findings).append(finding)
    # A file that has changed fails for each of its tensors, and that is one fault.
    changed = [finding for finding in report.findings if finding.kind in ("changed", "unreadable")]
    return report._replace(findings=changed[:1]) if changed else report
