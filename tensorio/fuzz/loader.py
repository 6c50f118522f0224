"""Running someone's loader on a case, and judging what it did."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from tensorio.errors import Error
from tensorio.fuzz import crashes, outputs
from tensorio.fuzz.cases import Case
from tensorio.fuzz.damage import CUT, MISSING, Fault
from tensorio.fuzz.workspace import Workspace

CRASH, HANG, REFUSED, WRONG, ACCEPTED = OUTCOMES = "crash", "hang", "valid-refused", "wrong-values", "fault-accepted"
ENTRY, OUT = "{}", "{out}"
Sign = tuple[str, ...]

# By default some sanitizers go on after a report, or print no stack.
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "abort_on_error=1:handle_abort=1:handle_sigill=1:max_allocation_size_mb={megabytes}",
    "UBSAN_OPTIONS": "halt_on_error=1:abort_on_error=1:print_stacktrace=1",
    "MSAN_OPTIONS": "abort_on_error=1",
    "TSAN_OPTIONS": "halt_on_error=1:abort_on_error=1",
}
_MEGABYTES = 2049
"""A larger allocation for a small file is a finding, as in libFuzzer. The sanitizer would take seconds to grant it."""
_STDERR_KEPT = 1 << 15
"""Of a longer output, so many bytes are kept at each end."""


class Verdict(NamedTuple):
    """How a loader went wrong on a case."""

    outcome: str
    case: Case
    detail: str
    signs: frozenset[Sign]
    """Verdicts that share one of these are taken for one bug."""
    where: str = ""
    """The function and line of a crash."""
    stderr: str = ""


class _Exit(NamedTuple):
    code: int | None
    """None if it had to be stopped."""
    stderr: str
    difference: outputs.Difference | None


class Loader:
    """A program that exits with 0 if it loads a file. Use it in a `with` block; any thread may `judge`."""

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        if not command:
            raise Error("the command to run is empty")
        self.command = list(command) if any(ENTRY in word for word in command) else [*command, ENTRY]
        self.timeout = timeout
        self._has_hung = self._closed = False
        self._slowest = 0.0
        self._symbolized: dict[crashes.Report, crashes.Report] = {}
        self._running: set[subprocess.Popen[bytes]] = set()
        self._local = threading.local()
        self._environment = dict(os.environ)

    def __enter__(self) -> Loader:
        self._folder = tempfile.TemporaryDirectory(prefix="tensorio-fuzz-", ignore_cleanup_errors=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._folder.cleanup()

    def interrupt(self) -> None:
        """End the runs that are under way. They are in sessions of their own, which Ctrl-C does not reach."""
        self._closed = True
        for process in list(self._running):
            _kill(process)

    def words(self, entry: str, out: str) -> list[str]:
        return [entry.join(part.replace(OUT, out) for part in word.split(ENTRY)) for word in self.command]

    def shell_line(self, case: Case, entry: str, out: str) -> str:
        """The command as a user would type it, with the sanitizers' options."""
        options = sanitizer_options(True, case)
        if sys.platform == "win32":
            return "".join(f'set "{name}={value}"\n' for name, value in options.items()) + subprocess.list2cmdline(
                self.words(entry, out)
            )
        settings = [f"{name}={shlex.quote(value)}" for name, value in options.items()]
        return " ".join([*settings, shlex.join(self.words(entry, out))])

    def judge(self, case: Case, thorough: bool = False) -> Verdict | None:
        """None if the loader did right. Only a `thorough` run is sure of the full time and a symbolized stderr."""
        # Once a hang is known, more of them only add to its count, and are not worth the whole wait.
        hasty = self._has_hung and not thorough
        timeout = min(self.timeout, max(0.5, 10 * self._slowest)) if hasty else self.timeout
        ended = self._run(case, timeout, symbolize=thorough)
        report = crashes.report_in(ended.stderr)
        if report and not report.is_symbolized and not thorough:
            # Looking up names takes ten times as long as the run, so it is done once for each stack.
            if report not in self._symbolized:
                ended = self._run(case, self.timeout, symbolize=True)
                if named := crashes.report_in(ended.stderr):
                    self._symbolized[report] = named
            report = self._symbolized.get(report)
        verdict = _crash(case, report) if report else self._verdict(case, ended)
        return verdict and verdict._replace(stderr=ended.stderr)

    def _verdict(self, case: Case, ended: _Exit) -> Verdict | None:
        if ended.code is None:
            self._has_hung = True
            return Verdict(HANG, case, f"still running after {self.timeout:g} s", frozenset({(HANG,)}))
        death = crashes.death_of(ended.code, ended.stderr)
        if death or (ended.code and not case.fault):
            signed = ended.code - (1 << 32) if ended.code >> 31 == 1 else ended.code  # Windows has no negative codes
            outcome, how = CRASH if death else REFUSED, death or f"exit code {signed}"
            # The message may hold a name from the file. But a short name may also be just a word of the message.
            words = [crashes.last_words(ended.stderr, names) for names in ([], [*case.original, *case.tensors])]
            detail = f"{how}: {words[0]}" if words[0] else how
            return Verdict(outcome, case, detail, frozenset((outcome, how, text) for text in words))
        if ended.difference:
            return Verdict(WRONG, case, ended.difference.text, frozenset({(WRONG, ended.difference.kind)}))
        if not ended.code and case.fault and case.fault.rule:
            return Verdict(ACCEPTED, case, case.fault.rule[:160], _signs_of_missing_check(case.fault))
        return None

    def _run(self, case: Case, timeout: float, symbolize: bool) -> _Exit:
        if not hasattr(self._local, "workspace"):
            self._local.workspace = Workspace(self._folder.name)
        with self._local.workspace.holding(case) as folder, open(os.path.join(folder, "stderr"), "w+b") as errors:
            files, out = os.path.join(folder, "case", ""), os.path.join(folder, "out")
            words = self.words(files + next(iter(case.original)), os.path.join(out, "values"))
            environment = self._environment | sanitizer_options(symbolize, case)
            code = self._wait(self._start(words, errors, environment), timeout)
            compares = code == 0 and not case.fault and any(OUT in word for word in self.command)
            difference = outputs.difference(out, case.tensors) if compares else None
            # The folder's name is new each time, and must not make two runs differ.
            return _Exit(code, _text_of(errors).replace(files, "").replace(folder + os.sep, ""), difference)

    def _start(self, words: list[str], errors: IO[bytes], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        nowhere = subprocess.DEVNULL
        try:
            return subprocess.Popen(
                words, stdin=nowhere, stdout=nowhere, stderr=errors, env=environment, start_new_session=True
            )
        except OSError as error:
            raise Error(f"cannot run {words[0]!r}: {error.strerror}") from error

    def _wait(self, process: subprocess.Popen[bytes], timeout: float) -> int | None:
        # `Popen.wait` with a timeout polls, and would sleep longer than most loaders run.
        timer, started = threading.Timer(timeout, _kill, [process]), time.monotonic()
        self._running.add(process)
        try:
            timer.start()
            if not self._closed:
                process.wait()
        finally:
            timer.cancel()
            self._running.discard(process)
            _kill(process)  # and whatever it left behind
            process.wait()
        if self._closed:
            raise Error("the run was interrupted")
        if (took := time.monotonic() - started) >= timeout:
            return None
        self._slowest = max(self._slowest, took)
        return process.returncode


def sanitizer_options(symbolize: bool, case: Case | None = None) -> dict[str, str]:
    """Ours, then the user's, which win where both set an option."""
    # A real model needs more: 4-bit weights are eight times as large in float32.
    megabytes = _MEGABYTES + (8 * sum(map(len, case.original.values())) >> 20 if case else 0)
    quick = "" if symbolize else ":symbolize=0"
    return {
        name: f"{ours.format(megabytes=megabytes)}{quick}:{os.environ.get(name, '')}".rstrip(":")
        for name, ours in _SANITIZER_OPTIONS.items()
    }


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a process, and those that it started."""
    with suppress(OSError):
        if sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)
        elif process.returncode is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    process.kill()


def _text_of(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    data = file.read(2 * _STDERR_KEPT)
    if size > len(data):
        file.seek(size - _STDERR_KEPT)
        data = data[:_STDERR_KEPT] + b"\n[...]\n" + file.read(_STDERR_KEPT)
    return data.decode(errors="replace").replace("\r\n", "\n")


def _crash(case: Case, report: crashes.Report) -> Verdict:
    frames = report.frames
    detail = report.kind + (f" of {report.variable!r}" if report.variable else "")
    detail += f", called from {frames[1]}" if len(frames) > 1 else ""
    return Verdict(CRASH, case, detail, frozenset((CRASH, *sign) for sign in report.signs()), "".join(frames[:1]))


def _signs_of_missing_check(fault: Fault) -> frozenset[Sign]:
    """One missing check lets through all the faults of a field, and all that break the same rule."""
    if fault.kind in (CUT, MISSING):  # a file can be cut anywhere for one reason
        return frozenset({(ACCEPTED, fault.kind)})
    return frozenset({(ACCEPTED, "field", fault.pattern), (ACCEPTED, "rule", crashes.last_words(fault.rule, []))})
