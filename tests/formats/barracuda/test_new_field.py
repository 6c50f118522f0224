import pytest

from tests.support.new_field import assert_found_everywhere


@pytest.mark.slow
def test_a_new_field_of_a_dataset_needs_no_second_edit(tmp_path):
    declaration = '"probe_field" / Default(Int16ul, 7) * "Added by a test.",\n    '
    check = "import runpy\nassert len(runpy.run_path('samples/make_tiny.py')['tiny']().to_bytes(dtype='float16')) == 1"
    assert_found_everywhere(tmp_path, "barracuda", "barracuda.py", '"item_size" / Int32sl', declaration, check)
