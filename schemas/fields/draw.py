"""`Draw`: the choices from which a field or a format makes an example. The fuzzer implements it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from construct import Construct
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


class Draw(Protocol):
    """The choices from which examples are made. Each shrinks towards its first or smallest option.

    `count`, `size`, `text`, `names` and `shape` give small results. In a large example, one call of them gives a large
    one instead. Their `most` is a hard limit, so leave it out unless the format has one.
    """

    @property
    def unusual(self) -> bool:
        """Whether to include forms that are legal but that a reference implementation refuses."""

    @property
    def ordinary(self) -> bool:
        """Whether to make only what the reference writer does by default. `variant` sees to that itself."""

    @property
    def runnable(self) -> bool:
        """Whether the format's runtime must be able to execute the model, and not only load it."""

    @property
    def ascii(self) -> bool:
        """Whether all names must be ASCII. `text` and `names` see to that themselves."""

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high` inclusive. Wide ranges favour their edges and small magnitudes."""

    def boolean(self) -> bool: ...

    def choice(self, options: Sequence[T]) -> T: ...

    def variant(self, axis: str, options: Sequence[T], label: Callable[[T], object] = str) -> T:
        """A `choice` that a loader may support only in part. The example carries the option's `label`.

        The first option is the only one in an `ordinary` example, which may have any of numpy's real dtypes though.
        Users can narrow any axis by its labels. The usual ones are `dtype` (numpy's name, or the format's own for a
        quantized type), `version`, and `entry` (the suffix of the entry file, such as `.param.bin`).
        If they have ruled out every option, the fuzzer abandons this example and draws another.
        """

    def feature(self, axis: str, one_in: int = 2) -> bool:
        """A `variant` with the labels `no` and `yes`: whether to use something that a loader may not support."""

    def count(self, most: int | None = None, least: int = 0) -> int:
        """How many of something to make: a few, or hundreds. It falls to `least` once the example is big or deep."""

    def size(self, most: int | None = None, least: int = 1) -> int:
        """A length of cheap things, such as a dimension or a run of bytes: a few, or around 2^6, 2^8, 2^12 or 2^16."""

    def real(self, finite: bool = False) -> float:
        """A number that float32 holds exactly, edge values included."""

    def binary(self, size: int) -> bytes: ...

    def text(self, alphabet: str | None = None, least: int = 0, most: int | None = None) -> str:
        """A few characters, or as many as a large `size`. `most` counts bytes of UTF-8.

        The default alphabet has UTF-8 sequences of every length, spaces, quotes and markup.
        """

    def names(self, count: int, alphabet: str | None = None, most: int | None = None) -> list[str]:
        """Distinct, non-empty texts."""

    def shape(self, least_rank: int = 0, most_rank: int | None = None, least: int = 0) -> tuple[int, ...]:
        """A shape with no dimension below `least`. A large one has a rank of up to 32, or one long dimension."""

    def array(self, dtype: DTypeLike, shape: Sequence[int], finite: bool = False) -> NDArray[Any]:
        """A numpy array of a dtype or dtype name; `object` gives `bytes` items."""

    def member(self, name: str, make: Callable[[], T]) -> T:
        """The value of a dialect's member `name`: what an override says for its path, or else what `make` draws."""

    def value(
        self, schema: Construct[Any, Any], overrides: Mapping[str, object] | None = None, **params: object
    ) -> Any:
        """A value that `schema.build(value, **params)` accepts.

        `overrides` maps field paths without indexes (`layers.datasets.shape`; `layers[]` for each item of `layers`)
        to a constant, or to a function that is called with the field's context each time the field is needed.
        A path goes on into a dialect by the names of its members (`header.*.shape`).
        """
