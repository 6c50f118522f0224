"""Growth.

The time for 20,000 tensors or 2,000 shards, divided by the time for a tenth as many. The goal is at most 12.
"""

import shutil
from functools import partial

import tensorio
from benchmarks.harness import Case, measure, print_row, weights
from benchmarks.topics import matrix

JOBS = matrix.JOBS | {
    "diff": lambda path, *_: tensorio.diff(path, path),
    "explain": lambda path, *_: sum(1 for _ in tensorio.docs.explain(path)),
}


def growth(folder, small, large):
    def reset():
        shutil.rmtree(folder / "out", ignore_errors=True)

    for job, ours in JOBS.items():
        case = Case("", partial(ours, *large(job)), {"small": partial(ours, *small(job))}, reset=reset)
        best, _ = measure(case, seconds=0.7, memory=False)
        yield f"{best['tensorio'] / best['small']:.1f}"


def sharded(folder, entry, count):
    path = folder / str(count) / entry
    tensorio.save(path, {f"t{number}": weights(64, number) for number in range(count)}, shard_size=256)
    return lambda job: (path, None, folder / "out" / (entry if job == "save" else "out.safetensors"))


def report(folder, only):
    print_row(["", *JOBS], heading=True)
    for format in matrix.PEERS:
        if format not in ("npy", "netpbm") and only in format:
            with (
                matrix.model(folder, format, 2_000, (8, 8)) as small,
                matrix.model(folder, format, 20_000, (8, 8)) as large,
            ):
                print_row([format, *growth(folder, small, large)])
    for name, entry in {"tfjs shards": "model.json", "safetensors shards": "model.safetensors.index.json"}.items():
        if only in name:
            print_row([name, *growth(folder, sharded(folder, entry, 200), sharded(folder, entry, 2_000))])
