"""npy and npz."""

import numpy as np
import ztensor

import tensorio
from benchmarks.harness import FLOOR, Case, bare_mmap, touch, weights

GOAL = "1x numpy"


def read_all(path):
    with tensorio.open(path) as model:
        touch(model.values())


def numpy_load(path):
    with np.load(path) as archive:
        return dict(archive)


def ztensor_load(path):
    reader = ztensor.open(str(path))
    return {name: np.array(np.from_dlpack(reader[name])) for name in reader.keys()}  # noqa: SIM118 - not a mapping


def npy_cases(label, array, folder):
    path, out = folder / "a.npy", folder / "out.npy"
    np.save(path, array)
    yield Case(f"npy, {label}: load", lambda: tensorio.load(path), {"numpy": lambda: np.load(path)}, GOAL)
    peers = {"numpy, mapped": lambda: touch([np.load(path, mmap_mode="r")]), FLOOR: lambda: bare_mmap(path)}
    yield Case(f"npy, {label}: open and read all", lambda: read_all(path), peers)
    yield Case(
        f"npy, {label}: save",
        lambda: tensorio.save(out, {"array": array}),
        {"numpy": lambda: np.save(out, array)},
        reset=lambda: out.unlink(missing_ok=True),
    )


def npz_cases(label, arrays, folder, compress=False):
    path, out, save = folder / "a.npz", folder / "out.npz", np.savez_compressed if compress else np.savez
    save(path, **arrays)
    peers = {"numpy": lambda: numpy_load(path), "ztensor, no CRC": lambda: ztensor_load(path)}
    yield Case(f"npz, {label}: load", lambda: tensorio.load(path), peers, GOAL)
    yield Case(
        f"npz, {label}: save",
        lambda: tensorio.save(out, arrays, compress=compress),
        {"numpy": lambda: save(out, **arrays)},
        reset=lambda: out.unlink(missing_ok=True),
    )


def cases(folder):
    yield from npy_cases("3x4", weights((3, 4)), folder)
    yield from npy_cases("1 MB", weights((500, 500)), folder)
    yield from npy_cases("500 MB", weights((12_500, 10_000)), folder)
    yield from npy_cases("40 MB, Fortran order", weights((4000, 2500)).T, folder)
    yield from npz_cases("one 3x4", {"a": weights((3, 4))}, folder)
    many = {f"layer.{n}.weight": weights((4, n % 50 + 1), n) for n in range(10_000)}
    yield from npz_cases("10,000 small", many, folder)
    yield from npz_cases("10,000 small, deflated", many, folder, compress=True)
    yield from npz_cases("500 MB", {f"w{n}": weights((2500, 2500), n) for n in range(20)}, folder)
    yield from npz_cases("20 MB, deflated", {f"w{n}": weights((1000, 1250), n) for n in range(4)}, folder, True)
