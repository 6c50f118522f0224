import pytest

from tests.support.new_field import assert_found_everywhere

STILL_ALIGNED = """
tensorio.save("a.npy", {"array": np.ones(3)})
assert tensorio.open("a.npy").tensors["array"].offset % 64 == 0
"""
ADDITIONS = {
    "a field": ('"header_start" / Tell', '"probe_field" / Default(Int16ul, 7) * "Added by a test.",\n    '),
    "a key": (
        'Key(\n        "fortran_order"',
        'Key("probe_field", "an int", "Added by a test.", lambda _: True, lambda _: 1, lambda it: it or 7),\n    ',
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("before", "declaration"), ADDITIONS.values(), ids=ADDITIONS)
def test_an_addition_needs_no_second_edit(before, declaration, tmp_path):
    assert_found_everywhere(tmp_path, "npy", "npy/__init__.py", before, declaration, STILL_ALIGNED)
