"""Explaining a file.

The whole `tensorio explain` command on a model of 100,000 tensors: its time, and the peak memory of its process. The
goal is 5 s and 500 MB.
"""

import os
import subprocess
import sys
import time

from benchmarks.harness import duration, print_row, weights
from tests.support import small_models, write_files

TENSORS = 100_000
FORMS = ("safetensors", "gguf", "onnx", "tfjs-sharded", "torch")


def measured(*words):
    """Run the command from a small process: a child's peak counts what its parent held when it was started."""
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", launcher, sys.executable, "-m", "tensorio", *words]))
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{duration(time.perf_counter() - start)}, {peak * unit / 1e6:.0f} MB"


def report(folder, only):
    """`--only` may also name any other of the tests' model forms."""
    arrays = dict.fromkeys((f"layer.{number}.weight" for number in range(TENSORS)), weights((8, 8)))
    print_row(["Format", "Text", "Page"], heading=True)
    for form in [only] if only in small_models.NAMED_TENSORS else [form for form in FORMS if only in form]:
        path = os.fspath(write_files(folder / form, small_models.files_of(form, arrays)))
        print_row([form, measured("explain", path), measured("explain", path, "--html")])
