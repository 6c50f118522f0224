"""`tensorio verify` beside a script that only runs the model, both in a new process."""

import subprocess
import sys
from functools import partial

from benchmarks.harness import Case, real_models

SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {port.name: numpy.ones([1, *port.shape[1:]], "f4") for port in session.get_inputs()})
"""


def python(*words):
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def cases(folder):
    for name, path in real_models("onnx", ["cntk-mnist", "tf2onnx-basic-pitch"], "*.onnx").items():
        ours, script = partial(python, "-m", "tensorio", "verify", path), partial(python, "-c", SCRIPT, path)
        yield Case(f"verify {name}", ours, {"onnxruntime script": script}, "under 0.3 s more")
