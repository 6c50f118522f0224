"""The `id=value` list that ends a layer's line in a text graph."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from ..fields import Draw, Limit, Malformed, Span, Table, Token
from . import types
from .notation import Number, Value, Values

IDS = range(32)
ARRAY_KEY = -23300
"""An array's key is this minus its id."""
MAX_TEXT = 255
"""The most bytes in a name or a string."""
_MAX_DIGITS = 127
_SINGLE = struct.Struct("<f")
_PAIR = rb'[^\s=]*="[^"]*"\S*|\S+'
_STRING = rb'"([^"\0\r\n]{0,%d})"|([A-Za-z][^\s\0]{0,%d})' % (MAX_TEXT, MAX_TEXT - 1)
_SUFFIXED_FLOAT = rb"(?<=[=,])([+-]?(?=[0-9]*+[.eE])(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)[fFlL](?=,|\Z)"
"""Such as `2.f`. Older releases of ncnn stop reading a float at the first character that is no part of one."""
_ABOUT_KEY = f"Which param of the layer this is. An array with a count has {ARRAY_KEY} - id here."
_ABOUT_VALUE = "An integer, a float, a string or an array, by its spelling."


class PairParser(dict[bytes, tuple[int, Value]]):
    """Reads param lists. A graph repeats few distinct pairs, so each is parsed once per parser."""

    old_spelling: bytes | None = None
    """The first pair with a float that only older releases of ncnn accept."""

    def pairs(self, text: bytes) -> Iterator[tuple[int, Value]]:
        """Each id with its value, in order. Raises `Malformed`."""
        return map(self.__getitem__, re.findall(_PAIR, text))

    def __missing__(self, word: bytes) -> tuple[int, Value]:
        key, _, text = word.partition(b"=")
        try:
            pair = self[word] = _pair(_number(key), text)
        except ValueError as error:
            if (newer := _without_suffixes(word)) != word:
                self.old_spelling = self.old_spelling or word
                return self[newer]
            raise Malformed(f"the param {word[:60].decode('utf-8', 'replace')!r} {error}") from None
        return pair


def _pair(key: Number, text: bytes) -> tuple[int, Value]:
    if type(key) is not int or not (key in IDS or ARRAY_KEY - key in IDS):
        raise ValueError(f"has an id outside 0 to {IDS[-1]}")
    if key < 0:
        count, *items = map(_number, text.split(b","))
        if type(count) is not int or count != len(items):
            raise ValueError(f"announces {count} values but has {len(items)}")
        return ARRAY_KEY - key, tuple(items)
    if text[:1].isalpha() or text[:1] == b'"':
        if not (match := re.fullmatch(_STRING, text)):
            raise ValueError(f"is not a closed string of at most {MAX_TEXT} bytes")
        return key, (match[2] or match[1]).decode("utf-8", "surrogateescape")
    if b"," not in text:
        return key, _number(text)
    items = [_number(item) for item in text.removesuffix(b",").split(b",")]
    if type(items[0]) is int and float in map(type, items):
        raise ValueError("starts with an integer, so it cannot hold a float")
    return key, tuple(map(type(items[0]), items))


def _number(text: bytes) -> Number:
    if len(text) > _MAX_DIGITS:
        raise ValueError(f"has a number of more than {_MAX_DIGITS} characters")
    try:
        number = int(text) if not text.strip(b"+-0123456789") else float(text)
    except ValueError:
        number = None
    if number is None or text.strip(b"+-0123456789.eE"):  # Python's own spellings, such as `inf` and `1_0`
        raise ValueError("is not of the form id=value, with a number, an array or a string")
    return _int32(number) if type(number) is int else _float32(number)


def _decimal(value: int) -> bytes:
    return b"%d" % value


def _int32(value: int) -> int:
    if not -(1 << 31) <= value < 1 << 31:
        raise ValueError("does not fit an int32")
    return value


def _float32(value: float) -> float:
    """`value` itself, if it rounds to a finite float32."""
    if not math.fabs(value) < 2.0**128 - 2.0**103:
        raise ValueError("is not a finite float32; ncnn writes an open bound as 3.402823e+38")
    return value


def spelled(params: Values) -> bytes:
    """Params as pnnx writes them: the keys sorted as text, and arrays with a count. Raises `Malformed`."""
    words = []
    for key in sorted(params, key=str):
        try:
            words.append(_spelled_pair(key, params[key]))
        except ValueError as error:
            raise Malformed(f"the param {key!r}={params[key]!r:.60} {error}") from None
    return b"".join(b" " + word for word in words)


def _spelled_pair(key: int, value: Value) -> bytes:
    if key not in IDS:
        raise ValueError(f"has an id outside 0 to {IDS[-1]}")
    if isinstance(value, tuple):
        return b"%d=%s" % (ARRAY_KEY - key, b",".join(map(_spelled_number, [len(value), *value])))
    if not isinstance(value, str):
        return b"%d=%s" % (key, _spelled_number(value))
    raw = value.encode("utf-8", "surrogateescape")
    text = raw if re.fullmatch(rb"[A-Za-z]\w*", raw) or (b'"' in raw and raw[:1].isalpha()) else b'"%s"' % raw
    if not re.fullmatch(_STRING, text):
        raise ValueError(f"is longer than {MAX_TEXT} bytes, or holds a quote, a line end or a NUL")
    return b"%d=%s" % (key, text)


