import io
import json
import zipfile

import pytest

import tensorio
from tests.formats.torch.reference import Net, flattened, is_refused_by_torch, loaded, rezipped, saved, torch
from tests.formats.torch.test_refusals import HOOKS, STREAM, archive, storage, tensor

STATE = Net().state_dict()
SOUND = saved(STATE)


def renamed(folder):
    return rezipped(SOUND, change=lambda name, data: [(name.replace("archive/", folder), data)])


def with_version(*texts):
    return rezipped(
        SOUND, change=lambda n, data: [(n, text) for text in texts] if n.endswith("/version") else [(n, data)]
    )


def changed(signature, distance, bits=0x40):
    data = bytearray(SOUND)
    data[data.rindex(signature) + distance] ^= bits
    return bytes(data)


REPAIRABLE = {
    "no folder": renamed(""),
    "two folders": renamed("downloads/archive/"),
    "zipped by macOS": rezipped(SOUND, change=lambda name, data: [(name, data), (f"__MACOSX/{name}._", b"\0\5")]),
    "no version": with_version(),
    "bzip2": rezipped(SOUND, zipfile.ZIP_BZIP2),
    "leading bytes": b"junk" + SOUND,
}


@pytest.mark.parametrize("data", REPAIRABLE.values(), ids=REPAIRABLE)
def test_what_torch_refuses_is_found_and_repaired(data, tmp_path):
    (path := tmp_path / "a.pt").write_bytes(data)
    assert is_refused_by_torch(data)
    (finding,) = tensorio.check(path).findings
    assert "torch.load" in finding.message and "tensorio repair" in finding.message
    tensorio.repair(path, tmp_path / "b.pt")
    assert flattened(torch.load(tmp_path / "b.pt", mmap=True)) == flattened(STATE)


@pytest.mark.parametrize("data", [SOUND, saved(STATE, **STREAM)], ids=["zip", "stream"])
@pytest.mark.parametrize("surplus", [b"x" * 17, b"x" * 200_000], ids=len)
def test_surplus_bytes_are_kept_or_dropped_from_an_archive(data, surplus, tmp_path):
    assert [finding.kind for finding in tensorio.check(data + surplus).findings] == ["surplus-bytes"]
    assert tensorio.open({"a.pt": data + surplus}, strict=False).to_bytes() == {"a.pt": data + surplus}
    tensorio.repair(SOUND + surplus, tmp_path / "b.pt")
    assert flattened(torch.load(tmp_path / "b.pt")) == flattened(STATE)


@pytest.mark.parametrize("surplus", [b"x" * 17, saved(STATE, **STREAM)], ids=["text", "a second save"])
def test_what_may_be_weights_after_a_stream_is_not_dropped(surplus, tmp_path):
    with pytest.raises(tensorio.Error, match="nothing was written"):
        tensorio.repair(saved(STATE, **STREAM) + surplus, tmp_path / "b.pt")


def test_a_damaged_weight_is_not_given_a_new_crc_by_repair(tmp_path):
    data = bytearray(renamed(""))
    data[data.index(STATE["embed.weight"].numpy().tobytes())] ^= 1
    with pytest.raises(tensorio.Error, match="CRC-32"):
        tensorio.repair({"a.pt": data}, tmp_path / "b.pt")


def test_a_name_that_no_shard_has_is_taken_out_of_the_index(tmp_path):
    homes = dict.fromkeys(STATE, "a.bin")
    size = sum(tensor.nbytes for tensor in STATE.values())
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": homes | {"absent": "a.bin"}}).encode()
    tensorio.repair({"m.bin.index.json": index, "a.bin": SOUND}, tmp_path / "m.bin.index.json")
    assert json.loads((tmp_path / "m.bin.index.json").read_text())["weight_map"] == homes


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (with_version(b"11\n"), "version"),
        (with_version(b"three"), "version"),
        (archive(tensor(storage("IntStorage"), rest=b"\x88" + HOOKS)), "requires a gradient"),
        (archive(tensor(), **{".storage_alignment": b"x"}), "alignment"),
        (changed(b"PK\6\6", 16), "several disks"),
        (changed(b"PK\6\6", 24), "several disks"),
        (changed(b"PK\1\2", 34), "several disks"),
        (changed(b"PK\6\7", 8), "pointer"),
        (changed(b"PK\1\2", 8, 0x20), "encrypted"),
    ],
    ids=range(9),
)
def test_what_torch_refuses_and_has_no_one_repair(data, cause):
    assert is_refused_by_torch(data)
    (finding,) = tensorio.check(data).findings
    assert cause in finding.message and "tensorio repair" not in finding.message


@pytest.mark.parametrize(
    "value",
    [
        STATE,
        {"s": {1}, "c": 1j, "d": torch.device("cpu"), "t": torch.float16, "z": torch.Size([1])},
        Net(),
        {"f": print},
    ],
    ids=range(4),
)
@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_there_is_a_note_exactly_when_weights_only_refuses(value, protocol):
    report = tensorio.check(data := saved(value, pickle_protocol=protocol))
    assert report.ok
    if report.notes:
        with pytest.raises(Exception, match="Weights only load failed"):
            loaded(data)
    else:
        loaded(data)


def test_files_without_crcs_and_with_meta_tensors_are_sound():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved({"w": torch.ones(2), "meta": torch.ones(3, device="meta")})
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile(io.BytesIO(data)).infolist()[0].CRC == 0
    report = tensorio.check(data)
    assert (report.ok, report.tensors, "meta device" in report.notes[0].message) == (True, 1, True)
