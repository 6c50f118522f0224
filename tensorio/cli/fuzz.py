"""Make valid and damaged files of a format or of your own schema, and test a loader with them.

examples:
  tensorio fuzz ncnn --out corpus --count 500 --seed 1
  tensorio fuzz barracuda --run './my_loader {}' --out findings
  tensorio fuzz my_module:File --out corpus
"""

from __future__ import annotations

import math
import os
import shlex
import tempfile
from argparse import ArgumentParser, Namespace
from typing import Any

from tensorio.adapter import registry
from tensorio.cli import common
from tensorio.errors import Error, printable
from tensorio.fuzz import corpus, runner
from tensorio.model import counted


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("format", help="a format's name, or module:name for a construct schema")
    parser.add_argument("--out", metavar="DIR", help="where the cases go; with --run, only the shrunk failures")
    parser.add_argument(
        "--run", dest="loader", metavar="COMMAND", help="the loader, run without a shell; {} is the file"
    )
    parser.add_argument("--count", type=int, default=400, help="how many cases (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same cases (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=10, metavar="SECONDS", help="per run (default: %(default)s)")
    parser.add_argument("--unusual", action="store_true", help="include legal forms that the reference refuses")
    common.add_force(parser)
    common.add_json(parser)


def run(args: Namespace) -> int:
    if args.count < 1 or not 0 < args.timeout < math.inf:
        raise Error("--count and --timeout must be positive numbers")
    what = registry.load_schema(args.format) if ":" in args.format else args.format
    if args.loader is not None:
        return _test_loader(what, args)
    if args.out is None:
        raise Error("give --out to write cases, or --run to test a loader with them")
    records = corpus.write_corpus(what, args.out, args.count, args.seed, unusual=args.unusual, overwrite=args.force)
    if args.json:
        common.print_json(records)
    else:
        print(f"Wrote {counted(len(records), 'case')}. {os.path.join(args.out, corpus.INDEX)} says what to expect.")
    return 0


def _test_loader(what: Any, args: Namespace) -> int:
    try:
        command = shlex.split(args.loader.replace("\\", "\\\\") if os.name == "nt" else args.loader)
    except ValueError as error:
        raise Error(f"cannot split the command into words: {error}") from None
    if args.out:
        corpus.claim(args.out, args.force)
    with common.progress_bar("Running", of_bytes=False) as progress:
        options = {"timeout": args.timeout, "unusual": args.unusual, "progress": progress}
        findings = runner.run(what, command, args.count, args.seed, **options)
    records = [finding.record() for finding in findings]
    folder = args.out or (tempfile.mkdtemp(prefix="tensorio-findings-") if findings else None)
    if folder:
        for finding in findings:
            finding.case.write(os.path.join(folder, finding.case.name))
        corpus.write_index(folder, records)
    if args.json:
        common.print_json({"cases": args.count, "folder": folder, "findings": records})
    elif findings:
        print(f"{counted(args.count, 'case')}, {counted(len(findings), 'finding')}, in {folder}\n")
        columns = ["outcome", "seen", "bytes", "file", "damaged field", "detail"]
        common.print_table(columns, list(map(_row, findings)), right=["seen", "bytes"])
    else:
        print(f"{counted(args.count, 'case')}, 0 findings")
    return int(bool(findings))


def _row(finding: runner.Finding) -> list[str]:
    case = finding.case
    cells = finding.outcome, finding.seen, case.size, case.record()["entry"], case.fault.field if case.fault else ""
    return [printable(str(cell)) for cell in (*cells, finding.detail)]
