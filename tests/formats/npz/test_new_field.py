import pytest

from tests.support.new_field import assert_found_everywhere

STILL_ALIGNED = """
tensorio.save("a.npz", {"n" * length: np.ones(length) for length in range(1, 9)})
assert {tensor.offset % 64 for tensor in tensorio.open("a.npz").tensors.values()} == {0}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "before", ['"time" / Int16ul', '"gap" / BetweenMembers()'], ids=["in both headers", "after the contents"]
)
def test_a_new_field_of_a_member_needs_no_second_edit(before, tmp_path):
    declaration = '"probe_field" / Default(Int16ul, 7) * "Added by a test.",\n    '
    assert_found_everywhere(tmp_path, "npz", "zip/members.py", before, declaration, STILL_ALIGNED)
