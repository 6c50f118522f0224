"""What several test modules need."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
CORPUS = Path(os.environ["TENSORIO_CORPUS"]) if os.environ.get("TENSORIO_CORPUS") else None
NO_CORPUS = pytest.mark.skip(reason="TENSORIO_CORPUS does not name a corpus of third-party files")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX processes, links or pipes")


def corpus_cases(*folders):
    """Parameters for each record of these corpus folders (default: all), with `path` set to its entry file."""
    if CORPUS is None:
        return [pytest.param(None, marks=NO_CORPUS)]
    return [
        pytest.param(case | {"path": CORPUS / folder / case["case"] / case["entry"]}, id=f"{folder}/{case['case']}")
        for folder in folders or sorted(path.name for path in CORPUS.iterdir() if path.is_dir())
        for case in json.loads((CORPUS / folder / "expected.json").read_text(encoding="utf-8"))
    ]


def corpus_path(relative):
    """A file of the corpus. Skips the test if there is none."""
    if CORPUS is None:
        pytest.skip(NO_CORPUS.kwargs["reason"])
    return CORPUS / relative


def missing(what):
    """Skip a test for want of a program or a download, unless the run has promised to have them all."""
    (pytest.fail if os.environ.get("TENSORIO_FULL_TESTS") else pytest.skip)(f"needs {what}")


def digest(array):
    """The corpus's digest of a little-endian array."""
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def exactly(array):
    """What two arrays share if they are the same bit for bit, byte order aside."""
    array = np.asarray(array)
    if array.dtype == object:
        return "object", array.shape, array.ravel().tolist()
    if array.dtype.names:
        return array.shape, {name: exactly(array[name]) for name in array.dtype.names}
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
    return array.dtype.name, array.shape, little.tobytes()


def contents(tensors):
    """A mapping of arrays in a form that compares bit for bit."""
    return {name: exactly(tensors[name]) for name in tensors}


def snapshot(folder):
    """The bytes of the files in a folder, by sorted name."""
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()}


def write_files(folder, files):
    """Write a mapping of names to bytes under a folder. Returns the path of the first."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files))
