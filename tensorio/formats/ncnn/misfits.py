"""What to say when the weights do not fit the graph."""

from __future__ import annotations

from collections.abc import Sequence

from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.formats.ncnn.layers import Record
from tensorio.formats.ncnn.plan import Plan
from tensorio.schemas import fields, ncnn


def reword(error: FormatError, plan: Plan, data: fields.Data, has_rest: bool) -> None:
    """Put an error in weights that are too short or too long in terms of layers. `has_rest`: text follows the graph."""
    blobs = compile(ncnn.Weights).parse(data, slots=plan.slots, strict=False, partial=True)["blobs"]
    whole = [blob for blob in blobs if blob["offset"] + blob["size"] + -blob["size"] % 4 <= len(data)]
    if len(whole) < len(plan.slots):
        error.field = error.tensor = name = plan.names[len(whole)]
        error.missing += sum(ncnn.weights.whole_size(slot, "int8") for slot in plan.slots[len(whole) + 1 :])
        error.cause = f"the weights end within {plan.owners[name]}, at least {error.missing:,} bytes too early"
    elif whole:
        error.cause += f", after {plan.owners[plan.names[-1]]}, the last with weights"
    notes = [error.cause, *doubts(plan, blobs)]
    if has_rest:
        notes.append(f"The graph goes on after the {len(plan.steps):,} layers that its second line announces")
    error.cause = ". ".join([*notes, "The two files may not belong together"])
    error.args = (error.cause,)


def doubts(plan: Plan, blobs: Sequence[Record]) -> list[str]:
    """Reasons to think that the blobs were not found where they lie."""
    found = []
    for name, blob in zip(plan.names, blobs, strict=False):
        if ncnn.weights.has_codebook(blob["tag"]) and blob["tag"] != ncnn.weights.CODEBOOK_TAG:
            found.append(
                f"The first that looks wrong is {plan.owners[name]}: 0x{blob['tag']:08X} is no known storage tag"
            )
            break
    if custom := plan.undeclared_types():
        listed = ", ".join(map(repr, custom[:10]))
        found.append(
            f"Custom layers were taken to have no weights ({listed}); in Python, the option `custom` declares any"
        )
    return found
