"""Every format and everyday job.

Each cell is our time, then the fastest peer's time divided by ours. `save` writes new arrays where a format can be made
of arrays alone, and otherwise opens the model and saves it elsewhere. `convert` writes float16 safetensors. Before
each `cold load` the files are dropped from the page cache.
"""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tensorio
from benchmarks.harness import Case, duration, evict, measure, print_row, touch, weights
from benchmarks.peers import PEERS
from benchmarks.topics.tfjs import node_loader
from tests import support
from tests.support import small_models

SIZES = {"20 MB": (80, (256, 256)), "500 MB": (30, (2048, 2048))}
FORMS = {format: format for format in PEERS} | {"tfjs": "tfjs-sharded", "netpbm": "pgm"}
COMMANDS = {"open": "inspect", "convert": "convert", "check": "check"}


def save(path, arrays, out):
    if arrays is None:
        return tensorio.open(path).save(out)
    return tensorio.save(out, arrays)


JOBS = {
    "open": lambda path, *_: tensorio.open(path),
    "read all": lambda path, *_: touch(tensorio.open(path).values()),
    "load": lambda path, *_: tensorio.load(path),
    "save": save,
    "convert": lambda path, _, out: tensorio.convert(path, out, "float16"),
    "check": lambda path, *_: tensorio.check(path),
}


@contextmanager
def model(folder, format, count, shape):
    """A model on disk, as a function that gives a job's arguments."""
    arrays = dict.fromkeys((f"layer.{number}.weight" for number in range(count)), weights(shape))
    path = support.write_files(folder / f"{count} tensors", small_models.files_of(FORMS[format], arrays))
    arrays = tensorio.load(path) if tensorio.open(path).binding.format.weights_only else None
    yield lambda job: (str(path), arrays, str(folder / "out" / (path.name if job == "save" else "out.safetensors")))
    shutil.rmtree(path.parent)


def cell(folder, ours, peers, cold=()):
    def reset():
        evict(*cold)
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir()

    best, _ = measure(Case("", ours, peers, reset=reset), seconds=0.5, memory=False)
    time = best.pop("tensorio")
    ratios = [f"**{best[name] / time:.2f}x** {name}" for name in sorted(best, key=best.get)[:1]]
    return ", ".join([duration(time), *ratios])


def run(*words):
    return partial(subprocess.run, [sys.executable, "-m", *words], stdout=subprocess.DEVNULL, check=True)


def library_cells(folder, format, arguments, node):
    for job, ours in JOBS.items():
        peers = {tool: partial(jobs[job], *arguments(job)) for tool, jobs in PEERS[format].items() if job in jobs}
        if format == "tfjs" and job in ("read all", "load"):
            peers["node"] = partial(node.load, arguments(job)[0])
        yield cell(folder, partial(ours, *arguments(job)), peers)
        if job == "load":
            yield cell(folder, partial(ours, *arguments(job)), peers, [*Path(arguments(job)[0]).parent.iterdir()])


def command_cells(folder, format, arguments):
    for job, command in COMMANDS.items():
        path, _, out = arguments(job)
        ours = run("tensorio", command, path, *([out, "--dtype", "float16"] if job == "convert" else []))
        tools = [tool for tool, jobs in PEERS[format].items() if job in jobs]
        yield cell(folder, ours, {tool: run("benchmarks.peers", format, tool, job, path, out) for tool in tools})


def report(folder, only):
    commands = []
    print_row(["Library", "open", "read all", "load", "cold load", "save", "convert", "check"], heading=True)
    with node_loader() as node:
        for format in PEERS:
            for size, (count, shape) in SIZES.items():
                if only in (name := f"{format}, {size}"):
                    with model(folder, format, count, shape) as arguments:
                        print_row([name, *library_cells(folder, format, arguments, node)])
                        commands.append([name, *command_cells(folder, format, arguments)])
    print()
    print_row(["Command, beside a Python script of the peer", *COMMANDS.values()], heading=True)
    for row in commands:
        print_row(row)
