"""`Draw`: the choices from which a field or a format makes an example. The fuzzer implements it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from construct import Construct

T = TypeVar("T")


class Draw(Protocol):
    """The choices from which examples are made. Each shrinks towards its first or smallest option."""

    unusual: bool
    """Whether to include forms that are legal but that a reference implementation refuses."""

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high` inclusive. Wide ranges favour their edges and small magnitudes."""

    def boolean(self) -> bool: ...

    def choice(self, options: Sequence[T]) -> T: ...

    def count(self, most: int = 4, least: int = 0) -> int:
        """How many of something to make. It falls to `least` once the example has grown large or deep."""

    def real(self, finite: bool = False) -> float:
        """A number that float32 holds exactly, edge values included."""

    def binary(self, size: int) -> bytes: ...

    def text(self, alphabet: str | None = None, least: int = 0, most: int = 8) -> str:
        """The default alphabet has UTF-8 sequences of every length, spaces, quotes and markup."""

    def names(self, count: int, alphabet: str | None = None) -> list[str]:
        """Distinct, non-empty texts."""

    def shape(self, least_rank: int = 0, most_rank: int = 4, least: int = 0) -> tuple[int, ...]:
        """A small shape with no dimension below `least`."""

    def array(self, dtype: Any, shape: Sequence[int], finite: bool = False) -> Any:
        """A numpy array of a dtype or dtype name; `object` gives `bytes` items."""

    def member(self, name: str, make: Callable[[], T]) -> T:
        """The value of a dialect's member `name`: what an override says for its path, or else what `make` draws."""

    def value(self, schema: Construct[Any, Any], overrides: Mapping[str, Any] | None = None, **params: Any) -> Any:
        """A value that `schema.build(value, **params)` accepts.

        `overrides` maps field paths without indexes (`layers.datasets.shape`; `layers[]` for each item of `layers`)
        to a constant, or to a function that is called with the field's context each time the field is needed.
        """
