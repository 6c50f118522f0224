"""Make valid and damaged files of a format, a model or your own schema, and test a loader with them.

examples:
  tensorio fuzz barracuda --run './my_loader {}' --out findings
  tensorio fuzz findings --run './my_loader {}'
  tensorio fuzz safetensors --run './my_loader {} {out}' --dtype float32,float16 --known findings --seconds 60
  tensorio fuzz model.nn --run './my_loader {}'
  tensorio fuzz ncnn --out corpus --count 500 --seed 1
  tensorio fuzz my_module:File --out corpus
"""

from __future__ import annotations

import math
import os
import time
from argparse import ArgumentParser, Namespace
from itertools import takewhile
from typing import Any

from tensorio.cli import common
from tensorio.errors import Error, printable
from tensorio.fuzz import corpus, runner
from tensorio.fuzz.choices import labels_by_axis
from tensorio.fuzz.damage import KINDS
from tensorio.host import threads
from tensorio.model import counted

_WRITTEN, _RUN = 400, runner.USUAL_COUNT
"""How many cases there are by default."""


def arguments(parser: ArgumentParser) -> None:
    what = "a format's name, module:name for a schema or a plugin, a model, or a folder that --out wrote"
    parser.add_argument("what", metavar="FORMAT|MODEL|FINDINGS", help=what)
    parser.add_argument("--out", metavar="DIR", help="where the cases go; with --run, only the findings")
    loader = "the loader, run without a shell; {} is the file, and {out} a path where it writes the values"
    parser.add_argument("--run", dest="loader", metavar="COMMAND", help=loader)
    parser.add_argument("--known", metavar="DIR", help="earlier findings; fail only on others")
    parser.add_argument("--count", type=int, help=f"how many cases (default: {_RUN} with --run, else {_WRITTEN})")
    parser.add_argument("--seconds", type=float, help="go on for this long, or until --count is reached")
    parser.add_argument("--jobs", type=int, default=threads.CORES, metavar="N", help="runs at a time (default: cores)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same cases (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=10, metavar="SECONDS", help="per run (default: %(default)s)")
    parser.add_argument("--format", help="the format of the model or the saved cases: a name, or module:Class")
    parser.add_argument("--allow-gaps", action="store_true", help="leave out what cannot be generated of a schema")
    common.add_force(parser)
    common.add_json(parser)

    subset = parser.add_argument_group("which cases", "A list is comma-separated.")
    for flag, text in [
        ("--dtype", "only these dtypes, such as float32,int8"),
        ("--version", "only these versions of the format"),
        ("--entry", "only entry files with these endings, such as .param"),
        ("--faults", f"only these faults: {', '.join(KINDS)}, all, or none"),
    ]:
        subset.add_argument(flag, metavar="LIST", type=_split, action="extend", help=text)
    only = "narrow any other axis of `variant` in index.json"
    subset.add_argument("--only", metavar="AXIS=LIST", action="append", default=[], help=only)
    subset.add_argument("--without", metavar="AXIS=LIST", action="append", help="leave out these labels of an axis")
    subset.add_argument("--ordinary", action="store_true", help="only what the reference writer makes by default")
    subset.add_argument("--ascii", action="store_true", help="only ASCII names")
    subset.add_argument("--runnable", action="store_true", help="only graphs that the format's runtime executes")
    subset.add_argument("--unusual", action="store_true", help="include legal forms that the reference refuses")


def _split(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def run(args: Namespace) -> int:
    numbers = [args.count, args.seconds, args.jobs, args.timeout]
    if not all(number is None or 0 < number < math.inf for number in numbers):
        raise Error("--count, --seconds, --jobs and --timeout must be positive numbers")
    if args.loader is None and (args.out is None or args.known):
        raise Error("give --out to write cases, or --run to test a loader with them; --known needs --run")
    if args.loader is not None:
        return _test_loader(args)
    corpus.claim(args.out, args.force)
    usual_count, deadline = None if args.seconds else _WRITTEN, time.monotonic() + (args.seconds or math.inf)
    series = runner.series_of(common.source(args.what), args.count, usual_count, **_which_cases(args))
    if series.folder:
        raise Error(f"{args.what!r} holds saved cases; give --run to test a loader with them")
    in_time = takewhile(lambda _: time.monotonic() < deadline, series.cases)
    records = corpus.write_corpus(args.out, in_time, series.format)
    if args.json:
        common.print_json(records)
    else:
        print(f"Wrote {counted(len(records), 'case')}. {os.path.join(args.out, corpus.INDEX)} says what to expect.")
    return 0


def _which_cases(args: Namespace) -> dict[str, Any]:
    names = "seed", "format", "allow_gaps", "faults", "without", "unusual", "ordinary", "runnable", "ascii"
    axes = labels_by_axis(args.only)
    if flags := axes.keys() & vars(args).keys() - {"dtype", "version", "entry"}:
        raise Error(f"{min(flags)!r} is no axis of variants")
    for axis in "dtype", "version", "entry":
        if labels := getattr(args, axis):
            axes.setdefault(axis, []).extend(labels)
    return axes | {name: getattr(args, name) for name in names}


def _test_loader(args: Namespace) -> int:
    options = {name: getattr(args, name) for name in ("count", "seconds", "timeout", "jobs", "out", "known")}
    options |= _which_cases(args)
    with common.progress_bar("Running", of_bytes=False) as progress:
        results = runner.run(common.source(args.what), args.loader, overwrite=args.force, progress=progress, **options)
    if args.json:
        common.print_json({"cases": results.cases, "folder": results.folder, "findings": results.records})
    else:
        _print(results)
    return int(not results.ok)


def _print(results: runner.Results) -> None:
    new = [bug for bug in results.findings if not bug.known]
    known = len(results.findings) - len(new)
    summary = f"{counted(results.cases, 'case')}, {counted(len(new), 'finding')}"
    summary += f" besides {known} known" if known else ""
    print(f"{summary}, in {results.folder}\n" if new else summary)
    if new:
        columns = ["outcome", "where", "seen", "bytes", "file", "damaged field", "detail"]
        common.print_table(columns, list(map(_row, new)), right=["seen", "bytes"])
    for bug in new:
        if bug.labels:
            print(
                printable(f"Cases like {bug.case.name} all have {', '.join(bug.labels)}; {bug.flag} leaves them out.")
            )


def _row(bug: runner.Bug) -> list[str]:
    case = bug.case
    field, file = case.fault.field if case.fault else "", f"{case.name}/{next(iter(case.files))}"
    cells = bug.outcome, bug.failure.where, bug.seen, case.size, file, field[:60], bug.detail
    return [printable(str(cell)) for cell in cells]
