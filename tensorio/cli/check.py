"""Find out why a model does not load, or why its output is garbage. Exits with 1 if there are findings.

examples:
  tensorio check model.json
  tensorio check model.onnx --float16
  tensorio check models/ --jobs 4 --json
"""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

from tensorio.cli import common, options
from tensorio.errors import MissingFileError, printable
from tensorio.model import counted
from tensorio.ops.checking import Report, check_all


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a model, a folder to search, or - for standard input")
    parser.add_argument("--float16", action="store_true", help="also report what float16 would overflow or flush")
    parser.add_argument("-j", "--jobs", type=int, default=1, metavar="N", help="check this many models at a time")
    parser.add_argument("--format", help="the models' format, if it is not recognised")
    options.add_format_options(parser, "ReadOptions")
    common.add_open_options(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    for path in args.paths:
        if path != "-" and not os.path.lexists(path):
            raise MissingFileError("no such file or folder", path)
    sources = [common.source(path).read() if path == "-" else path for path in args.paths]
    reports = []
    given = {"format": args.format, **options.format_options(args), **common.open_options(args)}
    for report in check_all(sources, float16=args.float16, jobs=args.jobs, **given):
        reports.append(report)
        if not args.json:
            _show(report)
    if args.json:
        common.print_json([{"ok": report.ok, **report._asdict()} for report in reports])
    elif len(reports) > 1:
        print(f"\n{sum(not report for report in reports):,} of {len(reports):,} with findings")
    return 0 if all(reports) else 1


def _show(report: Report) -> None:
    verdict = counted(len(report.findings), "finding") if report.findings else "ok"
    if report.format:
        print(f"{printable(report.source)}: {verdict} ({report.format}, {counted(report.tensors, 'tensor')})")
    else:
        print(f"{printable(report.source)}: {verdict if report.findings else 'not checked'}")
    for finding in report.findings:
        print(f"  {finding._replace(file=None) if finding.file == report.source else finding}")
    for note in report.notes:
        print(f"  note: {note}")
