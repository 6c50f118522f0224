"""Archives for the fuzzer."""

from __future__ import annotations

from tensorio.formats.archive.write import NEW_ENTRY, Style
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip


def style(draw: fields.Draw) -> Style:
    """A way to write headers, with drawn values in the fields that nothing else decides."""
    fixed = {key: NEW_ENTRY[key] for key in ("flags", "disk", "external_attributes", "name", "extra")}
    drawn = draw.value(pkzip.Entry, {**fixed, "comment": b"a note" if draw.feature("comments") else b""})
    return Style(
        wide=draw.variant("zip64", [pkzip.IN_ZIP64, 0], lambda wide: "no" if wide else "yes"),
        streamed=draw.feature("descriptors"),
        comment=b"a comment" if draw.feature("comments") else b"",
        template=drawn,
    )
