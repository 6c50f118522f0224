"""npy and npz, beside numpy and ztensor."""

from functools import partial

import numpy as np
import ztensor.numpy

import tensorio
from benchmarks.harness import Case, weights


def cases(folder):
    arrays = {"16 MB": (2000, 2000), "500 MB": (12_500, 10_000)}
    for label, shape in arrays.items():
        np.save(path := folder / "a.npy", weights(shape))
        yield Case(f"npy, {label}: load", partial(tensorio.load, path), {"np.load": partial(np.load, path)}, "1x")
    archives = {
        "20 MB, deflated": ({f"w{n}": weights((1000, 1250), n) for n in range(4)}, np.savez_compressed),
        "500 MB": ({f"w{n}": weights((2500, 2500), n) for n in range(20)}, np.savez),
    }
    for label, (members, save) in archives.items():
        save(path := folder / "a.npz", **members)
        # ztensor checks no CRC, and gives views of the file unless it is asked to copy.
        peers = {"np.load": lambda path=path: dict(np.load(path))}
        peers["ztensor"] = partial(ztensor.numpy.load_file, path, copy=True)
        yield Case(f"npz, {label}: load", partial(tensorio.load, path), peers, "1x")
