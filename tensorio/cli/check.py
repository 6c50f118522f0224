"""Find out why a model does not load, or why its output is garbage. Exits with 1 if there are findings.

examples:
  tensorio check model.json
  tensorio check model.onnx --float16
  tensorio check . --jobs 4 --exclude 'old/*' --allow non-finite
"""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import nullcontext

from tensorio.cli import common, options
from tensorio.errors import Finding, MissingFileError, printable
from tensorio.files import places
from tensorio.model import counted
from tensorio.ops.checking import Report, Workload, check_all, planned, planned_for_changes
from tensorio.ops.opening import checkpoint_prefix_error

_PARTICULARS = re.compile(r"(?<!\w)'[^']*'|\([^)]*\)|\d[\d,]*")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a model, a folder to search, or - for standard input")
    parser.add_argument("--float16", action="store_true", help="also report what float16 would overflow or flush")
    parser.add_argument("-j", "--jobs", type=int, default=1, metavar="N", help="check this many models at a time")
    text = "leave out these paths, written as in a .gitignore; may be repeated"
    parser.add_argument("--exclude", action="append", default=[], metavar="PATTERN", help=text)
    text = "report findings of this kind as notes; may be repeated"
    parser.add_argument("--allow", action="append", default=[], metavar="KIND", help=text)
    text = "check the models that these files belong to, and leave other files alone"
    parser.add_argument("--changed", action="store_true", help=text)
    text = "list the sound models of a folder too, and each of many like findings"
    parser.add_argument("--all", action="store_true", help=text)
    parser.add_argument("--format", help="the models' format, if it is not recognised")
    common.add_open_options(parser)
    common.add_json(parser)
    options.add_format_options(parser, "ReadOptions")


def run(args: Namespace) -> int:
    named = [path for word in args.paths for path in common.expanded(word)]
    for path in named:
        if path != "-" and not places.is_url(path) and not os.path.lexists(path):
            raise checkpoint_prefix_error(path) or MissingFileError("no such file or folder", path)
    if args.changed:
        plan = planned_for_changes(named, args.exclude)
    else:
        plan = planned([common.source(path).read() if path == "-" else path for path in named], args.exclude)
    given = {"format": args.format, **options.format_options(args), **common.open_options(args)}
    reports, is_search = [], args.changed or any(map(places.is_folder, named))
    is_remote = args.jobs < 2 and any(map(places.is_url, named))
    with common.progress_bar("Fetching") if is_remote else nullcontext() as progress:
        for report in check_all(
            plan, float16=args.float16, jobs=args.jobs, allow=args.allow, progress=progress, **given
        ):
            reports.append(report)
            if not args.json and (report.findings or report.notes or args.all or not is_search):
                _show(report, args.all)
    if args.json:
        common.print_json([{"ok": report.ok, **report._asdict()} for report in reports])
    elif len(reports) != 1 or plan.ignored or plan.strangers or is_search:
        print(_summary(plan, reports))
    return 0 if all(reports) else 1


def _show(report: Report, in_full: bool) -> None:
    verdict = counted(len(report.findings), "finding") if report.findings else "ok"
    if report.format:
        print(f"{printable(report.source)}: {verdict} ({report.format}, {counted(report.tensors, 'tensor')})")
    else:
        print(f"{printable(report.source)}: {verdict if report.findings else 'not checked'}")
    for lead, findings in (("", report.findings), ("note: ", report.notes)):
        own = [finding._replace(file=None) if finding.file == report.source else finding for finding in findings]
        for entry in map(str, own) if in_full else _grouped(own):
            print(f"  {lead}{common.in_flags(entry)}")


def _grouped(findings: list[Finding]) -> Iterator[str]:
    """One entry for findings whose messages differ only in names and numbers."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, _PARTICULARS.sub("", finding.message)), []).append(finding)
    for first, *others in groups.values():
        if len(others) > 1:
            yield f"{first} ({len(others) + 1:,} like this; --all lists them)"
        else:
            yield from map(str, (first, *others))


def _summary(plan: Workload, reports: list[Report]) -> str:
    checked = len(plan.models) + sum(not report for report in plan.reports)
    unread = sum(len(report.notes) for report in plan.reports)
    skipped = [
        counted(plan.ignored, "ignored or excluded path"),
        f"{counted(unread, 'model')} of other formats",
        counted(plan.strangers, "other file"),
    ]
    failed = sum(not report for report in reports)
    return f"{counted(checked, 'model')} checked, {failed:,} with findings; skipped {', '.join(skipped)}"
