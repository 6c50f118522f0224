"""Telling a crash from a refusal, and one bug from another, by a loader's exit code and what it wrote to stderr."""

from __future__ import annotations

import re
import signal
import sys
from collections import Counter
from typing import NamedTuple

_REPORT = re.compile(
    r"^(?:=+\d+=+\s*)?(?:ERROR|WARNING): (?P<tool>\w+Sanitizer): (?P<what>.*)"
    r"|^(?P<source>\S.*?:\d+)(?::\d+)?: runtime error: (?P<undefined>.*)",
    re.MULTILINE,
)
_SUMMARY = re.compile(r"^SUMMARY: \w+Sanitizer: ([A-Za-z][\w-]+)", re.MULTILINE)
_FRAME = re.compile(r"^\s*#(?P<number>\d+) (?:0x[0-9a-fA-F]+ +)?(?:in )?(?P<rest>.*?)(?: \(BuildId: \w+\))?\s*$", re.M)
_SOURCE = re.compile(r"(?P<function>.*?) (?P<file>(?:[A-Za-z]:\\|/)[^()]*?|\S+?):(?P<line>\d+)(?::\d+)?(?: \(.*\))?")
_MODULE = re.compile(r"(?P<function>.*?) ?\((?P<file>[^()]*)\+(?P<line>0x[0-9a-fA-F]+)\)")
_VARIABLE = re.compile(r"'([^']+)'(?: \(line \d+\))? <== Memory access|of global variable '([^']+)'")
# Frames of the sanitizers and of the C and C++ libraries. The bug lies in whatever called them.
_LIBRARY_FUNCTION = re.compile(
    r"_[_A-Z]|_start$|(\S+ )?std::|operator (new|delete)|(m|c|re)alloc$|free$|abort$|raise$|gsignal$|pthread_kill"
    r"|(mem(cpy|move|set|cmp|chr|mem)|str(n?(cpy|cat|cmp|len|dup)|r?chr|str|to[a-z]+)|ato[ifl]+|f?read|fwrite|fgets)$"
    r"|v?[fs]?n?(printf|scanf)(_common)?(\(|$)"
)
_LIBRARY_FILE = re.compile(
    r"sanitizer|sysdeps|compiler-rt|/usr/include/"
    r"|\b(lib([almt]|ub)san|libc|libstdc\+\+|libc\+\+)\.|clang_rt"
)
# One bad index gives any of these, depending on how far out it lands.
_MEMORY = re.compile(
    r"buffer-(over|under)flow|SEGV|BUS|access-violation|unknown-crash|-param|use-after"
    r"|out of bounds|insufficient space|misaligned"
)
_ALLOCATION = re.compile(r"allocation-size|out-of-memory|alloc-overflow|rss-limit")

# How a shell or a wrapper script reports SIGILL to SIGSEGV.
_SHELL_SIGNALS = range(128 + 4, 128 + 12)
_WINDOWS_EXCEPTIONS = {
    0x40000015: "abort",
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack buffer overrun",
    0xE0434352: "unhandled .NET exception",
    0xE06D7363: "unhandled C++ exception",
}
_WINDOWS_ABORT = re.compile(r"Assertion failed|abort\(\)|terminate (called|it in an unusual way)")
"""Some C runtimes exit with 3 on `abort`, which only such a message tells from a refusal."""
_WINDOWS_ERRORS = range(0xC0000000, 0xC1000000)
"""The system's own status codes. `return -1` gives 0xFFFFFFFF, which is not among them."""


class Frame(NamedTuple):
    function: str
    """Empty if the report was not symbolized."""
    file: str
    line: str
    """Without debug information, an offset in the program."""

    def __str__(self) -> str:
        name = re.split(r"[/\\]", self.file)[-1]
        return (
            f"{self.function.partition('(')[0]} {name}{'+' if self.line.startswith('0x') else ':'}{self.line}".strip()
        )


