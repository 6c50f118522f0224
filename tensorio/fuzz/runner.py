"""Run someone's loader on generated cases, and shrink each case that it gets wrong."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from tensorio.errors import Error
from tensorio.fuzz.corpus import Case, cases
from tensorio.fuzz.damage import Subject
from tensorio.fuzz.shrinking import shrink
from tensorio.host import threads
from tensorio.schemas import fields

CRASH, HANG, REFUSED, ACCEPTED = "crash", "hang", "valid-refused", "fault-accepted"
_SHRINK_RUNS, _SHRINK_RUNS_FOR_A_HANG = 80, 6
_CRASH_CODES = range(128 + 4, 128 + 12)  # how a shell or a wrapper script reports SIGILL to SIGSEGV


class Finding(NamedTuple):
    """One way in which the loader went wrong, with the smallest case found for it and how often it was seen."""

    outcome: str
    case: Case
    detail: str
    seen: int = 1

    def record(self) -> dict[str, Any]:
        return {"outcome": self.outcome, "seen": self.seen, "detail": self.detail, **self.case.record()}


class Loader(NamedTuple):
    """A program that exits with 0 if it loads a file. `{}` in an argument stands for the entry's path."""

    command: Sequence[str]
    timeout: float

    def judge(self, case: Case) -> Finding | None:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
            code = self._run(case.write(folder), errors)
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
            last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        if code is None:
            return Finding(HANG, case, f"still running after {self.timeout:g} s")
        if code < 0 or code in _CRASH_CODES or code >= 0xC0000000:
            return Finding(CRASH, case, f"{signal.strsignal(-code) if code < 0 else f'exit code {code}'} {last_words}")
        if code and not case.fault:
            return Finding(REFUSED, case, f"exit code {code} {last_words}")
        return Finding(ACCEPTED, case, "") if not code and case.fault and case.fault.must_refuse else None

    def _run(self, entry: str, errors: Any) -> int | None:
        words = [word.replace("{}", entry) for word in self.command]
        if words == list(self.command):
            words.append(entry)
        # A sanitizer's report would otherwise exit with 1, like a refusal.
        environment = {"ASAN_OPTIONS": "abort_on_error=1", "UBSAN_OPTIONS": "halt_on_error=1:abort_on_error=1"}
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=environment | os.environ,
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot run {words[0]!r}: {error.strerror}") from error
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # whatever it started, too
            process.kill()
            process.wait()


def run(
    what: str | fields.Schema,
    command: Sequence[str],
    count: int = 100,
    seed: int = 0,
    *,
    timeout: float = 10.0,
    unusual: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> list[Finding]:
    """Run `command` on `count` cases of a format or a schema. Findings of the same outcome, fault and field are one."""
    if not command:
        raise Error("the command to run is empty")
    subject, loader = Subject(what, unusual), Loader(command, timeout)
    found: list[Finding | None] = []
    remaining = cases(subject, count, seed)
    while batch := list(islice(remaining, 8 * threads.CORES)):
        threads.spread(lambda case: found.append(loader.judge(case)), batch)
        if progress:
            progress(len(found), count)
    groups: dict[Any, list[Finding]] = {}
    for finding in sorted(filter(None, found), key=lambda finding: (finding.case.size, finding.case.name)):
        groups.setdefault(_group_of(finding), []).append(finding)
    shrunk: list[Finding] = []
    smallest = [group[0]._replace(seen=len(group)) for group in groups.values()]
    threads.spread(lambda finding: shrunk.append(_shrunk(finding, subject, loader)), smallest)
    return sorted(shrunk, key=lambda finding: (finding.outcome, finding.case.name))


def _group_of(finding: Finding) -> tuple[str, ...]:
    """A file can be cut anywhere for one reason, so for that fault the field does not count."""
    damaged = finding.case.fault
    return finding.outcome, *(damaged.fault[: 1 if damaged.kind == "truncated" else 2] if damaged else ())


def _shrunk(finding: Finding, subject: Subject, loader: Loader) -> Finding:
    def still_fails(case: Case) -> bool:
        nonlocal finding
        again = loader.judge(case)
        if again is None or again.outcome != finding.outcome:
            return False
        finding = again._replace(seen=finding.seen)
        return True

    shrink(finding.case, subject, still_fails, _SHRINK_RUNS_FOR_A_HANG if finding.outcome == HANG else _SHRINK_RUNS)
    return finding
