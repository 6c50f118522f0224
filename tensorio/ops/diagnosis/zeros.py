"""Finding where a run of zero bytes begins and ends."""

from __future__ import annotations

from tensorio.schemas import fields

LEAST_RUN = 4096
"""The shortest run that counts: one block of a disk."""
CAUSE = "as when a download or a copy reserves the space and then fails"
_LONGEST_STEP = 1 << 20


def _is_blank(chunk: bytes) -> bool:
    """Many times quicker than stripping the zeros."""
    return chunk == bytes(len(chunk))


def start_of_run(data: fields.Data, position: int) -> int:
    """Where the zeros begin that reach up to a position."""
    step = LEAST_RUN
    while position:
        first, step = max(position - step, 0), min(4 * step, _LONGEST_STEP)
        chunk = bytes(data[first:position])
        position = first if _is_blank(chunk) else first + len(chunk.rstrip(b"\0"))
        if position > first:
            break
    return position


def end_of_run(data: fields.Data, position: int) -> int:
    """Where the zeros end that begin at a position."""
    step = LEAST_RUN
    while position < len(data):
        chunk = bytes(data[position : position + step])
        rest = b"" if _is_blank(chunk) else chunk.lstrip(b"\0")
        position, step = position + len(chunk) - len(rest), min(4 * step, _LONGEST_STEP)
        if rest:
            break
    return position
