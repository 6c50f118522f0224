"""The third-party corpus, through the checker that comes with it."""

import subprocess
import sys

from tests.support import ROOT, corpus_path


def test_every_case_gives_what_its_reference_implementation_reads():
    checker = corpus_path("../tools/check_corpus.py")
    result = subprocess.run([sys.executable, "-B", checker], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
