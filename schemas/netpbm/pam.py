"""The header of a PAM image: lines of a keyword and a value, in any order."""

from __future__ import annotations

from typing import Any

from construct import Struct, Switch, Tell, this

from ..fields import Bounded, Decimal, Draw, Malformed, Mapped, Marked, Repeat, Token, Word
from .leaves import MAX_DIMENSION, MAX_MAXVAL

MAX_LINES = 10_000
NUMBERS = {"WIDTH": MAX_DIMENSION, "HEIGHT": MAX_DIMENSION, "DEPTH": MAX_DIMENSION, "MAXVAL": MAX_MAXVAL}
"""The keywords that a header has once each, with their greatest values."""
TUPLE_TYPE, COMMENT, BLANK = "TUPLTYPE", "#", ""

_SPACE = rb"[^\S\n]*+"
_END = _SPACE + rb"ENDHDR(?:[^\S\n][^\n]*+)?\n"


def _space(default: bytes) -> Token:
    return Token(_SPACE, "spaces, if any", [default, b" \t"], default)


_Keyword = Word(
    rb"(?:%s|%s)(?=\s|\Z)|#|(?=\n)|\Z" % ("|".join(NUMBERS).encode(), TUPLE_TYPE.encode()),
    f"one of {', '.join(NUMBERS)}, {TUPLE_TYPE}, ENDHDR and #, or nothing",
    [*NUMBERS, TUPLE_TYPE, COMMENT, BLANK],
)
_Text = Word(rb"(?:[^\S\n]*+\S++)*+", "one line of text", ["OWN", "a comment"])
_VALUES: dict[str, Any] = {
    **{keyword: Marked("dimension", Bounded(Decimal(), 1, most)) for keyword, most in NUMBERS.items()},
    **dict.fromkeys([TUPLE_TYPE, COMMENT], _Text),
    BLANK: Word(b"", "nothing", [""]),
}
_LineEnd = Token(_SPACE + rb"\n", "the end of the line", [b"\n", b" \n"], b"\n")

PamLine = Struct(
    "start" / Tell * "Where the line starts.",
    "indent" / _space(b"") * "Usually none.",
    "keyword" / _Keyword * "`WIDTH`, `HEIGHT`, `DEPTH` (samples per pixel) and `MAXVAL` occur once each.",
    "gap" / _space(b" ") * "Usually one.",
    "value" / Switch(this.keyword, _VALUES) * "Tuple types, such as `RGB_ALPHA`, are joined with a space.",
    "end" / _LineEnd * "LF.",
)

PamLines = Struct(
    "after_magic"
    / Token(_SPACE + rb"\n", "LF (an xv thumbnail, another format, has text here)", [b"\n"], b"\n")
    * "LF.",
    "lines" / Repeat(PamLine, rb"(?!%s)" % _END, "until `ENDHDR`", limit=MAX_LINES) * "In any order.",
    "last" / Token(_END, "`ENDHDR` and LF", [b"ENDHDR\n"], b"ENDHDR\n") * "The raster follows at once.",
)


def _facts(text: Any) -> dict[str, Any]:
    """What the lines say, under keys in lower case, and the lines themselves as `text`."""
    numbers: dict[str, Any] = {}
    for line in text["lines"]:
        if line["keyword"].lower() in numbers:
            raise Malformed(f"the keyword {line['keyword']} is repeated", line.get("start"))
        if line["keyword"] in NUMBERS:
            numbers[line["keyword"].lower()] = line["value"]
    for keyword in NUMBERS:
        if keyword.lower() not in numbers:
            raise Malformed(f"has no {keyword} line")

    def values(keyword: str) -> list[str]:
        return [line["value"] for line in text["lines"] if line["keyword"] == keyword]

    return numbers | {"tupltype": " ".join(values(TUPLE_TYPE)), "comments": values(COMMENT), "text": text}


def _text(facts: Any) -> Any:
    """The lines that were read if they still say what the facts do, and otherwise new ones."""
    if "text" in facts and _facts(facts["text"]) == facts:
        return facts["text"]
    pairs = [(COMMENT, comment.strip()) for comment in facts.get("comments", ())]
    pairs += [(keyword, facts[keyword.lower()]) for keyword in NUMBERS]
    pairs += [(TUPLE_TYPE, facts["tupltype"])] if facts.get("tupltype") else []
    return {"lines": [{"keyword": keyword, "value": value} for keyword, value in pairs]}


def _drawn(draw: Draw) -> dict[str, Any]:
    numbers = {keyword: draw.integer(1, 5 if most == MAX_DIMENSION else most) for keyword, most in NUMBERS.items()}
    lines = [draw.value(PamLine, {"keyword": word, "gap": b" ", "value": number}) for word, number in numbers.items()]
    for _ in range(draw.count(2)):
        keyword = draw.choice([BLANK, COMMENT, TUPLE_TYPE])
        plain = {"indent": b"", "gap": b" " if keyword else b"", "end": b"\n"}
        lines.append(draw.value(PamLine, {"keyword": keyword, **plain}))
    turn = draw.integer(0, 3)
    return _facts({"lines": lines[turn:] + lines[:turn]})


Pam = Mapped(PamLines, _facts, _text, "a `PamLines`", _drawn)
