"""safetensors, and starting up."""

import subprocess
import sys
from functools import partial

import numpy as np
import safetensors.numpy

import tensorio
from benchmarks.harness import Case, evict, touch, weights

ROWS = {"attention": 384, "up": 1536, "down": 1536, "bias": 1}


def python(code):
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def sparse_file(path, values):
    """One float32 tensor of zeros that takes no room on disk."""
    header = b'{"w":{"dtype":"F32","shape":[%d],"data_offsets":[0,%d]}}' % (values, 4 * values)
    with open(path, "wb") as file:
        file.write((80).to_bytes(8, "little") + header.ljust(80))
        file.truncate(88 + 4 * values)
    return path


def one_pass(path):
    """As most loops are written: each array lives until the next has been read."""
    with tensorio.open(path) as model:
        for name in model:
            array = model[name]
    return array


def safe_pass(path):
    with safetensors.safe_open(path, "np") as file:
        for name in file.keys():  # noqa: SIM118
            array = file.get_tensor(name)
    return array


def cases(folder):
    model, large, many, small, out = (
        folder / f"{name}.safetensors" for name in ("model", "large", "many", "small", "out")
    )
    tensors = {f"{n}.{name}": weights((rows, 384), n) for n in range(8) for name, rows in ROWS.items()}
    safetensors.numpy.save_file(tensors | {"embedding": weights((30522, 384))}, model)
    safetensors.numpy.save_file({f"layers.{n}.weight": weights((4, 16), n) for n in range(10_000)}, many)
    safetensors.numpy.save_file({"weight": weights((8, 8))}, small)
    layers = {f"{n}.{rows}": weights((rows, 768), n) for n in range(12) for rows in (1, 768, 2304, 3072, 3073)}
    safetensors.numpy.save_file(layers | {"embedding": weights((50257, 768))}, large)
    load = safetensors.numpy.load_file

    def halve():
        safetensors.numpy.save_file({name: array.astype(np.float16) for name, array in load(model).items()}, out)

    def remove():
        out.unlink(missing_ok=True)

    def read_all(path, **options):
        with tensorio.open(path, **options) as opened:
            for name in opened:
                touch([opened[name]])

    def safe_open(path):
        with safetensors.safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118
                touch([file.get_tensor(name)])

    for title, path in (("90 MB", model), ("500 MB", large)):
        peers = {"safe_open": partial(safe_open, path), "mmap=True": partial(read_all, path, mmap=True)}
        yield Case(f"{title}: read all", partial(read_all, path), peers, "2x; 0.8x mmap=True")
    yield Case("500 MB, cold: read all", partial(read_all, large), peers, "2x", partial(evict, large))
    # Each array now lives until the next has been read. glibc then gives their memory back, and faults it in anew.
    peers = {"mmap=True": lambda: touch(tensorio.open(large, mmap=True).values())}
    yield Case("500 MB: read all, two at a time", lambda: touch(tensorio.open(large).values()), peers)
    even = folder / "even.safetensors"
    safetensors.numpy.save_file({f"t{n}": weights((2048, 2048), n) for n in range(30)}, even)
    yield Case("30 tensors of 16 MB: one pass", partial(one_pass, even), {"safe_open": partial(safe_pass, even)}, "2x")
    yield Case("90 MB: load", lambda: tensorio.load(model), {"load_file": lambda: load(model)}, "2x")
    peers = {"load + astype + save": halve}
    yield Case("90 MB: to float16", lambda: tensorio.convert(model, out, "float16"), peers, "2x", remove)
    yield Case("10,000 tensors: load", lambda: tensorio.load(many), {"load_file": lambda: load(many)}, "1x")
    huge, tiny = sparse_file(folder / "huge.safetensors", 750_000_000), sparse_file(folder / "tiny.safetensors", 750)
    yield Case("3 GB: open", lambda: tensorio.open(huge), {"3 kB file": lambda: tensorio.open(tiny)}, "under 5 ms more")
    yield Case("3 GB: to float16", lambda: tensorio.convert(huge, out, "float16"), {}, "under 200 MB", remove)
    peers = {
        "import numpy": python("import numpy"),
        "import numpy, construct": python("import numpy, construct"),
    }
    yield Case("new process: load", python(f"import tensorio; tensorio.load({str(small)!r})"), peers, "0.63x numpy")
