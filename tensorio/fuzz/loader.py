"""Running someone's loader on a case, and judging what it did."""

from __future__ import annotations

import faulthandler
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.fuzz import crashes, outputs
from tensorio.fuzz.cases import Case
from tensorio.fuzz.corpus import write_files
from tensorio.fuzz.damage import CUT, MISSING, Fault
from tensorio.schemas import fields
from tensorio.tensor import as_array

CRASH, HANG, REFUSED, WRONG, ACCEPTED = OUTCOMES = "crash", "hang", "valid-refused", "wrong-values", "fault-accepted"
ENTRY, OUT = "{}", "{out}"
Sign = tuple[str, ...]
ReadFunction = Callable[[str], Any]
_Loaded = tuple[int | None, outputs.OutputMismatch | None]
"""The exit code, and how the values are wrong."""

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


class Failure(NamedTuple):
    """How a loader went wrong on a case."""

    outcome: str
    case: Case
    detail: str
    signs: frozenset[Sign]
    """Failures that share one of these are taken for one bug."""
    where: str = ""
    """The function and line of a crash."""
    stderr: str = ""


class _Exit(NamedTuple):
    code: int | None
    """None if it had to be stopped."""
    stderr: str
    difference: outputs.OutputMismatch | None


class Loader:
    """What is tested. Any thread may `judge`. Cases are written to temporary folders inside `folder`."""

    command: list[str] | None = None

    def __init__(self, folder: str, timeout: float) -> None:
        self.timeout = timeout
        self._folder = folder
        self._has_hung = False
        self._slowest = 0.0
        self._symbolized: dict[crashes.SanitizerReport, crashes.SanitizerReport] = {}
        self._local = threading.local()

    def interrupt(self) -> None:
        """End the runs that are under way."""

    def _load(self, case: Case, entry: str, out: str, errors: IO[bytes], timeout: float, symbolize: bool) -> _Loaded:
        """Load the file `entry`. What the loader says goes to `errors`."""
        raise NotImplementedError

    def judge(self, case: Case, thorough: bool = False) -> Failure | None:
        """None if the loader did right. Only a `thorough` run is sure of the full time and a symbolized stderr."""
        # Once a hang is known, more of them only add to its count, and are not worth the whole wait.
        is_hurried = self._has_hung and not thorough
        timeout = min(self.timeout, max(0.5, 10 * self._slowest)) if is_hurried else self.timeout
        ended = self._run(case, timeout, symbolize=thorough)
        report = crashes.report_in(ended.stderr)
        if report and not report.is_symbolized and not thorough:
            # Looking up names takes ten times as long as the run, so it is done once for each stack.
            if report not in self._symbolized:
                ended = self._run(case, self.timeout, symbolize=True)
                if named := crashes.report_in(ended.stderr):
                    self._symbolized[report] = named
            report = self._symbolized.get(report)
        failure = _crash(case, report) if report else self._failure(case, ended)
        return failure and failure._replace(stderr=ended.stderr)

    def _failure(self, case: Case, ended: _Exit) -> Failure | None:
        if ended.code is None:
            self._has_hung = True
            return Failure(HANG, case, f"still running after {self.timeout:g} s", frozenset({(HANG,)}))
        death = crashes.death_of(ended.code, ended.stderr)
        if death or (ended.code and not case.fault):
            signed = ended.code - (1 << 32) if ended.code >> 31 == 1 else ended.code  # Windows has no negative codes
            outcome, how = CRASH if death else REFUSED, death or (f"exit code {signed}" if self.command else "")
            # The message may hold a name from the file. But a short name may also be just a word of the message.
            words = [crashes.last_words(ended.stderr, names) for names in ([], [*case.original, *case.tensors])]
            detail = ": ".join(filter(None, [how, words[0]]))
            return Failure(outcome, case, detail, frozenset((outcome, how, text) for text in words))
        if ended.difference:
            return Failure(WRONG, case, ended.difference.text, frozenset({(WRONG, ended.difference.kind)}))
        if not ended.code and case.fault and case.fault.rule:
            return Failure(ACCEPTED, case, case.fault.rule[:160], _signs_of_missing_check(case.fault))
        return None

    def _run(self, case: Case, timeout: float, symbolize: bool) -> _Exit:
        if not hasattr(self._local, "workspace"):
            self._local.workspace = Workspace(self._folder)
        with self._local.workspace.holding(case) as folder, open(os.path.join(folder, "stderr"), "w+b") as errors:
            files, out, started = os.path.join(folder, "case", ""), os.path.join(folder, "out"), time.monotonic()
            code, difference = self._load(case, files + next(iter(case.original)), out, errors, timeout, symbolize)
            if code is not None:
                self._slowest = max(self._slowest, time.monotonic() - started)
            # The folder's name is new each time, and must not make two runs differ.
            return _Exit(code, _text_of(errors).replace(files, "").replace(folder + os.sep, ""), difference)


