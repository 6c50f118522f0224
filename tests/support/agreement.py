"""How often `check` reports what a real runtime refuses: python -m tests.support.agreement [FORMAT...]

It tries the corpus, generated models, and copies of the sound ones with one bit flipped outside the weights.
That takes minutes and needs `fork`, so it is no test.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorio
from tensorio import fuzz
from tests.support import CORPUS, ROOT, write_files

RUNNABLE = ("ncnn", "onnx", "tflite")
GENERATED, DAMAGED = 100, 600
LARGEST = 600_000
"""The bytes of the largest model of the corpus that is damaged."""


def in_a_child(load, path):
    """Whether a loader returns something true. A runtime may crash or hang on a damaged model."""
    if not (child := os.fork()):
        code = 1
        try:
            for stream in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            signal.alarm(5)
            code = 0 if load(path) else 1
        finally:
            os._exit(code)
    return os.waitpid(child, 0)[1] == 0


def by_ncnn(paths):
    import ncnn  # noqa: F401 - once, before the forks

    from tests.formats.ncnn.support import by_ncnn

    return [in_a_child(by_ncnn, path) for path in paths]


def by_onnxruntime(paths):
    import onnxruntime  # noqa: F401

    from tests.support.onnx_models import session

    return [in_a_child(session, path) for path in paths]


def by_litert(paths):
    from ai_edge_litert.interpreter import Interpreter

    return [in_a_child(lambda path: Interpreter(str(path)).allocate_tensors() is None, path) for path in paths]


def by_ggml(paths):
    from tests.formats.gguf.support import ggml_accepts

    return ggml_accepts(*paths)


def by_tfjs(paths):
    jobs = json.dumps([("run", str(path)) for path in paths]).encode()
    done = subprocess.run(["node", ROOT / "tests/support/tfjs_oracle.js"], input=jobs, capture_output=True, check=True)
    return ["error" not in result for result in json.loads(done.stdout.splitlines()[-1])]


RUNTIMES = {"ncnn": by_ncnn, "tfjs": by_tfjs, "gguf": by_ggml, "onnx": by_onnxruntime, "tflite": by_litert}


def corpus_entries(format):
    cases = json.loads((CORPUS / format / "expected.json").read_bytes()) if CORPUS else []
    entries = [CORPUS / format / case["case"] / case["entry"] for case in cases]
    return [entry for entry in entries if entry.suffix != ".task" and entry.name != "localstorage.json"]


def damaged(entry, pick):
    with tensorio.open(entry, strict=False) as model:
        files = {name: (entry.parent / name).read_bytes() for name in model.files}
        own = [t for t in model.tensors.values() if t.file == entry.name and t.offset is not None and t.nbytes > 64]
        values = [range(tensor.offset, tensor.offset + tensor.nbytes) for tensor in own]
    data = bytearray(files[entry.name])
    places = (pick.randrange(len(data)) for _ in range(10_000))
    data[next((place for place in places if not any(place in span for span in values)), 0)] ^= 1 << pick.randrange(8)
    return files | {entry.name: bytes(data)}


def measure(format, label, entries):
    """Prints one line, and returns the entries that both sides take."""
    refused = found = noted = alarms = 0
    sound = []
    for entry, loads in zip(entries, RUNTIMES[format](entries), strict=True):
        report = tensorio.check(entry, allow="non-finite")
        is_noted = any(note.kind in ("unknown-layer", "custom-operator", "runtime-rule") for note in report.notes)
        refused += not loads
        found += not (loads or report.ok)
        noted += not loads and report.ok and is_noted
        alarms += loads and not report.ok
        sound += [entry] if loads and report.ok else []
        if report.ok != loads and not is_noted and "-v" in sys.argv:
            print(" ", entry, *report.findings[:1])
    print(
        f"{format}, {label}: of {refused} refused, {found} have a finding and {noted} only a note;",
        f"of {len(entries) - refused} loaded, {alarms} have a finding",
        flush=True,
    )
    return sound


def main(folder):
    for format in [word for word in sys.argv[1:] if word != "-v"] or RUNTIMES:
        pick = random.Random(0)
        made = (
            fuzz.example(format, seed, runnable=format in RUNNABLE and seed % 2 == 0).files for seed in range(GENERATED)
        )
        real = measure(format, "corpus", corpus_entries(format))
        sound = measure(format, "generated", [write_files(folder / f"{format}-{n}", m) for n, m in enumerate(made)])
        real = [entry for entry in real if sum(file.stat().st_size for file in entry.parent.rglob("*")) < LARGEST]
        copies = (damaged(pick.choice(real if real and n % 2 else sound), pick) for n in range(DAMAGED))
        measure(format, "damaged", [write_files(folder / f"{format}-bit-{n}", m) for n, m in enumerate(copies)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
