"""Loaders in C with five planted bugs each, for the tests and the benchmark of the fuzzer."""

import subprocess
from pathlib import Path

ALL_BUGS = 0b11111
SUBSETS = {
    "barracuda": [],
    "gguf": ["--dtype", "float32,float16", "--entry", ".gguf"],
    "safetensors": ["--dtype", "float64,float32,float16,bfloat16,int64,int32,int8,uint8", "--entry", ".safetensors"],
}
"""What each loader supports."""
FUNCTIONS = {
    "barracuda": ["layer_name", "layer", "allocate", "use", "layer_type"],
    "gguf": ["is_alignment", "load", "width_of", "use", "allocate"],
    "safetensors": ["note_name", "shape", "load", "check_start", "use"],
}
"""Where each bug crashes."""


def built(compiler, format, bugs, folder, libfuzzer=False):
    """The path of a loader, compiled with AddressSanitizer and the bugs in the mask `bugs`."""
    program = Path(folder) / f"{format}-{bugs}{'-libfuzzer' * libfuzzer}"
    flags = ["-fsanitize=address,fuzzer", "-DLIBFUZZER"] if libfuzzer else ["-fsanitize=address"]
    source = Path(__file__).with_name(f"{format}.c")
    subprocess.run([compiler, "-g", *flags, f"-DBUGS={bugs}", source, "-o", program], check=True)
    return program