class LoaderCommand(Loader):
    """A command that exits with 0 if it loads a file."""

    command: list[str]

    def __init__(self, command: str | Sequence[str], folder: str, timeout: float) -> None:
        super().__init__(folder, timeout)
        words = _split(command) if isinstance(command, str) else list(map(os.fspath, command))
        if not words:
            raise Error("the command to run is empty")
        self.command = words if any(ENTRY in word for word in words) else [*words, ENTRY]
        self._closed = False
        self._running: set[subprocess.Popen[bytes]] = set()
        self._environment = dict(os.environ)

    def interrupt(self) -> None:
        # The runs are in sessions of their own, which Ctrl-C does not reach.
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

    def _load(self, case: Case, entry: str, out: str, errors: IO[bytes], timeout: float, symbolize: bool) -> _Loaded:
        words = self.words(entry, os.path.join(out, "values"))
        code = self._wait(self._start(words, errors, self._environment | sanitizer_options(symbolize, case)), timeout)
        compares = code == 0 and not case.fault and any(OUT in word for word in self.command)
        return code, outputs.difference(out, case.tensors) if compares else None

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
        return None if time.monotonic() - started >= timeout else process.returncode


class Function(Loader):
    """A Python function from a path to arrays by name. It refuses a file by raising an exception."""

    def __init__(self, read: ReadFunction, folder: str, timeout: float) -> None:
        super().__init__(folder, timeout)
        self._read = read

    def _load(self, case: Case, entry: str, out: str, errors: IO[bytes], timeout: float, symbolize: bool) -> _Loaded:
        if sys.platform != "win32" and ((code := self._load_in_child(entry, errors, timeout)) != 0 or case.fault):
            return code, None
        # A valid file that the child survived is read here too, for its values. Later children inherit the imports.
        if (arrays := self._arrays(entry, errors)) is None:
            return 1, None
        return 0, None if case.fault else outputs.difference_of_result(arrays, case.tensors)

    def _arrays(self, entry: str, errors: IO[bytes]) -> dict[str, Array] | None:
        try:
            result = self._read(entry)
            named = result if hasattr(result, "items") else {} if result is None else {"": result}
            return {name: as_array(name, value) for name, value in named.items()}
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust extension is no `Exception`
            # Failures are grouped by the last line, so that has the error's type and the start of its message.
            summary = f"{type(error).__name__}: {error}".partition("\n")[0]
            os.write(errors.fileno(), f"{traceback.format_exc()}\n{summary}\n".encode(errors="replace"))
            return None

    def _load_in_child(self, entry: str, errors: IO[bytes], timeout: float) -> int | None:
        """A file may crash native code or make it loop, which must not take the caller along."""
        assert sys.platform != "win32"
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            child = os.fork()
        if not child:
            code = 1
            try:
                os.dup2(errors.fileno(), 2)
                faulthandler.disable()  # pytest's would report the crash as its own
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, timeout)
                code = int(self._arrays(entry, errors) is None)
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return None if code == -signal.SIGALRM else code


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise Error(f"cannot split the command into words: {error}") from None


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


