"""Print the reference page of a format, or of any construct schema. It is made from the schema that parses the files.

examples:
  tensorio docs barracuda
  tensorio docs ncnn --html -o ncnn.html
  tensorio docs my_formats:Packet
  tensorio docs --all -o docs/formats --force
"""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace

from tensorio import docs
from tensorio import formats as formats  # which makes the built-in suffixes known
from tensorio.adapter import registry
from tensorio.cli import common
from tensorio.docs.reference.subject import page_names
from tensorio.errors import Error
from tensorio.files import saving


def arguments(parser: ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("format", nargs="?", metavar="FORMAT", help="a format's name, or a schema as module:name")
    subject.add_argument("--all", action="store_true", help="write every format's page into the folder -o")
    parser.add_argument("--html", action="store_true", help="one self-contained HTML file instead of Markdown")
    parser.add_argument("-o", "--output", default="-", metavar="PATH", help="where to write; by default to stdout")
    common.add_force(parser)


def run(args: Namespace) -> int:
    if not args.all:
        write_page(docs.render(args.format, html=args.html), args.output, args.force)
        return 0
    if args.output == "-":
        raise Error("--all writes several pages: name a folder with -o")
    # Only now, since `explain` uses this module too and starts without Markdown and the fuzzer.
    from tensorio.docs.reference import as_html

    pages = {name + (".html" if args.html else ".md"): docs.render(name, html=args.html) for name in page_names()}
    if args.html:
        pages["index.html"] = as_html.index(pages)
    for name, page in pages.items():
        write_page(page, os.path.join(args.output, name), args.force)
    return 0


def write_page(text: str, path: str, force: bool) -> None:
    """Write UTF-8 to a file, or for `-` to standard output."""
    if named := registry.by_suffix(os.path.basename(path)):
        raise Error(f"the name {path!r} is that of a {named[0]} model, which a page or a script must not replace")
    saving.save_file(common.target(path), text.encode(), force)
