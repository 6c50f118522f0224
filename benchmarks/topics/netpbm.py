"""Netpbm images."""

import cv2
import numpy as np
from PIL import Image

import tensorio
from benchmarks.harness import FLOOR, Case, bare_mmap, touch
from tensorio.assets import AssetLibrary


def read_all(path):
    with tensorio.open(path) as model:
        touch(model.values())


def readers(path):
    return {
        "OpenCV": lambda: cv2.imread(str(path), cv2.IMREAD_UNCHANGED),
        "Pillow": lambda: np.asarray(Image.open(path)),
    }


def cases(folder):
    rgb = np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8)
    (images := folder / "images").mkdir()
    large, out = images / "large.ppm", folder / "out.ppm"
    Image.fromarray(rgb).save(large)
    floor = {FLOOR: lambda: bare_mmap(large)}
    yield Case("36 MB PPM: open and read all", lambda: read_all(large), readers(large) | floor, "8x OpenCV")
    yield Case("36 MB PPM: load", lambda: tensorio.load(large), readers(large))
    yield Case(
        "36 MB PPM: save",
        lambda: tensorio.save(out, {"image": rgb}),
        {"OpenCV": lambda: cv2.imwrite(str(out), rgb), "Pillow": lambda: Image.fromarray(rgb).save(out)},
        reset=lambda: out.unlink(missing_ok=True),
    )
    yield Case(
        "36 MB PPM: luminance, not cached",
        lambda: AssetLibrary(folder).get("large.ppm", "u8"),
        {"numpy on OpenCV": lambda: (cv2.imread(str(large)) * np.float32([0.0722, 0.7152, 0.2126])).sum(-1)},
    )
    part = rgb[:600, :800]
    for name, array in {"P3.ppm": part, "P2.pgm": part[..., 0] * np.uint16(257), "P1.pbm": part[..., 0] & 1}.items():
        cv2.imwrite(str(path := folder / name), array, [cv2.IMWRITE_PXM_BINARY, 0])
        yield Case(f"800x600 text {name[:2]}: load", lambda path=path: tensorio.load(path), readers(path), "2x Pillow")
