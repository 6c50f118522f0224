import pytest

from tests.support.new_field import assert_found_everywhere


@pytest.mark.slow
def test_a_new_member_of_a_tensor_needs_no_second_edit(tmp_path):
    declaration = '"probe_field" / field(11, STRING) * "Added by a test.",\n    '
    assert_found_everywhere(tmp_path, "tflite", "tflite/model.py", '"external_buffer" / field', declaration)