def _crash(case: Case, report: crashes.SanitizerReport) -> Failure:
    frames = report.frames
    detail = report.kind + (f" of {report.variable!r}" if report.variable else "")
    detail += f", called from {frames[1]}" if len(frames) > 1 else ""
    return Failure(CRASH, case, detail, frozenset((CRASH, *sign) for sign in report.signs()), "".join(frames[:1]))


def _signs_of_missing_check(fault: Fault) -> frozenset[Sign]:
    """One missing check lets through all the faults of a field, and all that break the same rule."""
    if fault.kind in (CUT, MISSING):  # a file can be cut anywhere for one reason
        return frozenset({(ACCEPTED, fault.kind)})
    return frozenset({(ACCEPTED, "field", fault.pattern), (ACCEPTED, "rule", crashes.last_words(fault.rule, []))})


class Workspace:
    """The folder in which one worker's loader finds one case after another.

    A large file of a real model is copied here once, and a fault is patched into it and out again.
    """

    def __init__(self, parent: str) -> None:
        self._root = tempfile.mkdtemp(dir=parent)
        self._spare: dict[str, tuple[fields.Payload, str]] = {}
        """By a file's name, its undamaged bytes and where a copy of them waits."""

    @contextmanager
    def holding(self, case: Case) -> Iterator[str]:
        """A new folder in which `case` holds the case's files and `out` is empty."""
        folder, files = tempfile.mkdtemp(dir=self._root), case.files
        os.mkdir(os.path.join(folder, "out"))
        reused = [name for name in files if _can_be_patched(case, name)]
        write_files(os.path.join(folder, "case"), {name: files[name] for name in files if name not in reused})
        stamps = {name: self._bring(case, name, os.path.join(folder, "case")) for name in reused}
        try:
            yield folder
        finally:
            for name, stamp in stamps.items():
                with suppress(OSError):  # the loader has removed the file, or something still holds it
                    self._put_away(case, name, os.path.join(folder, "case", name), stamp)
            shutil.rmtree(folder, ignore_errors=True)

    def _bring(self, case: Case, name: str, folder: str) -> tuple[int, int]:
        path = os.path.join(folder, name)
        data, spare = self._spare.pop(name, (None, ""))
        if data is case.original[name]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(spare, path)
        else:
            write_files(folder, {name: case.original[name]})
        if case.fault and case.fault.file == name:
            _patch(path, [(edit.start, edit.data) for edit in case.fault.edits])
        os.utime(path, (0, 0))  # so that a write by the loader shows, however coarse the clock is
        return _stamp(path)

    def _put_away(self, case: Case, name: str, path: str, stamp: tuple[int, int]) -> None:
        if _stamp(path) != stamp:
            return
        if case.fault and case.fault.file == name:
            data = case.original[name]
            _patch(path, [(edit.start, bytes(data[edit.start : edit.stop])) for edit in case.fault.edits])
        spare = os.path.join(self._root, "spare", name)
        os.makedirs(os.path.dirname(spare), exist_ok=True)
        os.replace(path, spare)
        self._spare[name] = case.original[name], spare


def _can_be_patched(case: Case, name: str) -> bool:
    """Whether the file is a large one of a real model, and the fault moves none of its bytes."""
    edits = case.fault.edits if case.fault and case.fault.file == name else ()
    in_place = all(len(edit.data) == edit.stop - edit.start for edit in edits)
    return in_place and isinstance(case.original[name], fields.Region)


def _patch(path: str, patches: Iterable[tuple[int, bytes]]) -> None:
    with open(path, "r+b") as file:
        for start, data in patches:
            file.seek(start)
            file.write(data)


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
