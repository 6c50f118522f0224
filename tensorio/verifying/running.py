"""Running a model in a child process, so that a crash or a hang of its runtime is a finding."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorio.adapter.runtime import Runtime
from tensorio.codecs import Array
from tensorio.errors import Error, Finding
from tensorio.model import Model
from tensorio.verifying import child

Feeds = Mapping[str, Sequence[Array]]
"""Sets of arrays, each with one for every port, by what the set is for."""
_SHOWN_LOG = 1000
"""How many of the last characters that a runtime printed go into a finding."""


class MissingRuntimeError(Error):
    """The interpreter cannot import the runtime."""


class Subject(NamedTuple):
    """A model that is ready to be run, with its files on disk."""

    model: Model
    runtime: Runtime
    paths: list[str]


class Run(NamedTuple):
    version: str
    stage: str
    """How far the child came: `load`, `run` or `done`."""
    inputs: Feeds
    outputs: Feeds
    """For each feed, up to the first that failed."""
    failure: Finding | None = None


def run(subject: Subject, feeds: Feeds, python: str | None, timeout: float) -> Run:
    """Load the model once, and run it on each feed. It must take the first, and may fail on any other."""
    program = sys.executable if python is None else shutil.which(python)
    if program is None:
        raise Error(f"{python!r} is no program; `python=` takes the path of a Python interpreter")
    runtime = subject.runtime
    with tempfile.TemporaryDirectory(prefix="tensorio-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        job = {"driver": runtime.driver, "settings": runtime.settings, "paths": subject.paths, "runs": len(feeds)}
        (folder / "job.json").write_text(json.dumps(job))
        for number, feed in enumerate(feeds.values()):
            np.savez(folder / f"inputs-{number}.npz", *feed)
        with open(folder / "log", "wb") as log:
            command, nothing = [os.path.abspath(program), child.__file__], subprocess.DEVNULL
            try:
                done = subprocess.run(command, cwd=folder, stdin=nothing, stdout=log, stderr=log, timeout=timeout)
                kind, event = "crash", f"crashed with the exit status {done.returncode}"
            except subprocess.TimeoutExpired:
                kind, event = "timeout", f"took over {timeout:g} s (see `timeout=`)"
        try:
            report: Mapping[str, str] = json.loads((folder / "report.json").read_text())
        except (OSError, ValueError):
            report = {"stage": "start"}
        if (finished := int(report.get("finished", 0))) or report["stage"] == "done":
            outputs = {feed: _arrays(folder / f"outputs-{n}.npz") for n, feed in enumerate(list(feeds)[:finished])}
            return Run(report["version"], "done", feeds, outputs)
        printed = (folder / "log").read_text("utf-8", "replace")[-_SHOWN_LOG:]
    words = " ".join(f"{report.get('error', '')} {printed}".split())
    if report["stage"] == "start":
        if "error" not in report:
            raise Error(f"{program} {event} before the runtime had started. {words}")
        raise MissingRuntimeError(f"{program} cannot import the runtime ({words}): pip install '{runtime.install}'")
    if "error" in report:
        kind, event = "refused", "failed"
    doing = "loading" if report["stage"] == "load" else "running"
    message = f"{report['version']} {event} while {doing} the model" + (f": {words}" if words else "")
    return Run(report["version"], report["stage"], feeds, {}, Finding(kind, message, subject.model.files[0]))


def _arrays(path: Path) -> list[Array]:
    with np.load(path) as file:
        return [file[f"arr_{index}"] for index in range(len(file.files))]
