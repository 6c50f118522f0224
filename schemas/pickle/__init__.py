"""Python pickle

A program for a small stack machine, which leaves one value behind. PyTorch's checkpoints describe their contents so.

## Reading

Each opcode is one byte, and decides the layout of the argument after it. The machine has a stack of values, marks on
that stack, and a memo: a table of values by number, through which one value is used twice, or within itself.

Python imports what `GLOBAL` names, and calls it at `REDUCE`, so loading a pickle can run any code. tensorio imports and
calls nothing. A call stays a record of the name and the arguments.

## Source

`Lib/pickletools.py` and `Lib/pickle.py` in <https://github.com/python/cpython>, and PEPs 307, 3154 and 574.
"""

from construct import Struct

from ..fields import Surplus
from .opcodes import BY_CODE as BY_CODE
from .opcodes import CODES as CODES
from .opcodes import HIGHEST_PROTOCOL as HIGHEST_PROTOCOL
from .opcodes import LITERALS as LITERALS
from .opcodes import START as START
from .opcodes import OldText as OldText
from .opcodes import integer as integer
from .program import LONG_ARGUMENT as LONG_ARGUMENT
from .program import Opcodes as Opcodes
from .program import Program as Program

File = Struct(
    "opcodes" / Opcodes() * "The program.",
    "surplus" / Surplus() * "Nothing follows `STOP`.",
)

FILES = {"A pickle": File}