class Report(NamedTuple):
    """What a sanitizer found. It holds no address, so it is the same in every run."""

    kind: str
    stack: tuple[Frame, ...]
    variable: str
    """The stack or global variable that was overrun, if any."""
    allocation: tuple[Frame, ...]
    """Where the heap block that was overrun came from, if any."""

    @property
    def is_symbolized(self) -> bool:
        return not self.stack or any(frame.function for frame in self.stack)

    @property
    def frames(self) -> list[str]:
        """The loader's own, innermost first."""
        own = _own(self.stack)
        if self.kind == "stack-overflow" and own:  # the recursion is the bug, wherever the stack ran out
            calls = Counter(frame.function or str(frame) for frame in own)
            return [min(name for name, times in calls.items() if times > 1 or len(calls) == len(own))]
        return list(map(str, own))

    def signs(self) -> set[tuple[str, ...]]:
        """Two reports are of one bug if they share any of these.

        The innermost line must be the same. But that may lie in a helper, such as a function that copies bytes, so they
        must also agree in its caller, or in the buffer that was overrun, or have no buffer and be of the same kind.
        """
        family = "memory" if _MEMORY.search(self.kind) else "allocation" if _ALLOCATION.search(self.kind) else self.kind
        line, caller = [*self.frames, "", ""][:2]
        buffer = self.variable or " < ".join(map(str, _own(self.allocation)[:2]))
        return {(family, line, "from", caller), (family, line, "in", buffer) if buffer else (family, line, self.kind)}


def _own(stack: tuple[Frame, ...]) -> list[Frame]:
    own = [
        frame for frame in stack if not (_LIBRARY_FUNCTION.match(frame.function) or _LIBRARY_FILE.search(frame.file))
    ]
    return own or list(stack)


def report_in(stderr: str) -> Report | None:
    """The first report of a sanitizer."""
    found = _REPORT.search(stderr)
    if not found:
        return None
    text = stderr[found.start() :]
    if following := _REPORT.search(text, found.end() - found.start()):
        text = text[: following.start()]
    stack = _stack_in(text)
    if found["undefined"]:
        file, _, line = found["source"].rpartition(":")
        return Report(_general(found["undefined"].partition(":")[0]), stack or (Frame("?", file, line),), "", ())
    summary = _SUMMARY.search(text)
    kind = "memory-leak" if found["tool"] == "LeakSanitizer" else summary[1] if summary else found["what"].split(" ")[0]
    variable = _VARIABLE.search(text)
    allocation = _stack_in(text.partition("allocated by thread")[2])
    return Report(kind.rstrip(":"), stack, variable[1] or variable[2] if variable else "", allocation)


def _stack_in(text: str) -> tuple[Frame, ...]:
    """The first stack trace."""
    frames: list[Frame] = []
    for found in _FRAME.finditer(text):
        if frames and found["number"] == "0":
            break
        parts = _SOURCE.fullmatch(found["rest"]) or _MODULE.fullmatch(found["rest"])
        frames.append(Frame(parts["function"], parts["file"], parts["line"]) if parts else Frame(found["rest"], "", ""))
    return tuple(frames)


def death_of(code: int, stderr: str = "", windows: bool = sys.platform == "win32") -> str | None:
    """What killed a process with this exit code. None if it ended by itself."""
    if windows:
        code &= 0xFFFFFFFF
        if code == 3 and _WINDOWS_ABORT.search(stderr):
            return "abort"
        return _WINDOWS_EXCEPTIONS.get(code) or (f"exception {code:#X}" if code in _WINDOWS_ERRORS else None)
    if code >= 0 and code not in _SHELL_SIGNALS:
        return None
    number = -code if code < 0 else code - 128
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def last_words(stderr: str, names: list[str]) -> str:
    """The last line, without what differs from case to case: these `names`, numbers and quoted text."""
    for name in sorted(names, key=len, reverse=True):
        if name and name in stderr:
            whole = r"(?<!\w)" + re.escape(name) + r"(?!\w)"
            stderr = re.sub(whole, "_", stderr) if len(name) < 256 else stderr.replace(name, "_")
    return _general(stderr.strip().rpartition("\n")[2])[:160]


def _general(message: str) -> str:
    """A source line's number, as in `load.c:12:`, is kept. It tells one assertion from another."""
    message = re.sub(r"""(?<!\w)(['"]).*?\1(?!\w)""", "'_'", message)
    return re.sub(
        r"(\.\w+:\d+)|(?<![\w.])-?(?:0x[0-9a-fA-F]+|\d[\d,.]*)", lambda found: found[1] or "N", message
    ).strip()
