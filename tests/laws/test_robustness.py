"""Damaged files give a correct result or `tensorio.Error`, within a cap on time and memory.

TENSORIO_DAMAGED sets how many files per format are tried.
"""

import os
import random
import signal
import subprocess
import sys
import traceback

import pytest

import tensorio
from tensorio.adapter import registry
from tensorio.fuzz.choices import Subset, Tape
from tensorio.fuzz.samples import with_fault
from tensorio.fuzz.subjects import FormatSubject
from tests.support import ROOT, contents

SECONDS, MEMORY = 2, 2 << 30


def mutants(subject, example, chance):
    """Each with whether it is only a truncation."""
    for _ in range(4):
        if case := with_fault(subject, example, Tape(chance.random())):
            yield case.files, case.kind == "truncated"
    for turn in range(6):
        name = chance.choice(list(example.files))
        data = bytearray(example.files[name])
        for _ in range(chance.choice([1, 1, 2, 5]) if turn > 1 and data else 0):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 127, 128, 255, *b"09-,", chance.randrange(256)])
        yield example.files | {name: bytes(data if turn > 1 else data[: chance.randint(0, len(data))])}, turn < 2


def use(files, format, example, truncated):
    for options in ({"header_only": True}, {"strict": False}, {}):
        try:
            model = tensorio.open(files, format=format, **options)
            repr(model), repr(model.metadata)
            values = contents(model)
        except tensorio.Error as error:
            assert str(error)
        else:
            assert model.header_only or model.to_bytes() == {name: files[name] for name in model.files}
            assert options or not truncated or kept_all(format, values, example), "weights were lost unnoticed"
    assert all(finding.message for finding in tensorio.check(files, format=format).findings)


def kept_all(format, values, example):
    """Whether a cut lost no weights, or else left what is a whole, shorter file by the format's own rules."""
    if format in ("onnx", "netpbm"):  # no total length: a file may end after any top-level field, or any image
        before = list(contents(example.tensors).values())
        return all(value in before for value in values.values())
    return values == contents(example.tensors)


def campaign(format, count):
    import resource

    def too_slow(*_):
        raise SystemExit(f"{format}: seed {seed} took over {SECONDS} s\n{''.join(traceback.format_stack()[-8:])}")

    tensorio.codecs.dtype_of("bfloat16")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, too_slow)
    subject, tried, seed = FormatSubject(format, Subset(unusual=True)), 0, 0
    while tried < count:
        example = subject.specimen(Tape(seed := seed + 1))
        for files, truncated in mutants(subject, example, random.Random(seed)):
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                use(files, format, example, truncated)
            except Exception as error:
                error.add_note(f"seed {seed}: {files!r:.2000}")
                raise
            signal.setitimer(signal.ITIMER_PROF, 0)
            tried += 1
    print(tried)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs limits on address space and CPU time")
@pytest.mark.parametrize("format", registry.built_in())
def test_damaged_files_are_read_or_refused(format):
    count = int(os.environ.get("TENSORIO_DAMAGED", 150))
    script = f"from tests.laws.test_robustness import campaign; campaign({format!r}, {count})"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves address space
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert int(result.stdout) >= count
