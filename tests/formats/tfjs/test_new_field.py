import pytest

from tests.support.new_field import assert_found_everywhere


@pytest.mark.slow
def test_a_new_key_of_an_entry_needs_no_second_edit(tmp_path):
    declaration = '"probe_field" / Whole().optional() * "Added by a test.",\n    '
    assert_found_everywhere(tmp_path, "tfjs", "tfjs.py", '"group" / ANYTHING', declaration)
