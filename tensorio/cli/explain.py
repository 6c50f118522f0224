"""Say what every byte of a model is. A damaged model is shown as far as it goes, and the exit code is then 1.

examples:
  tensorio explain model.nn
  tensorio explain model.param --at 0x40 --file model.bin
  tensorio explain model.onnx --html model.html
  tensorio explain capture.bin --schema my_formats:Packet --keyword version=2
"""

from __future__ import annotations

import ast
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from tensorio import docs
from tensorio.adapter import registry
from tensorio.cli import common, options
from tensorio.cli.docs import write_page
from tensorio.docs.explaining import hexview
from tensorio.docs.explaining.values import value_text
from tensorio.errors import Error, printable
from tensorio.model import counted


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=common.source, help="a file, a folder with one model, or - for standard input")
    parser.add_argument("--at", type=_offset, metavar="OFFSET", help="explain one byte; decimal, or hex after 0x")
    parser.add_argument("--file", metavar="NAME", help="the file that --at counts in, if not the one named")
    parser.add_argument("--all", action="store_true", help="name every item of long lists, in the text or the page")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--html", nargs="?", const="-", metavar="PAGE", help="write a page, by default to stdout")
    output.add_argument("--json", action="store_true", help="print JSON")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--format", help="the model's format, if it is not recognised")
    layout.add_argument("--schema", metavar="MODULE:NAME", help="read the file with a construct schema of your own")
    parser.add_argument(
        "--keyword",
        type=_keyword,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a keyword for the parse of --schema: a Python literal, or else text; may be repeated",
    )
    options.add_format_options(parser, "ReadOptions")
    common.add_open_options(parser)
    common.add_force(parser)


def _offset(text: str) -> int:
    try:
        return int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not an offset such as 64 or 0x40") from None


def _keyword(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def run(args: Namespace) -> int:
    if args.at is None and args.file:
        raise Error("--file says which file --at counts in, and --at is not given")
    if args.at is not None and args.html:
        raise Error("--html explains the whole model, so it does not go with --at")
    if args.keyword and not args.schema:
        raise Error("--keyword is for the schema that --schema names, and --schema is not given")
    schema = registry.load_schema(args.schema) if args.schema else None
    given = options.format_options(args) | common.open_options(args)
    spans = docs.explain(args.model, format=args.format, schema=schema, keywords=dict(args.keyword), **given)
    if spans.error:
        spans.error.cause = common.in_flags(spans.error.cause)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if args.at is not None:
        span = spans.at(args.at, args.file or spans.named)
        if args.json:
            common.print_json(_record(span) | {"meaning": spans.meaning(span)})
        else:
            _print_byte(spans, span, args.at, colour)
    elif args.html:
        write_page(spans.html(args.all), args.html, args.force)
    elif args.json:
        error = spans.complaint() or None
        common.print_json({"format": spans.format, "error": error, "spans": [_record(span) for span in spans]})
    else:
        sys.stdout.writelines(hexview.as_text([line], colour) for line in spans.lines(args.all))
    if spans.error and (args.html or args.at is not None):
        print(f"tensorio: {spans.complaint()}", file=sys.stderr)
    return 1 if spans.error else 0


def _record(span: docs.Span) -> dict[str, object]:
    is_plain = isinstance(span.value, int | float | str)
    return span._asdict() | {"value": span.value if is_plain else value_text(span)}


def _print_byte(spans: docs.Explanation, span: docs.Span, offset: int, colour: bool) -> None:
    data = spans.files[span.file]
    place = f"{printable(span.file)}, offset {offset} ({offset:#x}): {data[offset]:#04x}"
    print(f"{place}, byte {offset - span.start:,} of the {counted(span.size, 'byte')} from offset {span.start}")
    sys.stdout.write(hexview.as_text(spans.lines_of(span), colour))
    if meaning := spans.meaning(span):
        print(meaning)
