"""Each refusal and each rule, against a fault made with the FlatBuffers reference library."""

import numpy as np
import pytest

import tensorio
from tests.formats.sentis.reference import dense_net

SOUND = dense_net().packed()
WEIGHT = "description.execution_plan.values[1].val"
CHAIN = "description.execution_plan.chains[0]"
CHUNK = 4 + int.from_bytes(SOUND[:4], "little")


def changed(place, id, value):
    """`dense_net` with another value in one of its tables."""
    net = dense_net()
    chain = net.chains[0]
    tables = {
        "program": net.program,
        "plan": net.plan,
        "weight": net.values[1][1],
        "chain": chain,
        "call": chain[2][0][1],
    }
    tables[place][id] = value
    return net.packed()


def with_number(position, number):
    return SOUND[:position] + np.int32(number).tobytes() + SOUND[position + 4 :]


NOT_OPENED = {
    "version 0": (changed("program", 0, None), "unsupported-version", "description.version"),
    "no graph": (changed("program", 1, None), "malformed", "description.execution_plan"),
    "type": (changed("weight", 0, ("Int8", 4)), "malformed", f"{WEIGHT}.scalar_type"),
    "too short": (changed("weight", 1, ("Int32", 44)), "malformed", f"{WEIGHT}.length_byte"),
    "too long": (changed("weight", 1, ("Int32", 52)), "surplus-bytes", f"{WEIGHT}.length_byte"),
    "rank": (changed("weight", 2, np.int32([1] * 8 + [12])), "malformed", f"{WEIGHT}.fixed_sizes"),
    "negative size": (changed("weight", 2, np.int32([-4, -3])), "malformed", f"{WEIGHT}.fixed_sizes"),
    "chunk": (changed("weight", 3, ("Uint32", 2)), "malformed", f"{WEIGHT}.constant_buffer_idx"),
    "past the chunk": (changed("weight", 4, ("Int32", 16)), "malformed", f"{WEIGHT}.storage_offset"),
    "before the chunk": (changed("weight", 4, ("Int32", -4)), "malformed", f"{WEIGHT}.storage_offset"),
    "no instruction": (changed("chain", 2, []), "malformed", f"{CHAIN}.instructions"),
    "operator": (changed("call", 0, ("Int32", 1)), "malformed", f"{CHAIN}.instructions[0].instr_args.op_index"),
    "surplus": (SOUND + b"more", "surplus-bytes", "surplus"),
    "negative prefix": (with_number(0, -1), "malformed", "description"),
    "wrong prefix": (with_number(CHUNK, 10**6), "malformed", "chunks[0]"),
    "wrong count": (with_number(len(SOUND) - 64, 10**6), "malformed", "chunks[0].storage"),
}


@pytest.mark.parametrize("name", NOT_OPENED)
def test_a_file_that_does_not_add_up_is_not_opened(name):
    data, kind, field = NOT_OPENED[name]
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(data, format="sentis")
    assert (caught.value.kind, caught.value.field) == (kind, field)


def test_every_cut_is_found_though_unity_would_compute_with_zeros():
    for size in range(1, len(SOUND)):
        (finding,) = tensorio.check(SOUND[:size], format="sentis").findings
        assert finding.kind == "truncated" and 0 < finding.amount <= len(SOUND) - size, size


def test_the_header_of_a_file_that_is_cut_in_its_weights_lists_them():
    for size in (CHUNK, len(SOUND) - 5):
        assert list(tensorio.open(SOUND[:size], header_only=True)) == ["Dense_0.weight", "Dense_0.bias"]


def test_a_file_of_sentis_1_3_is_named_as_such():
    legacy = np.int32([29, 1]).tobytes() + b"\0\1\0\0\0\xff\xff\xff\xff\1" + bytes(40)
    with pytest.raises(tensorio.FormatError, match=r"Sentis 1\.3 or earlier"):
        tensorio.open(legacy)


FOUND = {
    "unknown layer": (changed("plan", 7, [{0: "Dunce"}]), "'Dunce'"),
    "retired layer": (changed("plan", 7, [{0: "Sum"}]), "'Sum'"),
    "input's name": (changed("plan", 3, []), "0 names for 1 inputs"),
    "output": (changed("plan", 4, np.int32([3])), "index 3, which is no tensor"),
    "nothing writes an input": (changed("plan", 2, np.int32([])), "no earlier layer writes"),
    "nothing writes the output": (changed("chain", 1, np.int32([0])), "which no layer writes"),
    "no result": (changed("chain", 1, np.int32([])), "a layer has a result"),
    "input's index": (changed("chain", 0, np.int32([0, 1, 99])), "value 99, which is no tensor"),
    "omitted input": (changed("chain", 0, np.int32([0, -1, 2])), "that Dense needs"),
    "argument's index": (changed("call", 1, np.int32([99])), "index 99"),
}


@pytest.mark.parametrize("name", FOUND)
def test_what_unity_s_loader_refuses_is_a_finding(name):
    data, words = FOUND[name]
    assert any(words in finding.message for finding in tensorio.check(data).findings)


def test_a_newer_version_may_have_any_layer():
    net = dense_net()
    net.program[0], net.types = ("Uint32", 8), ["Novel"]
    report = tensorio.check(net.packed())
    assert report.ok and [note.kind for note in report.notes] == ["not-checked"]


def test_repair_does_not_cut_a_constant(tmp_path):
    with pytest.raises(tensorio.Error, match="cannot be repaired"):
        tensorio.repair(NOT_OPENED["too long"][0], tmp_path / "out.sentis")
