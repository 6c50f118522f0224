import pytest

from tests.support.new_field import assert_found_everywhere


@pytest.mark.slow
def test_a_new_field_of_a_storage_needs_no_second_edit(tmp_path):
    declaration = '"probe_field" / Default(Int16ul, 7) * "Added by a test.",\n    '
    assert_found_everywhere(tmp_path, "torch", "torch.py", '"data_start" / Tell', declaration)
