"""Arguments and output that several commands share."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from tensorio.errors import printable

_SWITCHES = {"strict=False": "--no-strict", "overwrite=True": "--force"}
_KEYWORD = re.compile(
    r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""  # a name from a file, which stays as it is
    r"""|`?[a-z_]+=[^`()]*`? \(`?(?P<second>--[^()`]*)`?\)"""
    r"""|(?P<flag>`?--[a-z-]+(?: \w+)?`?) \(`?[a-z_]+=[^()]*\)"""
    r"""|`(?P<name>[a-z_]+)=(?P<value>[^`]*)`"""
    r"""|\b(?P<bare>strict|overwrite|dtype)=(?P<bare_value>'\w+'|\w+)"""
    r"""|`tensorio\.(?P<job>convert|check|diff|update|repair)`"""
)


def source(text: str) -> Any:
    """An argument that names a model; `-` is standard input."""
    return sys.stdin.buffer if text == "-" else text


def add_plugin(parser: ArgumentParser) -> None:
    parser.add_argument("--format", help="the format, or a plugin as module:Class, of any model that is not recognised")


def format_for(model: Any, named: str | None) -> str | None:
    """`--format` in a command with several files: it is for those whose content no other format recognises."""
    if not named:
        return None
    from tensorio.adapter import registry
    from tensorio.ops.opening import source_of

    format = registry.get(named)  # which makes a plugin known
    if not isinstance(model, str):
        return None
    with closing(source_of(model)) as files:
        return None if registry.by_content(files) else format.name


def opened(model: Any, args: Namespace, **options: Any) -> Any:
    """One of several models of a command that has `add_plugin`."""
    import tensorio

    return tensorio.open(model, format=format_for(model, args.format), **options, **open_options(args))


def target(text: str) -> Any:
    """An argument that names an output; `-` is standard output."""
    return sys.stdout.buffer if text == "-" else text


def expanded(word: str) -> list[str]:
    """The paths that a pattern such as `model/*` stands for, since the shells of Windows leave that to programs."""
    if "://" in word or os.path.lexists(word) or not set("*?[").intersection(word):
        return [word]
    import glob

    return sorted(glob.glob(word)) or [word]


def add_root(parser: ArgumentParser) -> None:
    parser.add_argument("--root", metavar="DIR", help="let the model name files anywhere in this folder")


def add_open_options(parser: ArgumentParser) -> None:
    add_root(parser)
    parser.add_argument(
        "--no-strict", dest="strict", action="store_false", help="accept faults that leave the weights intact"
    )


def open_options(args: Namespace) -> dict[str, Any]:
    return {"root": args.root, "strict": args.strict}


def add_force(parser: ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace existing output")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def in_flags(message: str) -> str:
    """A message of the library, with the keywords that it offers spelled as the command's flags."""

    def spelled(match: re.Match[str]) -> str:
        name, value = match["name"] or match["bare"], match["value"] or match["bare_value"] or ""
        if not name:
            return match["flag"] or match["second"] or (f"`tensorio {match['job']}`" if match["job"] else match[0])
        flag = _SWITCHES.get(f"{name}={value}") or "--" + name.replace("_", "-")
        if value in ("", "True", "False", "..."):
            return f"`{flag}`"
        if value.startswith("["):  # a list is a repeated flag
            import ast
            import shlex

            with suppress(ValueError, SyntaxError):
                # What a terminal must not be shown, the pattern's wildcard stands for.
                items = ["".join(c if c.isprintable() else "?" for c in str(item)) for item in ast.literal_eval(value)]
                return "`" + " ".join(f"{flag} {shlex.quote(item)}" for item in items) + "`"
        return f"`{flag} {value.strip(chr(34) + chr(39))}`"

    return _KEYWORD.sub(spelled, message)


def say(text: str, beside: object) -> None:
    """Tell what was done: on standard output, unless the model itself goes there."""
    print(printable(text), file=sys.stdout if isinstance(beside, str) else sys.stderr)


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
    # A console of Windows shows escape codes as they are, unless the program that owns it has turned them on.
    takes_codes = sys.stdout.isatty() and (sys.platform != "win32" or "WT_SESSION" in os.environ)
    print(f"\x1b[1m{heading}\x1b[0m" if takes_codes and not os.environ.get("NO_COLOR") else heading)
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
