"""Reading the reports of real sanitizers, and telling bugs apart by them."""

import os
import shutil
import subprocess
import sys

import pytest

from tensorio.fuzz import crashes
from tensorio.fuzz.loader import sanitizer_options

PROGRAM = r"""#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static void fill(char *to, long at, long size) { memset(to + at, 1, size); }
static int deeper(int n) { volatile char pad[64]; pad[0] = n; return deeper(n + 1) + pad[0]; }
int main(int argc, char **argv) {
    char name[8], key[8], *block = malloc(8);
    long n = atol(argv[2]);
    if (*argv[1] == 'a') fill(name, 0, n);
    if (*argv[1] == 'b') fill(name, 0, n);
    if (*argv[1] == 'k') fill(key, 0, n);
    if (*argv[1] == 'h') fill(block, n, 1);
    if (*argv[1] == 'u') argc = 2147483647 + (int)n;
    if (*argv[1] == 's') assert(n == 0);
    if (*argv[1] == 'r') deeper(0);
    if (*argv[1] == 'f') fread(name, 1, n, fopen(argv[0], "rb"));
    free(block);
    return argc == 0;
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_reports_name_the_line_and_share_a_sign_only_within_a_bug(tmp_path, compiler):
    if sys.platform != "linux" or not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (tmp_path / "x.c").write_text(PROGRAM)
    command = [compiler, "-g", "-w", "-fsanitize=address,undefined", "x.c", "-o", "x"]
    if subprocess.run(command, cwd=tmp_path, capture_output=True).returncode:
        pytest.skip(f"needs the sanitizers of {compiler}")

    def report(*words):
        environment = os.environ | sanitizer_options(symbolize=True)
        ended = subprocess.run([tmp_path / "x", *map(str, words)], env=environment, capture_output=True, text=True)
        return crashes.report_in(ended.stderr)

    name, name_again, key = report("a", 9), report("b", 12), report("k", 9)
    near, far = report("h", 8), report("h", 1 << 46)
    assert report("a", 8) is None
    assert (name.kind, name.variable, name.frames[:2]) == (
        "stack-buffer-overflow",
        "name",
        ["fill x.c:5", "main x.c:10"],
    )
    assert near.kind != far.kind
    assert name.signs() & name_again.signs() and near.signs() & far.signs()
    assert not name.signs() & key.signs() and not name.signs() & far.signs()
    assert report("u", 1).kind == "signed integer overflow"
    assert report("s", 1).frames[0] == "main x.c:15"
    # `fread` is checked only once it has written, and by then a long one has wiped out the stack.
    short, long = report("f", 9), report("f", 3000)
    assert short.variable == "name" and short.signs() & name.signs() and short.signs() & long.signs()
    assert report("r", 0).frames == ["deeper"]


def test_a_message_loses_what_differs_from_case_to_case():
    first = crashes.last_words("warning\nload.c:12: tensor w/1 ('x') has 300 bytes at 0x1f, not F16\n", ["w/1"])
    assert first == "load.c:12: tensor _ ('_') has N bytes at N, not F16"
