"""Unreal Engine NNE: the descriptor of an ONNX model's external data

Unreal's importer keeps an ONNX model in a `UNNEModelData` asset as its file type (the extension, without the dot), the
`.onnx` bytes unchanged and, only if the model has external data, two named buffers:

- `OnnxExternalDataDescriptor` lists the external files. It is a serialised `TMap<FString, int64>`, laid out below.
- `OnnxExternalDataBytes` is those files, whole and end to end in the descriptor's order, with no padding.

A file starts at the sum of the sizes before it, and the sizes add up to the length of the second buffer. A tensor's
bytes start at its `offset` within the file that its `location` names. Unreal compares paths without regard to case, so
no two may differ only in that. There is no magic number and no version.

This layout was checked against Unreal's published source and against other readers of its archives, not inside Unreal.

## Source

`NNEEditorOnnxFileLoaderHelper.cpp` and `NNERuntimeORT.cpp` in Unreal Engine 5. For `FString`:
`CUE4Parse/UE4/Readers/FArchive.cs` in <https://github.com/FabianFG/CUE4Parse>.
"""

from collections.abc import Iterable
from typing import Any

from construct import Int32sl, Int64sl, Struct

from .fields import Bounded, Counted, Draw, Field, Malformed, Marked, Payload, Span, Surplus, short


class _SpelledText(str):
    """Text that was stored in another form than Unreal writes, and is rebuilt in that form."""

    wide = False


class FString(Field):
    """Unreal's string: one byte to a character if all are ASCII, else UTF-16."""

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        first = start + Int32sl.length
        if first > len(data):
            raise short(Int32sl.length, len(data) - start)
        length = int.from_bytes(data[start:first], "little", signed=True)
        stop = first + (-2 * length if length < 0 else length)
        if stop > len(data):
            raise short(stop - first, len(data) - first)
        text = str(data[first:stop], "utf-16-le" if length < 0 else "latin-1", "surrogatepass")
        if length and not text.endswith("\0"):
            raise Malformed("lacks the zero that ends a string")
        if length > 0 and not text.isascii():
            raise Malformed("has bytes above 127 in a string that is not UTF-16; readers disagree on what they mean")
        if length and (text == "\0" or (length < 0 and text.isascii())):
            spelled = _SpelledText(text[:-1])
            spelled.wide = length < 0
            return spelled, stop
        return text[:-1], stop

    def write(self, value: Any, /, *args: Any) -> Payload:
        if value == "" and not isinstance(value, _SpelledText):
            return Int32sl.build(0)
        wide = value.wide if isinstance(value, _SpelledText) else not str.isascii(value)
        raw: bytes = (value + "\0").encode("utf-16-le" if wide else "ascii", "surrogatepass")
        return Int32sl.build(-len(raw) // 2 if wide else len(raw)) + raw

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return draw.text()

    def describe(self) -> str:
        return (
            "int32 `n`, little-endian, then `n` ASCII bytes or, if `n` is negative, `-n` UTF-16LE code units; "
            "the last is zero, and an empty string is `n` = 0 alone"
        )

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        text, stop = self.read(data, start)
        first = start + Int32sl.length
        yield Span(start, first, ".length", Int32sl.parse(data[start:first]), "length", Int32sl.build)
        if first < stop:
            yield Span(first, stop, "", text, "text")


Entry = Struct(
    "path" / FString() * "The file's `location`, spelled as the model spells it.",
    "size" / Marked("length", Bounded(Int64sl, 0, 2**63 - 1)) * "The size of the whole file, in bytes.",
)

Descriptor = Struct(
    "entries" / Counted(Int32sl, Entry) * "The files, in the order in which `OnnxExternalDataBytes` holds them.",
    "surplus" / Surplus() * "Nothing follows.",
)

File = Descriptor
FILES = {"OnnxExternalDataDescriptor": Descriptor}
