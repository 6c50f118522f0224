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
_GLOBAL = re.compile(r"of global variable '([^']+)'")
_IN_FRAME = re.compile(r"at offset (\d+) in frame")
_LOCAL = re.compile(r"^\s*\[(\d+), (\d+)\) '([^'.]+)", re.MULTILINE)
_REGISTERS = re.compile(r"on address (0x\w+) at pc (0x\w+) bp (0x\w+)")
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
_LEAK = "memory-leak"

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


class SanitizerReport(NamedTuple):
    """What a sanitizer found. It holds no address, so it is the same in every run."""

    kind: str
    stack: tuple[Frame, ...]
    variable: str = ""
    """The stack or global variable that was overrun, if any."""
    origin: tuple[Frame, ...] = ()
    """The function that has that variable, or where the heap block that was overrun came from."""
    fingerprint: str = ""
    """What identifies an overrun of the stack even if it has wiped out the frames, so that there is no `stack`."""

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

        That is so if they overrun the same variable. Otherwise the innermost line must be the same. But it may lie in a
        helper, such as a function that copies bytes, so they must agree in its caller, its heap block or the kind too.
        """
        signs: set[tuple[str, ...]] = {("fingerprint", self.fingerprint)} if self.fingerprint else set()
        if not self.stack:
            return signs or {(self.kind,)}
        line, caller = [*self.frames, ""][:2]
        signs.add((line, "from", caller, "leak" if self.kind == _LEAK else ""))
        if self.variable:
            return signs | {("variable", self.variable, *map(str, self.origin[:1]))}
        return signs | {(line, " < ".join(map(str, _own(self.origin)[:2])) or self.kind)}


def _own(stack: tuple[Frame, ...]) -> list[Frame]:
    own = [
        frame for frame in stack if not (_LIBRARY_FUNCTION.match(frame.function) or _LIBRARY_FILE.search(frame.file))
    ]
    return own or list(stack)


def report_in(stderr: str) -> SanitizerReport | None:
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
        return SanitizerReport(_general(found["undefined"].partition(":")[0]), stack or (Frame("?", file, line),))
    summary = _SUMMARY.search(text)
    kind = _LEAK if found["tool"] == "LeakSanitizer" else summary[1] if summary else found["what"].split(" ")[0]
    kind = kind.rstrip(":")
    if in_frame := _IN_FRAME.search(text):
        origin = _stack_in(text[in_frame.end() :])
        return SanitizerReport(kind, stack, _local_at(text, int(in_frame[1])), origin, _fingerprint(text))
    variable = _GLOBAL.search(text)
    origin = _stack_in(text.partition("allocated by thread")[2])
    return SanitizerReport(kind, stack, variable[1] if variable else "", origin, _fingerprint(text))


def _local_at(text: str, offset: int) -> str:
    """The variable nearest to an offset in its frame. The sanitizer's own guess is off when a long write goes on."""
    gaps = [(max(int(start) - offset, offset - int(stop)), name) for start, stop, name in _LOCAL.findall(text)]
    return min(gaps)[1] if gaps else ""


def _fingerprint(text: str) -> str:
    """The instruction's place in its page, and the address relative to its frame. Neither varies between runs."""
    if not (found := _REGISTERS.search(text)) or "stack-buffer" not in text.partition("\n")[0]:
        return ""
    address, instruction, frame = (int(number, 16) for number in found.groups())
    return f"{instruction % 4096:x}{address - frame:+x}" if abs(address - frame) < 1 << 23 else ""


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
