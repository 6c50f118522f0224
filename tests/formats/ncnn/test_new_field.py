import pytest

from tests.support.new_field import assert_found_everywhere


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "before", "field"),
    [
        ("ncnn/binary.py", '"edges" / Array', "Default(Int32ul, 7)"),
        ("ncnn/text.py", '"edges" / Edges', 'Token(rb" @[a-z]", "a flag", [b" @x", b" @y"], b" @a")'),
        ("ncnn/weights.py", '"offset" / Tell', "Default(Int32ul, 7)"),
    ],
)
def test_a_new_field_needs_no_second_edit(tmp_path, file, before, field):
    declaration = f'"probe_field" / {field} * "Added by a test.",\n    '
    check = (
        "from tensorio.formats.ncnn import Layer, build\n"
        "model = build([Layer('Bias', 'b', [], ['x'], {0: 1})], {'b.bias_data': [3]})\n"
        "assert tensorio.load(model.to_bytes('m.param.bin'))['0.bias_data'] == 3"
    )
    assert_found_everywhere(tmp_path, "ncnn", file, before, declaration, check)
