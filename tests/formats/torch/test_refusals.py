"""Each fault is made by hand, or by changing what torch wrote."""

import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import tensorio
from tests.formats.torch.reference import both_layouts, flattened, is_refused_by_torch, rezipped, saved, torch
from tests.support import contents

STREAM = {"_use_new_zipfile_serialization": False}
HOOKS = b"ccollections\nOrderedDict\n)R"


def pickled(value):
    """The opcodes for a plain value, with no memo."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 2)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def storage(kind="FloatStorage", key="0", count=4):
    return (
        b"("
        + pickled("storage")
        + b"ctorch\n%s\n" % kind.encode()
        + pickled(key)
        + pickled("cpu")
        + pickled(count)
        + b"tQ"
    )


def tensor(on=None, offset=0, shape=(4,), strides=(1,), function="tensor_v2", rest=b"\x89" + HOOKS):
    arguments = (on or storage()) + pickled(offset) + pickled(shape) + pickled(strides) + rest
    return b"ctorch._utils\n_rebuild_%s\n(%stR" % (function.encode(), arguments)


def archive(opcodes, **others):
    members = {"data.pkl": b"\x80\2" + opcodes + b".", "data/0": struct.pack("<4f", 1, 2, 3, 4), "version": b"3\n"}
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name, data in (members | others).items():
            file.writestr(f"a/{name}", data)
    return stream.getvalue()


def quantized(*parameters, scheme="per_channel_affine"):
    rest = b"(ctorch\n%s\n%st\x89%s" % (scheme.encode(), b"".join(map(pickled, parameters)), HOOKS)
    return tensor(storage("QInt32Storage"), function="qtensor", rest=rest)


def test_the_files_that_are_made_by_hand_are_sound():
    for data in archive(tensor()), archive(quantized([0.5] * 4, [0] * 4, 0)):
        assert not is_refused_by_torch(data) and tensorio.check(data).ok
    assert tensorio.load(archive(tensor()))["tensor"].tolist() == [1, 2, 3, 4]


FAULTS = {
    "past the storage": (archive(tensor(offset=1)), "outside its storage"),
    "strides past the storage": (archive(tensor(shape=(2, 2), strides=(3, 1))), "outside its storage"),
    "negative offset": (archive(tensor(offset=-1)), "offset or strides"),
    "negative stride": (archive(tensor(offset=3, strides=(-1,))), "not all sizes"),
    "shape of text": (archive(tensor(shape=("4",))), "not all sizes"),
    "shape that is a number": (archive(tensor(shape=4)), "no tuple"),
    "too few strides": (archive(tensor(shape=(2, 2))), "offset or strides"),
    "too few arguments": (archive(tensor(rest=b"")), "4 arguments"),
    "no storage": (archive(tensor(b"N")), "where a storage must be"),
    "unknown storage type": (archive(tensor(storage("FloatyStorage"))), "unknown type 'torch.FloatyStorage'"),
    "negative count": (archive(tensor(storage(count=-4))), "no valid key or size"),
    "absent member": (archive(tensor(storage(key="1"))), "'a/data/1', which is not in the archive"),
    "short member": (archive(tensor(storage(count=5))), "20 bytes, but 'a/data/0' has 16"),
    "long member": (archive(tensor(storage(count=3), shape=(3,))), "12 bytes, but 'a/data/0' has 16"),
    "unknown dtype": (
        archive(tensor(function="tensor_v3", rest=b"\x89" + HOOKS + b"ctorch\nfloat7\n")),
        "torch.float7",
    ),
    "byte order": (archive(tensor(), byteorder=b"middle"), "not little or big"),
    "axis of the scales": (archive(quantized([0.5] * 4, [0] * 4, 1)), "neither a scale"),
    "too few scales": (archive(quantized([0.5] * 3, [0] * 4, 0)), "each of its 4 channels"),
    "sparse layout": (archive(b"ctorch._utils\n_rebuild_sparse_tensor\nN)\x86R"), "unknown sparse layout"),
    "unknown opcode": (archive(b"\xff"), "0xff is no opcode"),
    "empty stack": (archive(b"\x85"), "TUPLE1 finds too few values"),
    "no mark": (archive(b"Nt"), "TUPLE finds too few values or no mark"),
    "memo": (archive(b"h\7"), "not in the memo"),
    "key without a value": (archive(b"}(Nu"), "key has no value"),
    "appending to a number": (archive(b"K\1Na"), "cannot take items"),
    "arguments": (archive(HOOKS[:-2] + b"NR"), "no tuple"),
    "pairs": (archive(HOOKS[:-2] + b"]Na\x85R"), "no pairs"),
    "text": (archive(b"X\1\0\0\0\xff"), "BINUNICODE is wrong"),
    "protocol": (archive(b"\x80\6N"), "no protocol 6"),
    "name": (archive(b"NN\x93"), "must be short texts"),
    "buffer": (archive(b"\x97"), "was not saved"),
    "count past the end": (archive(b"X\xff\xff\xff\x7f"), "needs 2,147,483,652 bytes"),
}


@pytest.mark.parametrize(("data", "cause"), FAULTS.values(), ids=FAULTS)
def test_what_torch_refuses_too(data, cause):
    assert is_refused_by_torch(data)
    with pytest.raises(tensorio.FormatError, match=cause) as error:
        tensorio.open({"a.pt": data})
    assert (error.value.file, error.value.kind != "truncated") == ("a.pt", True)
    assert 0 < error.value.offset < len(data)


DOUBLED = b"".join(b"q\1h\1\x86" for _ in range(200))
LIMITS = {
    "rank": (tensor(shape=(1,) * 65, strides=(1,) * 65), "limit is 64"),
    "depth": (b"N" + b"\x85" * 200_000, "deeper than the limit"),
    "names": (tensor() + DOUBLED, "names in it pass the limit"),
    "a shape that would take for ever to hash": (tensor().replace(pickled((4,)), b"N" + DOUBLED), "not all sizes"),
    "integer": (b"\x8b" + struct.pack("<I", 2000) + bytes(2000), "longer than the limit"),
    "line": (b"c" + b"a" * 2000 + b"\nb\n", "longer than the limit"),
}


@pytest.mark.parametrize(("opcodes", "cause"), LIMITS.values(), ids=LIMITS)
def test_limits(opcodes, cause):
    with pytest.raises(tensorio.FormatError, match=cause):
        tensorio.open(archive(opcodes))


def test_what_lies_within_the_limits():
    assert list(tensorio.open(archive(tensor() + b"\x85" * 999))) == [".".join("0" * 999)]
    # 2**200 ways through values that hold no tensor, one of them a key.
    model = tensorio.open(archive(b"}(N" + DOUBLED + b"q\2" + tensor() + pickled("x") + b"h\2u"))
    assert list(model) == ["0"] and "..." in repr(model.metadata)
    model["0"] = np.ones(2)
    assert tensorio.load(model.to_bytes("a.pt"))["0"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_values_that_would_fill_the_memory_are_listed_but_not_decoded():
    huge = {
        "expanded": torch.ones(1).expand(1 << 20, 1 << 20),
        "sparse": torch.sparse_coo_tensor([[0]], [1.0], (1 << 40,)),
    }
    data = saved({**huge, "w": torch.ones(2)})
    model = tensorio.open(data)
    assert (model.tensors["expanded"].shape, model["w"].tolist()) == ((1 << 20, 1 << 20), [1, 1])
    for name in huge:
        with pytest.raises(tensorio.FormatError, match="past the limit"):
            model[name]
    assert [note.kind for note in tensorio.check(data).notes] == ["not-decoded"] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.sparse_coo_tensor([[3]], [1.0], (3,), check_invariants=False),
        lambda: torch.sparse_coo_tensor([[-1]], [1.0], (3,), check_invariants=False),
        lambda: torch.sparse_csr_tensor([0, 2, 1], [0], [1.0], (2, 2), check_invariants=False),
        lambda: torch.sparse_csr_tensor([0, 1, 1], [2], [1.0], (2, 2), check_invariants=False),
    ],
)
def test_sparse_indices_outside_the_shape(make):
    data = saved(make())
    with torch.sparse.check_sparse_tensor_invariants():
        assert is_refused_by_torch(data)
    with pytest.raises(tensorio.FormatError, match="do not fit its shape"):
        tensorio.load(data)


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_numpy_array_with_too_few_bytes(protocol):
    data = saved(np.ones(7, "u1"), pickle_protocol=protocol, **STREAM).replace(b"K\7\x85", b"K\x08\x85")
    assert is_refused_by_torch(data)
    with pytest.raises(tensorio.FormatError, match="shape needs 8"):
        tensorio.load(data)


def test_faults_of_a_stream():
    data = saved(torch.ones(4), **STREAM)
    key = tensorio.open(data).container["storage_keys"].arguments[3]
    faults = {
        "is not the number 1001": data.replace(b"M\xe9\3.", b"M\xea\3.", 1),
        "does not list each storage": b"x".ljust(len(key), b"x").join(data.rsplit(key, 1)),
        "is 3, but the pickle gives the storage 4": data[:-24] + struct.pack("<q", 3) + data[-16:],
        "is 99, but the pickle gives the storage 4": data[:-24] + struct.pack("<q", 99) + data[-16:],
    }
    for cause, faulty in faults.items():
        assert is_refused_by_torch(faulty)
        with pytest.raises(tensorio.FormatError, match=cause) as error:
            tensorio.open(faulty)
        assert error.value.kind == "malformed"


@both_layouts
def test_a_cut_file_names_the_first_tensor_lost_and_lists_its_header(layout, tmp_path):
    value = {"a": torch.rand(50_000), "b": torch.rand(50_000), "c": torch.rand(50_000)}
    data = saved(value, **layout)
    lost = next(name for name, tensor in value.items() if 200_000 < data.index(tensor.numpy().tobytes()) < 300_000)
    (path := tmp_path / "a.pt").write_bytes(data[:300_000])
    with pytest.raises(tensorio.FormatError) as error:
        tensorio.open(path)
    assert (error.value.kind, error.value.tensor) == ("truncated", lost)
    assert 0 < error.value.missing <= len(data) - 300_000
    assert {name: t.shape for name, t in tensorio.open(path, header_only=True).tensors.items()} == dict.fromkeys(
        value, (50_000,)
    )
    for size in 3, 40, 200, len(data) - 1:
        assert [finding.kind for finding in tensorio.check({"a.pt": data[:size]}).findings] == ["truncated"]


@pytest.mark.parametrize("size", [10, 1_500_000])
def test_a_changed_byte_is_found_by_its_crc(size, tmp_path):
    base = torch.rand(size)
    for value in {"w": base}, {"w": base[:2]}, {"w": base.numpy(), "padding": np.zeros(2000)}:
        data = bytearray(saved(value, pickle_protocol=4))
        data[data.index(base[-4:].numpy().tobytes())] ^= 1
        (path := tmp_path / "a.pt").write_bytes(data)
        for job in tensorio.load, lambda path: tensorio.convert(path, tmp_path / "b.safetensors"):
            with pytest.raises(tensorio.FormatError, match="CRC-32"):
                job(path)
        for options in {}, {"mmap": True}:
            assert {finding.kind for finding in tensorio.check(path, **options).findings} == {"checksum"}
        assert contents(tensorio.load(path, strict=False)) == flattened(torch.load(path, weights_only=False))


def test_an_edit_does_not_give_damaged_neighbours_a_new_crc():
    base = torch.rand(10)
    data = bytearray(saved({"a": base[:5], "b": base[5:]}))
    data[data.index(base[-4:].numpy().tobytes())] ^= 1
    model = tensorio.open({"a.pt": data})
    model["a"] = np.ones(5, "f4")
    with pytest.raises(tensorio.FormatError, match="CRC-32"):
        model.to_bytes()


def test_files_that_are_no_checkpoints_are_named():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name in "sys_info", "pickle", "tensors", "storages":
            tar.addfile(tarfile.TarInfo(name))
    other = rezipped(saved(torch.ones(1)), change=lambda name, data: [(name.replace(".pkl", ".json"), data)])
    for cause, data in {
        "tar layout": stream.getvalue(),
        "pickle": pickle.dumps(list(range(99))),
        "no data.pkl": other,
    }.items():
        with pytest.raises(tensorio.FormatError, match=cause):
            tensorio.open({"a.pth": data})


def test_the_usual_name_stands_for_a_checkpoint_unless_the_contents_are_another_model():
    with pytest.raises(tensorio.FormatError, match="neither a ZIP archive"):
        tensorio.open({"pytorch_model.bin": b"\7\7" + saved(torch.ones(9), **STREAM)[2:]})
    tensorio.save(stream := io.BytesIO(), {"w": [1]}, format="safetensors")
    assert tensorio.open({"pytorch_model.bin": stream.getvalue()}).format == "safetensors"


def test_a_stream_that_went_through_a_text_transfer_and_a_short_plain_pickle():
    data = saved(torch.rand(999), **STREAM).replace(b"\n", b"\r\n")
    assert [finding.kind for finding in tensorio.check({"a.pt": data}).findings] == ["line-endings"]
    assert [finding.kind for finding in tensorio.check({"a.pt": pickle.dumps([1])}).findings] == ["unsupported-format"]
