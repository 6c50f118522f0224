"""Fuzzing.

Each loader in `tests/support/loaders` has five planted bugs, and is built by clang with AddressSanitizer. A time is
from the start of the command until the fifth bug has crashed it. libFuzzer starts from one valid file, and is started
again after each crash with its corpus kept and that bug fixed, at no cost for the rebuild. Both use one worker.
TENSORIO_FUZZ_SECONDS sets the limit for each run (default 5), and TENSORIO_FUZZ_TRIALS their number (default 1).
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from itertools import islice

from benchmarks.harness import duration, print_row
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.fuzz import crashes
from tensorio.fuzz.cases import cases
from tensorio.fuzz.subjects import FormatSubject
from tests.support import ROOT, loaders

SECONDS = float(os.environ.get("TENSORIO_FUZZ_SECONDS", 5))
TRIALS = int(os.environ.get("TENSORIO_FUZZ_TRIALS", 1))
# Both would otherwise spend most of their time on allocations of gigabytes.
ENVIRONMENT = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:max_allocation_size_mb=256"}

# The command itself, told to print each crash as it comes.
WATCHED = """
import sys
from tensorio import cli
from tensorio.fuzz.loader import Loader

def judge(self, case, thorough=False, judge=Loader.judge):
    verdict = judge(self, case, thorough)
    if verdict and verdict.where:
        print("crash in", verdict.where, flush=True)
    return verdict

Loader.judge = judge
cli.main(sys.argv[1:])
"""


def by_tensorio(format, folder, seed):
    """When each bug was first hit."""
    loader = loaders.built("clang", format, loaders.ALL_BUGS, folder)
    words = [format, *loaders.SUBSETS[format], "--run", loader, "--jobs", 1, "--seed", seed, "--count", 10**9]
    command = [sys.executable, "-c", WATCHED, "fuzz", *map(str, words), "--seconds", str(SECONDS / 0.8)]
    started, found = time.perf_counter(), {}
    with subprocess.Popen(
        [*command, "--out", folder / "findings", "-f"], stdout=subprocess.PIPE, text=True, env=ENVIRONMENT, cwd=ROOT
    ) as run:
        for line in run.stdout:
            if (spent := time.perf_counter() - started) < SECONDS and line.startswith("crash in"):
                found.setdefault(line.split()[2], spent)
            if len(found) == 5 or spent >= SECONDS:
                run.terminate()
                break
    return sorted(found.values())


def valid_file(format):
    """A typical file: a few tensors and, where the format has any, some metadata."""
    subset = dict(zip(loaders.SUBSETS[format][::2], loaders.SUBSETS[format][1::2], strict=True))
    variants = {flag[2:]: labels.split(",") for flag, labels in subset.items()}
    examples = (fuzz.example(format, seed, ascii=True, **variants) for seed in range(100))
    (data,) = next(example for example in examples if len(example.tensors) >= 3).files.values()
    return data


def by_libfuzzer(format, folder, seed):
    corpus = folder / f"corpus-{format}-{seed}"
    corpus.mkdir()
    (corpus / "valid").write_bytes(valid_file(format))
    bugs, spent, found = loaders.ALL_BUGS, 0.0, []
    while bugs and spent < SECONDS:
        target = loaders.built("clang", format, bugs, folder, libfuzzer=True)
        # Its default limit on the length of an input is 4,096 bytes, which is too short to hold some of the bugs.
        command = [target, corpus, f"-seed={seed + 1}", "-max_len=65536", f"-artifact_prefix={folder}/"]
        started = time.perf_counter()
        try:
            ended = subprocess.run(command, capture_output=True, timeout=SECONDS - spent, env=ENVIRONMENT)
        except subprocess.TimeoutExpired:
            break
        spent += time.perf_counter() - started
        function = crashes.report_in(ended.stderr.decode(errors="replace")).frames[0].split()[0]
        bugs &= ~(1 << loaders.FUNCTIONS[format].index(function))
        found.append(spent)
    return found


def summary(trials):
    """The median time to the fifth bug, and how to show it."""
    median = statistics.median(times[4] if len(times) == 5 else float("inf") for times in trials)
    counts = ", ".join(str(len(times)) for times in trials)
    return median, f"{duration(median) if median < SECONDS else f'over {SECONDS:g} s'} (found {counts})"


def report(folder, only):
    print_row(["Five bugs in a loader of", "tensorio", "libFuzzer", "Their time / ours", "Goal"], heading=True)
    for format in loaders.SUBSETS if shutil.which("clang") else ():
        if only in format:
            ours, our_text = summary([by_tensorio(format, folder, seed) for seed in range(TRIALS)])
            theirs, their_text = summary([by_libfuzzer(format, folder, seed) for seed in range(TRIALS)])
            bound = "over " if theirs > SECONDS else "under " if ours > SECONDS else ""
            ratio = f"{bound}{min(theirs, SECONDS) / min(ours, SECONDS):.2f}x" if min(ours, theirs) < SECONDS else ""
            print_row([format, our_text, their_text, ratio, "2x"])
    print()
    print_row(["Format", "Cases made in a second"], heading=True)
    for format in registry.built_in():
        if only in format:
            series = cases(FormatSubject(format))
            next(series)
            started = time.process_time()
            made = len(list(islice(series, 80)))
            print_row([format, f"{made / (time.process_time() - started):,.0f}"])
