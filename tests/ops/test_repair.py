"""`repair` repairs what has one right fix, refuses the rest, and `check` says beforehand which it will be."""

import gzip
import json
from functools import partial

import numpy as np
import pytest

import tensorio
from tests.support import contents, snapshot, write_files
from tests.support.small_models import FACTORIES, SEVERAL_FILES, files_of, weights


def repaired(tmp_path, files):
    """The files that repair writes, after seeing that check offers it and that the input stays as it was."""
    entry = write_files(tmp_path / "in", files)
    findings = tensorio.check(entry).findings
    assert findings and all(finding.message.count("`tensorio repair` can fix this") == 1 for finding in findings)
    actions = tensorio.repair(entry, tmp_path / "out" / entry.name)
    assert actions and snapshot(tmp_path / "in") == dict(sorted(files.items()))
    return snapshot(tmp_path / "out")


def assert_refused(tmp_path, files):
    entry = write_files(tmp_path / "in", files)
    findings = tensorio.check(entry).findings
    assert findings and not any("repair" in finding.message for finding in findings)
    with pytest.raises(tensorio.Error):
        tensorio.repair(entry, tmp_path / "out" / entry.name)
    assert not (tmp_path / "out").exists()


def header_file(header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return {"m.safetensors": len(text).to_bytes(8, "little") + text + data}


def entry_at(start):
    return {"dtype": "U8", "shape": [2], "data_offsets": [start, start + 2]}


@pytest.mark.parametrize("side", [24, 300])
@pytest.mark.parametrize("form", FACTORIES)
def test_gzip(form, side, tmp_path):
    files = files_of(form, weights(side))
    assert repaired(tmp_path, {name: gzip.compress(data, 1) for name, data in files.items()}) == files


@pytest.mark.parametrize("side", [24, 700])
@pytest.mark.parametrize("form", FACTORIES)
def test_lf_turned_into_crlf(form, side, tmp_path):
    *_, last = files = files_of(form, weights(side))
    assert repaired(tmp_path, files | {last: files[last].replace(b"\n", b"\r\n")}) == files


def test_a_conversion_that_left_the_true_crlf_alone_cannot_be_undone(tmp_path):
    ((name, data),) = files_of("safetensors", weights(700)).items()
    assert_refused(tmp_path, {name: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")})


def test_shards_are_swapped_back_only_if_they_say_which_they_are(tmp_path):
    _, first, *_, last = files = files_of("safetensors-sharded")
    assert repaired(tmp_path / "named", files | {first: files[last], last: files[first]}) == files
    _, first, *_, last = files = files_of("tfjs-sharded")
    assert_refused(tmp_path / "bare", files | {first: files[last], last: files[first]})


@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_companions_that_a_browser_renamed(form, tmp_path):
    entry, *others = files = files_of(form)
    renamed = {entry: files[entry]} | {" (1).".join(name.rsplit(".", 1)): files[name] for name in others}
    assert repaired(tmp_path, renamed) == files
    assert repr(list(renamed)[1]) in tensorio.check(tmp_path / "in" / entry).findings[0].message


def test_a_companion_of_another_name_is_pointed_out_but_not_taken(tmp_path):
    files = files_of("ncnn")
    assert_refused(tmp_path, {"model.param": files["model.param"], "weights.bin": files["model.bin"]})
    assert "'weights.bin' lies beside it" in tensorio.check(tmp_path / "in" / "model.param").findings[0].message


def test_a_renamed_companion_that_another_model_names_is_not_taken(tmp_path):
    graph, data = files_of("ncnn").values()
    assert_refused(tmp_path, {"model.param": graph, "model (1).param": graph, "model (1).bin": data})


def test_a_second_array_in_a_file_is_not_dropped(tmp_path):
    ((name, data),) = files_of("npy").items()
    assert_refused(tmp_path / "other", {name: data + files_of("npy", weights(seed=1))[name]})
    assert_refused(tmp_path / "same", {name: data + data})


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_named_and_refused(tmp_path):
    torch, distributed = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    distributed.save({name: torch.from_numpy(w) for name, w in weights().items()}, checkpoint_id=tmp_path / "in")
    (path,) = (tmp_path / "in").glob("*.distcp")
    for source in (path, path.parent, path.parent / ".metadata", {"m.pt": path.read_bytes()}):
        for job in (partial(tensorio.load, strict=False), partial(tensorio.repair, path=tmp_path / "out.pt")):
            with pytest.raises(tensorio.Error, match=r"torch\.distributed\.checkpoint"):
                job(source)
        assert not tensorio.check(source).ok


@pytest.mark.parametrize("form", [form for form in FACTORIES if form not in ("onnx-external", "pgm", "pfm")])
def test_lost_weights_are_never_made_up(form, tmp_path):
    *_, last = files = files_of(form)
    assert_refused(tmp_path / "cut", files | {last: files[last][: len(files[last]) // 2]})
    assert_refused(tmp_path / "gzip", files | {last: gzip.compress(files[last])[:-20]})
    arrays = weights()
    arrays["b"][1, 1] = np.nan
    assert_refused(tmp_path / "nan", files_of(form, arrays))


TWICE = b'{"__metadata__": {"k": "v"}, "__metadata__": {"k": "%s"}, "a": %s}'
SAFETENSORS = {
    "metadata": (
        header_file({"__metadata__": {"n": 3, "l": [True], "none": None}, "a": entry_at(0)}, b"AB"),
        {"a": b"AB"},
        {"n": "3", "l": "[true]"},
    ),
    "gap": (header_file({"a": entry_at(0), "b": entry_at(4)}, b"AB..CD"), {"a": b"AB", "b": b"CD"}, None),
    "same bytes": (header_file({"a": entry_at(0), "b": entry_at(0)}, b"AB"), {"a": b"AB", "b": b"AB"}, None),
    "zeros": (header_file(json.dumps({"a": entry_at(0)}).encode() + bytes(3), b"AB"), {"a": b"AB"}, None),
    "repeat": (header_file(TWICE % (b"v", json.dumps(entry_at(0)).encode()), b"AB"), {"a": b"AB"}, {"k": "v"}),
}


@pytest.mark.parametrize("fault", SAFETENSORS)
def test_the_reference_refuses_a_safetensors_file_before_and_loads_it_after(fault, tmp_path):
    reference = pytest.importorskip("safetensors")
    files, values, metadata = SAFETENSORS[fault]
    repaired(tmp_path, files)
    assert {name: array.tobytes() for name, array in tensorio.load(files, strict=False).items()} == values
    with pytest.raises(reference.SafetensorError):
        reference.safe_open(tmp_path / "in" / "m.safetensors", "np")
    with reference.safe_open(tmp_path / "out" / "m.safetensors", "np") as file:
        assert ({name: file.get_tensor(name).tobytes() for name in values}, file.metadata()) == (values, metadata)


@pytest.mark.parametrize(
    "files",
    [
        header_file({"a": entry_at(0), "b": entry_at(1)}, b"ABC"),
        header_file({"a": entry_at(0), "b": entry_at(4)}, b"AB\1\2CD"),
        header_file(TWICE % (b"w", json.dumps(entry_at(0)).encode()), b"AB"),
        header_file({"\ud800": entry_at(0)}, b"AB"),
    ],
)
def test_safetensors_faults_with_no_single_fix(files, tmp_path):
    assert_refused(tmp_path, files)
    reference = pytest.importorskip("safetensors")
    with pytest.raises(reference.SafetensorError):
        reference.safe_open(tmp_path / "in" / "m.safetensors", "np")


def test_an_index_that_names_an_absent_tensor(tmp_path):
    entry, shard, *_ = files = files_of("safetensors-sharded")
    index = json.loads(files[entry])
    damaged = index | {"weight_map": index["weight_map"] | {"tied": shard}}
    assert json.loads(repaired(tmp_path, files | {entry: json.dumps(damaged).encode()})[entry]) == index


def test_the_index_decides_between_two_copies(tmp_path):
    tensorio.save(tmp_path / "1.safetensors", {"a": [1.0], "b": [1.0]})
    tensorio.save(tmp_path / "2.safetensors", {"b": [2.0]})
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    path = write_files(tmp_path, {"m.safetensors.index.json": index.encode()})
    report, expected = tensorio.check(path), contents({"a": [1.0], "b": [2.0]})
    assert report.ok and [(note.kind, note.tensor) for note in report.notes] == [("stale-copy", "b")]
    for name, dtype in (
        ("m.safetensors", None),
        ("n.safetensors.index.json", None),
        ("o.safetensors.index.json", "f8"),
    ):
        tensorio.convert(path, tmp_path / "out" / name, dtype)
        assert contents(tensorio.load(path)) == contents(tensorio.load(tmp_path / "out" / name)) == expected


def test_the_command_says_what_it_did_and_never_changes_its_input(cli, tmp_path):
    path = write_files(tmp_path, {"m.gguf.gz": gzip.compress(data := files_of("gguf")["model.gguf"])})
    result = cli("repair", path, "-o", tmp_path / "m.gguf")
    assert (result.code, result.out) == (0, "Unpacked 'm.gguf.gz', which was gzip\n")
    assert (tmp_path / "m.gguf").read_bytes() == data
    assert cli("repair", path, "-o", path, "--force").code == 2 and gzip.decompress(path.read_bytes()) == data
    assert "Nothing needed repair" in cli("repair", tmp_path / "m.gguf", "-o", tmp_path / "n.gguf").out


@pytest.mark.parametrize("form", ["safetensors", "gguf", "npy", "ncnn", "tfjs", "barracuda"])
def test_a_download_that_began_again(form, tmp_path):
    *_, last = files = files_of(form, weights(100))
    assert repaired(tmp_path, files | {last: files[last][:50_000] + files[last]}) == files
    message = tensorio.check(tmp_path / "in").findings[0].message
    assert form in ("ncnn", "barracuda") or ("starts over at offset 50,000" in message and "strict" not in message)


@pytest.mark.parametrize("form", ["safetensors", "gguf", "npy", "ncnn", "tfjs"])
@pytest.mark.parametrize("count", [2, 500])
def test_surplus_after_weights_is_never_dropped(form, count, tmp_path):
    """It cannot be told from the end of a model in which as many bytes were inserted."""
    *_, last = files = files_of(form)
    data, floats = files[last], weights(40, seed=1)["a"].ravel()[:count].tobytes()
    assert_refused(tmp_path / "shifted", files | {last: data[:-400] + floats + data[-400:]})
    for number, junk in enumerate([b"spare\n" * count, b"\xff" * 40, bytes(50)]):
        assert_refused(tmp_path / str(number), files | {last: data + junk})


def test_a_second_copy_of_one_shard_is_not_taken_for_another(tmp_path):
    _, first, second, *_ = files = files_of("tfjs-sharded")
    files[second.replace(".bin", " (1).bin")] = files[second]
    del files[first]
    assert_refused(tmp_path, files)


@pytest.mark.parametrize(
    ("form", "name"),
    [("safetensors-sharded", "m.safetensors"), ("safetensors", "m.index.json"), ("torch", "m.bin.index.json")],
)
def test_an_index_and_a_single_file_do_not_get_each_others_names(form, name, tmp_path):
    with pytest.raises(tensorio.Error, match="is no name for"):
        tensorio.repair(files_of(form), tmp_path / name)
    assert snapshot(tmp_path) == {}


def test_the_copy_keeps_its_format_and_a_folder_stands_for_its_model(tmp_path):
    _, first, *_, last = files = files_of("safetensors-sharded")
    write_files(tmp_path / "in", files | {first: files[last], last: files[first]})
    with pytest.raises(tensorio.Error, match="says gguf"):
        tensorio.repair(tmp_path / "in", tmp_path / "m.gguf")
    tensorio.repair(tmp_path / "in", tmp_path / "out" / next(iter(files)))
    assert snapshot(tmp_path / "out") == files


@pytest.mark.parametrize("form", ["safetensors", "gguf", "onnx", "onnx-external", "ncnn", "tfjs", "tflite", "npy"])
def test_a_byte_order_mark_before_binary_data(form, tmp_path):
    *_, last = files = files_of(form)
    assert repaired(tmp_path, files | {last: b"\xef\xbb\xbf" + files[last]}) == files


@pytest.mark.parametrize("form", ["safetensors", "npy", "ncnn", "tfjs"])
def test_a_byte_that_was_put_in_is_not_dropped_from_the_end(form, tmp_path):
    # With their low bytes all alike, the shifted values stay finite.
    arrays = {name: (array.view("u4") & 0xFFFFFF00 | 0x11).view("f4") for name, array in weights().items()}
    *_, last = files = files_of(form, arrays)
    assert_refused(tmp_path, files | {last: files[last][:-1500] + b"x" + files[last][-1500:]})
    with pytest.raises(tensorio.Error) as refusal:
        tensorio.repair(tmp_path / "in", tmp_path / "out" / next(iter(files)))
    assert "strict" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("form", ["ncnn", "tfjs", "safetensors-sharded"])
def test_text_as_windows_saves_it(form, encoding, tmp_path):
    entry, *_ = files = files_of(form)
    saved = files | {entry: files[entry].decode().encode(encoding)}
    if (form, encoding) == ("tfjs", "utf-8-sig"):  # a browser's `fetch` drops the mark
        assert tensorio.check(saved).ok
    else:
        assert repaired(tmp_path, saved) == files


@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_companions_that_are_still_named_as_gzip(form, tmp_path):
    entry, *others = files = files_of(form)
    assert repaired(tmp_path, {entry: files[entry]} | {f"{n}.gz": gzip.compress(files[n]) for n in others}) == files


def test_swapped_parts_are_one_model_of_their_folder(tmp_path):
    tensorio.save(tmp_path / "sound" / "m-00001-of-00003.gguf", weights())
    first, second, _ = files = snapshot(tmp_path / "sound")
    write_files(tmp_path / "in", files | {first: files[second], second: files[first]})
    assert [finding.kind for finding in tensorio.check(tmp_path / "in").findings] == ["shard-order"]
    tensorio.repair(tmp_path / "in", tmp_path / "out" / first)
    assert snapshot(tmp_path / "out") == files
