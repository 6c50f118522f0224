"""Finish a save that was killed while it moved the files of a model into place.

example:
  tensorio recover out/model.json
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import tensorio


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="the entry file that was being saved")


def run(args: Namespace) -> int:
    print("The save is complete." if tensorio.recover(args.model) else "No save of this model was interrupted.")
    return 0
