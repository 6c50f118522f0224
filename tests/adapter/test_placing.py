from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorio.adapter import placing, shards
from tensorio.schemas import fields

extents = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6)), max_size=6)


def test_payloads_are_aligned_from_their_start():
    offsets, data = placing.end_to_end([b"abc", b"", b"d"], 4, start=2, pad_last=True)
    assert (offsets, bytes(data)) == ([4, 8, 8], b"\0\0abc\0d\0\0\0")
    assert placing.first_misplaced([(4, 3), (8, 0), (8, 1)], 4, start=2) is None
    assert placing.first_misplaced([(4, 3), (7, 1)], 4, start=2) == (1, 8)


@given(extents)
def test_overlaps_are_those_that_comparing_all_pairs_finds(extents):
    covered = [set(range(start, start + size)) for start, size in extents]
    pairs = [pair for pair in combinations(range(len(extents)), 2) if covered[pair[0]] & covered[pair[1]]]
    assert placing.overlapping(extents) == {index for pair in pairs for index in pair}


@pytest.mark.parametrize("patches", [[(0, b"xx"), (1, b"y")], [(0, b"x"), (0, b"y")], [(3, b"xx")]])
def test_patches_that_collide_or_stick_out_are_an_error(patches):
    with pytest.raises(ValueError, match="overlaps"):
        fields.patched(b"abcd", patches)


def test_shards_hold_at_most_their_size_unless_one_item_is_larger():
    assert shards.cut([3, 3, 9, 1, 1, 1], int, 8) == [[3, 3], [9], [1, 1, 1]]
    assert shards.cut([3, 3, 1], int, 8, alignment=4) == [[3, 3], [1]]