def _spelled_number(value: Number) -> bytes:
    if isinstance(value, int):
        return b"%d" % _int32(value)
    if not isinstance(value, float):
        raise ValueError("is not a number, a string or a flat sequence of numbers")
    bits = _SINGLE.pack(_float32(value))
    (single,) = _SINGLE.unpack(bits)
    # Six or seven digits if they give the same float32, else nine; never more than old loaders' 15 characters.
    forms = [b"%g", b"%.9g"] if single == 0 or 1e-4 <= abs(single) < 1e6 else [b"%e"]
    texts = [text for form in forms if _SINGLE.pack(float(text := form % single)) == bits]
    text = next((text for text in texts if b"e" in text or len(text.partition(b".")[2]) <= 9), b"%.8e" % single)
    return re.sub(rb"e\+?(-?)0?", rb"e\1", text) if b"." in text else text + b".0"


def without(text: bytes, id: int) -> bytes:
    """A param list with every use of an id left out, and the rest as it is spelled."""
    parser = PairParser()
    return re.sub(rb"(?<!\s)\s++(%s)" % _PAIR, lambda match: b"" if parser[match[1]][0] == id else match[0], text)


def respelled(text: bytes) -> bytes:
    """A param list whose floats have no suffix of C's."""
    return re.sub(_PAIR, lambda match: _without_suffixes(match[0]), text)


def _without_suffixes(word: bytes) -> bytes:
    return word if re.match(rb'[^=]*=[A-Za-z"]', word) else re.sub(_SUFFIXED_FLOAT, rb"\1", word)


class ParamKey(int):
    """A param's key as it is stored, which shows its id and what the layer calls it."""

    text = ""

    @classmethod
    def of(cls, key: int, id: int, type: str) -> ParamKey:
        made, param = cls(key), types.params_of(type).get(id)
        made.text = f"{id} {param.name}" if param else str(id)
        if key != id:
            made.text += f" (as {key})"
        return made

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


class Params(Token):
    """The rest of the line of a layer of some `type`, as it is spelled. A `PairParser` gives the values."""

    mark = "text"

    def __init__(self, type: object) -> None:
        examples = [b"", b" 0=1", b"\t1=.5  2=+7 ", b" -23303=2,2.0,3 4=0.1, 5=1,2", b' 6=abc 7="two words" 6=1e-5']
        super().__init__(rb"(?:[ \t\v\f][^\r\n]*)?", "`id=value` pairs to the end of the line", examples, b"")
        self.args = (type,)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        text = draw.choice(self.examples)
        return text + spelled({draw.choice(IDS[:-2]): draw.real(finite=True)}) if draw.boolean() else text

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        parser = PairParser()
        for index, match in enumerate(re.finditer(_PAIR, self.read(data, start)[0])):
            id, value = parser[match[0]]
            key, _, spelling = match[0].partition(b"=")
            first, stop = start + match.start(), start + match.end()
            named = ParamKey.of(int(key), id, args[0])
            yield Span(first, first + len(key), f"[{index}].id", named, "tag", _decimal, docs=_ABOUT_KEY)
            mark, encode = ("dimension", _decimal) if isinstance(value, int) else ("text", None)
            yield Span(stop - len(spelling), stop, f"[{index}].value", value, mark, encode, docs=_ABOUT_VALUE)

    def limits(self) -> Iterable[Limit]:
        yield Limit(IDS[-1], "The highest id of a param.")
        yield Limit(MAX_TEXT, "The most bytes in a name or a string.")
        yield Limit(_MAX_DIGITS, "The most characters in a number.")

    def tables(self) -> Iterable[Table]:
        text = (
            f"Each pair follows spaces or tabs and has none around `=` or `,`. Ids are 0 to {IDS[-1]}, in any order; "
            "the last use of an id counts. "
            "A float where the layer wants an integer is ignored. An integer where it wants a float is converted, "
            "but releases before 1.0.20261020 take it as the float's bits. "
            f"A number has at most {_MAX_DIGITS} characters, and there is no infinity or NaN."
        )
        rows = [
            ("int32", "`0=-233`", "Decimal digits, with an optional sign."),
            ("float32", "`1=1.000000e-5`", "A number that holds `.`, `e` or `E`. Older releases also take `2.f`."),
            (
                "string",
                '`0=abc`, `6="a b"`',
                f"Starts with a letter, or is quoted. No escapes; {MAX_TEXT} bytes at most.",
            ),
            ("array", "`-23303=2,2.0,3.0`", f"The key is {ARRAY_KEY} - id. A count, then that many numbers."),
            ("array", "`3=2.0,3.0`, `10=0.1,`", "Numbers with at least one comma. The first sets the type."),
        ]
        yield Table("Params in a text graph", text, ["Type", "Example", "Rule"], rows)
