"""What a format tells `tensorio.verify` about running one of its models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Port(NamedTuple):
    """An input or output of a model."""

    name: str
    dtype: str | None = None
    shape: Sequence[int | str | None] | None = None
    """A size that may change is a name or None. Axes with the same name have the same size."""
    hint: Sequence[int] | None = None
    """A shape that the model suggests but does not insist on."""
    scale: float = 0.0
    """If not 0, the port's integers stand for `scale * (value - zero_point)`."""
    zero_point: int = 0
    alias: str | None = None


class Runtime(NamedTuple):
    """How to run a model.

    `driver` is the path of a Python file that imports nothing of tensorio. Its `start()` imports the runtime and gives
    its name and version. Its `load(paths, settings)` gives a function from a list of inputs to a list of outputs.
    """

    driver: str
    install: str
    """What to give pip if the runtime is missing."""
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    settings: object = None
    """Anything that JSON can hold."""
    checks_shapes: bool = True
    """False if an input of the wrong size gives garbage instead of an error. No size is then guessed."""
    channels_last: bool = False
    """True if exporters move the channels of outputs to the last axis."""
    keeps_state: bool = False
    """True if a run's outputs may depend on the runs before it, as in a model for a stream of sound."""
