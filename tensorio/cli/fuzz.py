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
import shlex
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from tensorio.adapter import registry
from tensorio.cli import common
from tensorio.errors import Error, printable
from tensorio.fuzz import corpus, runner
from tensorio.fuzz.cases import Case, cases, fault_kinds
from tensorio.fuzz.damage import KINDS
from tensorio.fuzz.loader import Loader
from tensorio.fuzz.scope import EVERYTHING, Scope
from tensorio.fuzz.subjects import FormatSubject, Subject, names_a_path, subject_of
from tensorio.host import threads
from tensorio.model import counted

_WRITTEN, _RUN = 400, 1000
"""How many cases there are by default."""


class _Plan(NamedTuple):
    cases: Iterator[Case]
    total: int | None
    subject: Subject | None
    """None for saved cases."""
    format: str | None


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
        ("--entry", "only entry files with these suffixes, such as .param"),
        ("--faults", f"only these faults: {', '.join(KINDS)}, or none"),
    ]:
        subset.add_argument(flag, metavar="LIST", type=_split, action="extend", help=text)
    only = "narrow any other axis of `variant` in index.json"
    subset.add_argument("--only", metavar="AXIS=LIST", action="append", default=[], help=only)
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
    if args.out:
        corpus.claim(args.out, args.force)
    if args.loader is not None:
        return _test_loader(args)
    plan, deadline = _plan(args, _WRITTEN), time.monotonic() + (args.seconds or math.inf)
    if plan.subject is None:
        raise Error(f"{args.what!r} holds saved cases; give --run to test a loader with them")
    records = corpus.write_corpus(args.out, takewhile(lambda _: time.monotonic() < deadline, plan.cases), plan.format)
    if args.json:
        common.print_json(records)
    else:
        print(f"Wrote {counted(len(records), 'case')}. {os.path.join(args.out, corpus.INDEX)} says what to expect.")
    return 0


def _scope(args: Namespace) -> Scope:
    axes = {"dtype": args.dtype, "version": args.version, "entry": args.entry}
    for setting in args.only:
        axis, equals, labels = setting.partition("=")
        if not equals:
            raise Error(f"--only takes AXIS=LIST, such as storage=raw, not {setting!r}")
        axes[axis] = [*(axes.get(axis) or ()), *_split(labels)]
    return Scope.of(args.unusual, args.runnable, args.ascii, axes)


def _plan(args: Namespace, usual_count: int) -> _Plan:
    scope = _scope(args)
    if names_a_path(args.what) and (folder := corpus.saved_folder(args.what)):
        if scope != EVERYTHING or args.faults:
            raise Error("saved cases are run as they are, so no subset applies to them")
        records = corpus.read_index(folder)[: args.count]
        saved = next((record.get("format") for record in records), None)
        format = registry.get(args.format).name if args.format else saved
        return _Plan((corpus.saved_case(folder, record, format) for record in records), len(records), None, format)
    subject = subject_of(common.source(args.what), scope, args.format, args.allow_gaps)
    count = args.count or (None if args.seconds else usual_count)
    format = subject.format.name if isinstance(subject, FormatSubject) else None
    return _Plan(islice(cases(subject, args.seed, fault_kinds(args.faults)), count), count, subject, format)


def _test_loader(args: Namespace) -> int:
    try:
        command = shlex.split(args.loader.replace("\\", "\\\\") if os.name == "nt" else args.loader)
    except ValueError as error:
        raise Error(f"cannot split the command into words: {error}") from None
    known = corpus.read_index(args.known) if args.known else []
    with Loader(command, args.timeout) as loader, common.progress_bar("Running", of_bytes=False) as progress:
        campaign, plan = runner.Campaign(loader, args.jobs, args.seconds or math.inf), _plan(args, _RUN)
        present = list(campaign.verdicts(corpus.saved_case(args.known, record, plan.format) for record in known))
        bugs = campaign.search(plan.cases, progress and (lambda done: progress(done, plan.total or done)))
        bugs = runner.ranked(campaign.finished(bugs, plan.subject), present)
    if plan.subject is None and campaign.runs < (plan.total or 0):
        raise Error(f"--seconds ran out after {campaign.runs} of the {plan.total} saved cases")
    is_new = any(not bug.known for bug in bugs)
    # Saved cases have a folder already.
    folder = args.out or (tempfile.mkdtemp(prefix="tensorio-findings-") if is_new and plan.subject else None)
    if folder:
        runner.save(folder, bugs, loader, plan.format)
    folder = folder or (None if plan.subject else corpus.saved_folder(args.what))
    if args.json:
        records = [runner.record_of(bug, loader, plan.format) for bug in bugs]
        common.print_json({"cases": campaign.runs, "folder": folder, "findings": records})
    else:
        _print(campaign.runs, bugs, folder)
    return int(is_new)


def _print(runs: int, bugs: list[runner.Bug], folder: str | None) -> None:
    new = [bug for bug in bugs if not bug.known]
    known = f" besides {len(bugs) - len(new)} known" if len(new) < len(bugs) else ""
    summary = f"{counted(runs, 'case')}, {counted(len(new), 'finding')}{known}"
    print(f"{summary}, in {folder}\n" if new else summary)
    if new:
        columns = ["outcome", "where", "seen", "bytes", "file", "damaged field", "detail"]
        common.print_table(columns, list(map(_row, new)), right=["seen", "bytes"])


def _row(bug: runner.Bug) -> list[str]:
    verdict, case = bug.verdict, bug.verdict.case
    field, file = case.fault.field if case.fault else "", f"{case.name}/{next(iter(case.files))}"
    cells = verdict.outcome, verdict.where, bug.seen, case.size, file, field[:60], verdict.detail
    return [printable(str(cell)) for cell in cells]
