"""ZIP archive

Files end to end, each after a header, and then a directory of them. NumPy's `.npz`, PyTorch's checkpoints and
MediaPipe's `.task` bundles are ZIP archives, and a TensorFlow Lite model may end in one.

## Reading

A reader starts at the end record, which it finds by searching backwards. The directory lies just before the end
records, and is the authority on which members there are, in what order, and on their sizes and CRCs. Other bytes may
lie before and between the members. A member that the directory does not list has been deleted.

Offsets count from the start of the file or, if other data was put in front of a finished archive, from the start of
that archive. The difference between `directory_offset` and the directory's true place tells which.

## Source

`APPNOTE.TXT` of PKWARE, <https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT>.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from construct import (
    Bytes,
    Const,
    ConstructError,
    GreedyBytes,
    IfThenElse,
    Int16ul,
    Int32ul,
    Int64ul,
    Prefixed,
    Rebuild,
    Struct,
    Tell,
    len_,
    this,
)

from ..fields import (
    Data,
    Draw,
    Limit,
    Malformed,
    Marked,
    Payload,
    Repeat,
    Schema,
    Surplus,
    Token,
    View,
    option,
    window_of,
)
from . import extras as extras
from .extras import IN_ZIP64 as IN_ZIP64
from .members import DESCRIPTOR as DESCRIPTOR
from .members import ENCRYPTED as ENCRYPTED
from .members import MEMBER as MEMBER
from .members import NAMES
from .members import PROPERTIES as PROPERTIES
from .members import STREAMED as STREAMED
from .members import UTF8 as UTF8
from .members import Header as Header
from .members import Member as Member
from .members import Members as Members

STORED, DEFLATED, BZIP2, LZMA = 0, 8, 12, 14
METHODS = {STORED: "stored", DEFLATED: "deflate", BZIP2: "bzip2", LZMA: "LZMA"}
ENTRY, END64, LOCATOR, END = b"PK\1\2", b"PK\6\6", b"PK\6\7", b"PK\5\6"
VERSION_NEEDED = {STORED: 20, DEFLATED: 20, BZIP2: 46, LZMA: 63}
ZIP64_VERSION, NEWEST_VERSION = 45, 63
IS_FOLDER = 0x10
"""The attribute of MS-DOS."""
LZMA_PROPERTIES = slice(4, 9)
"""Where the contents of an LZMA member have its properties: after a version and their size, and before the stream."""
MAX_RATIO = 1032
MAX_EXCESS = 1 << 30
_TAILS = (1 << 10, 1 << 17)
"""How far from the end the end record is looked for: where it nearly always is, and then past the longest comment."""
_READ_AT_ONCE = 1 << 22

Entry = Struct(
    "signature" / Const(ENTRY) * "Starts an entry of the directory.",
    "version_made_by" / Int16ul * "The writer's ZIP version; the high byte is its system, 3 for Unix.",
    *PROPERTIES,
    "comment_size" / Rebuild(Marked("length", Int16ul), len_(this.comment)) * "In bytes.",
    "disk" / Int16ul * "Where the member starts, in an archive split over disks; else 0.",
    "internal_attributes" / Int16ul * "Bit 0: the member is text.",
    "external_attributes" / Int32ul * "From Unix, the high half is the file mode.",
    "offset" / Marked("offset", Int32ul) * "Where the member starts, or `0xFFFFFFFF` for the zip64 record's value.",
    *NAMES,
    "comment" / Bytes(this.comment_size) * "Free text.",
)

Directory = Repeat(Entry, ENTRY, "while an entry's signature follows")


def _totals(disk: Any, count: Any, offset: Any, size: Any) -> list[Any]:
    return [
        "disk" / disk * "0, unless the archive is split over disks.",
        "directory_disk" / disk * "Likewise 0.",
        "entries_here" / count * "The entries on this disk.",
        "entries" / Marked("count", count) * "The entries in the directory.",
        "directory_size" / size * "In bytes.",
        "directory_offset" / Marked("offset", offset) * "Where the directory starts.",
    ]


def _measured(number: Any, file: Any) -> Any:
    return Rebuild(Marked("length", number), file.directory_stop - file.directory_start)


Totals64 = Struct(
    "version_made_by" / Int16ul * "As in an entry.",
    "version_needed" / Int16ul * "45.",
    *_totals(Int32ul, Int64ul, Int64ul, _measured(Int64ul, this._._)),
    "extensions" / GreedyBytes * "Normally empty.",
)

Locator = Struct(
    "locator" / Const(LOCATOR) * "Starts the pointer to this record.",
    "disk" / Int32ul * "0.",
    "offset" / Int64ul * "Where this record starts.",
    "disks" / Int32ul * "1.",
)

End64 = Struct(
    "signature" / Const(END64) * "Starts the zip64 end record.",
    "totals" / Prefixed(Int64ul, Totals64) * "These take the place of those in `end`.",
    *Locator.subcons,
)

End = Struct(
    "signature" / Const(END) * "Starts the end record. An empty archive is this record alone.",
    *_totals(Int16ul, Int16ul, Int32ul, IfThenElse(len_(this._.end64) > 0, Int32ul, _measured(Int32ul, this._))),
    "comment" / Prefixed(Int16ul, GreedyBytes) * "Free text.",
)


_EndAndStop = Struct(*End.subcons, "stop" / Tell)
_LOCATOR_SIZE = Locator.sizeof()


def find_directory(data: Data, compiled: Callable[[Schema], Any] = lambda schema: schema) -> int | None:
    """Where the directory starts, by the last end record. None if there is no end record.

    `compiled` gives the parser for a schema, if there is a quicker one than the schema itself.
    """
    for size in _TAILS:
        first = max(len(data) - size, 0)
        buffer, base = window_of(data, first, size)
        tail = bytes(buffer[first - base :])
        position = len(tail)
        while (position := tail.rfind(END, 0, position)) >= 0:
            with suppress(ConstructError):
                end = compiled(_EndAndStop).parse(tail[position:], end64=[])
                stop, totals = position, end
                if tail.endswith(LOCATOR, 0, max(position - _LOCATOR_SIZE + len(LOCATOR), 0)):
                    stop = tail.rfind(END64, 0, position)
                    totals = compiled(End64).parse(tail[stop:])["totals"]
                start = first + stop - int(totals["directory_size"])
                # Unless only zeros follow, the signature may be a chance in the weights of a file that is cut off.
                is_last = not tail[position + end["stop"] :].strip(b"\0")
                has_entries = start == 0 or (start > 0 and bytes(data[start : start + len(ENTRY)]) == ENTRY)
                # Or it may end an archive that is stored within this one, as in the models of a MediaPipe bundle.
                is_displaced = not is_last and start > totals["directory_offset"]
                is_inner = is_displaced and bytes(data[:8]).lstrip(b"\0").startswith(MEMBER)
                if is_last or (has_entries and not is_inner):
                    return start
    return None


class Body(View):
    """All that precedes the directory. The option `directory_start` spares the search for it."""

    mark = ""

    def __init__(self) -> None:
        super().__init__()
        self.args = (option("directory_start", None),)

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        stop = find_directory(data) if args[0] is None else args[0]
        if stop is None:
            raise Malformed("the archive has no end record", len(data), kind="truncated", missing=1)
        if stop < start:
            raise Malformed(f"the end record makes the directory {start - stop:,} bytes longer than there is room for")
        window_of(data, stop, min(len(data) - stop, _READ_AT_ONCE))  # one request, where the file is remote
        return data[start:stop], stop

    def write(self, value: Any, /, *args: Any) -> Payload:
        return super().write(value)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return super().draw(draw)

    def describe(self) -> str:
        return "bytes up to the directory, which is found from the end"


_ENDING = [
    "directory_start" / Tell * "The offset reached so far.",
    "directory" / Directory * "One entry per member.",
    "directory_stop" / Tell * "The offset reached so far.",
    "end64" / Repeat(End64, END64, "if its signature follows") * "Once, if a total does not fit `end`. Else optional.",
    "end" / End * "A total that does not fit has all its bits set.",
]

File = Struct(
    "body" / Body() * "The members, at the offsets that the directory gives, and any other bytes around them.",
    *_ENDING,
    "padding" / Token(rb"\0*+", "zeros, if any", [b""], b"") * "From a writer that fills whole blocks, as bsdtar does.",
    "surplus" / Surplus() * "Nothing else follows the comment.",
)

FrontToBack = Struct("members" / Members * "The files in the archive.", *_ENDING)
"""For an archive whose end record is not found. It shows where the data is cut or damaged."""

FILES = {"The archive": File, "The members in its body": Members, "An extra field": extras.Extra}
LIMITS = [
    Limit(MAX_RATIO, "How many times its size a member may inflate to. Deflate can do no better."),
    Limit(MAX_EXCESS, "The bytes by which all bzip2 and LZMA members together may go beyond that ratio."),
]
