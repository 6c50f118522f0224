"""Arguments and output that several commands share."""

from __future__ import annotations

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


def source(text: str) -> Any:
    """An argument that names a model; `-` is standard input."""
    return sys.stdin.buffer if text == "-" else text


def target(text: str) -> Any:
    """An argument that names an output; `-` is standard output."""
    return sys.stdout.buffer if text == "-" else text


def add_open_options(parser: ArgumentParser) -> None:
    parser.add_argument("--root", metavar="DIR", help="let the model name files anywhere in this folder")
    parser.add_argument("--no-strict", dest="strict", action="store_false", help="keep surplus bytes; do not refuse")


def open_options(args: Namespace) -> dict[str, Any]:
    return {"root": args.root, "strict": args.strict}


def add_force(parser: ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace existing output")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def jsonable(value: Any) -> Any:
    """`value` as strict JSON data. NaN and infinity become strings."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes | memoryview):
        return str(value, "utf-8", "backslashreplace")
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return jsonable(value._asdict())
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return [jsonable(item) for item in value] if isinstance(value, Collection) else str(value)


def print_json(value: Any) -> None:
    print(json.dumps(jsonable(value), indent=2 if sys.stdout.isatty() else None))


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()) -> None:
    """Aligned columns, those named in `right` flush right. The cells must be printable already."""
    widths = [min(80, max(map(len, cells))) for cells in zip(columns, *rows, strict=True)]
    layout = "  ".join(f"{{:{'>' if name in right else '<'}{n}}}" for name, n in zip(columns, widths, strict=True))
    heading = layout.format(*columns).rstrip()
    print(f"\x1b[1m{heading}\x1b[0m" if sys.stdout.isatty() else heading)
    sys.stdout.write("".join(layout.format(*row).rstrip() + "\n" for row in rows))


@contextmanager
def progress_bar(label: str, of_bytes: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """A `progress` callback that draws on a terminal; None if there is none."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    amount = progress.DownloadColumn() if of_bytes else progress.MofNCompleteColumn()
    columns = progress.TextColumn(label), progress.BarColumn(), amount, progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
