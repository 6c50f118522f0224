import gzip
import io
import json
import pickle
import re
import subprocess
import sys
import tracemalloc
import zipfile
from collections import OrderedDict

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.ops.stats import statistics
from tensorio.tensor import Tensor
from tests.support import corpus_cases, write_files
from tests.support.small_models import FACTORIES, NAMED_TENSORS, SEVERAL_FILES, files_of, weights

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 12345\n"
PAGE = b"\n<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head></html>\n"
STAND_INS = {"git-lfs-pointer": lambda data: POINTER, "html-page": lambda data: PAGE, "gzip": gzip.compress}


def decoded(data):
    return data.decode(errors="replace").encode()


def damaged(form, damage, which=-1, arrays=None):
    files = files_of(form, arrays)
    name = list(files)[which]
    return files | {name: damage(files[name])}, name


def refused(source, kind, file, **options):
    """The one finding of `check`, after seeing that `open` and `load` fail in the same way."""
    (finding,) = tensorio.check(source, **options).findings
    assert (finding.kind, finding.file) == (kind, str(file)), finding
    for call in (tensorio.open, tensorio.load):
        with pytest.raises(tensorio.FormatError) as caught:
            call(source, **options)
        assert (caught.value.kind, caught.value.file, caught.value.offset) == (kind, str(file), finding.offset)
    return finding


def kinds(source, **options):
    return [finding.kind for finding in tensorio.check(source, **options).findings]


@pytest.mark.parametrize("form", FACTORIES)
def test_an_intact_model_is_ok(form, tmp_path):
    report = tensorio.check(write_files(tmp_path, files_of(form)))
    assert report.ok and report and report.format in registry.built_in()


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize(("form", "which"), [(form, 0) for form in FACTORIES] + [(form, -1) for form in SEVERAL_FILES])
def test_failed_downloads(form, which, kind, tmp_path):
    files, name = damaged(form, STAND_INS[kind], which)
    finding = refused(write_files(tmp_path, files), kind, tmp_path / name)
    assert kind != "git-lfs-pointer" or ("git lfs pull" in finding.message and "12,345" in finding.message)
    refused(files, kind, name, strict=False)


@pytest.mark.parametrize(
    "page",
    [
        b"\xef\xbb\xbf<HTML>",
        b"<?xml version='1.0'?><Error/>",
        b"<pre>Cannot GET /m</pre>",
        b"404: Not Found",
        b"404 page not found\n",
        b"Invalid username or password.",
        b'{"error":"Repository not found"}\n',
    ],
)
@pytest.mark.parametrize(("form", "which"), [("tfjs", -1), ("tfjs", 0), ("onnx", 0), ("safetensors", 0)])
def test_other_error_pages(form, which, page):
    files, name = damaged(form, lambda data: page, which)
    refused(files, "html-page", name)


@pytest.mark.parametrize("form", FACTORIES)
def test_an_empty_file(form):
    files, name = damaged(form, lambda data: b"")
    refused(files, "truncated", name)


@pytest.mark.parametrize("spare", [0, 4096])
@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_failed_downloads_that_are_long_enough(form, kind, spare):
    files, name = damaged(form, lambda data: STAND_INS[kind](data[:1000]).ljust(len(data) + spare))
    refused(files, kind, name, strict=not spare)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("form", FACTORIES)
def test_decoded_as_text(form, strict):
    files, name = damaged(form, decoded)
    finding = refused(files, "utf-8-replacement", name, strict=strict)
    assert finding.offset == files[name].index(b"\xef\xbf\xbd")


@pytest.mark.parametrize("form", ["tfjs", "tfjs-sharded", "ncnn", "onnx-external", "safetensors", "pfm"])
def test_mangled_and_cut_to_size(form):
    files, name = damaged(form, lambda data: decoded(data)[: len(data)])
    refused(files, "utf-8-replacement", name)
    files, name = damaged(form, lambda data: data.replace(b"\n", b"\r\n")[: len(data)], arrays=weights(60))
    refused(files, "line-endings", name)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("form", FACTORIES)
def test_decoded_as_latin_1(form, strict):
    files, name = damaged(form, lambda data: data.decode("latin-1").encode())
    assert "Latin-1" in refused(files, "utf-8-replacement", name, strict=strict).message


@pytest.mark.parametrize("form", ["onnx-external", "tfjs"])
def test_a_byte_order_mark_before_the_weights(form):
    files, name = damaged(form, lambda data: b"\xef\xbb\xbf" + data)
    refused(files, "surplus-bytes", name)


def test_crlf_is_a_fault_in_a_raster_but_not_around_it():
    refused({"a.pgm": b"P5\n2 1\n255\n\n ".replace(b"\n", b"\r\n")}, "line-endings", "a.pgm")
    assert tensorio.load(b"P5\r\n2 1\r\n255\r\nA ")["image"].tolist() == [[65, 32]]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("side", [6, 24, 200])
@pytest.mark.parametrize("form", FACTORIES)
def test_lf_turned_into_crlf(form, side, strict):
    arrays = weights(side)
    arrays["c"].view(np.uint8)[-1, -8] = 10
    files, name = damaged(form, lambda data: data.replace(b"\n", b"\r\n"), arrays=arrays)
    if files == files_of(form, arrays):
        pytest.skip("deflate left no LF")
    refused(files, "line-endings", name, strict=strict)


@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_all_files_converted_as_by_a_checkout(form):
    files = {name: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for name, data in files_of(form).items()}
    assert kinds(files) == ["line-endings"]


@pytest.mark.parametrize("damage", [decoded, lambda data: data.replace(b"\n", b"\r\n")])
@pytest.mark.parametrize("form", ["onnx-external", "tfjs", "tfjs-sharded", "safetensors", "npy", "gguf"])
def test_damage_that_starts_far_into_the_file(form, damage):
    arrays = weights(64)
    arrays["a"][:] = 0
    files, name = damaged(form, damage, arrays=arrays)
    refused(files, "utf-8-replacement" if damage is decoded else "line-endings", name, strict=False)


@pytest.mark.parametrize("form", FACTORIES)
def test_crlf_turned_into_lf_in_a_large_file(form):
    files, name = damaged(
        form, lambda data: data.replace(b"\r\n", b"\n"), arrays=weights(1100 if "sharded" in form else 600)
    )
    refused(files, "line-endings", name)


@pytest.mark.parametrize("form", ["tfjs", "onnx-external", "npy", "pfm", "safetensors", "gguf"])
def test_a_cr_that_is_lost_among_the_values_is_a_missing_byte(form):
    arrays = weights()
    arrays["b"].view(np.uint8)[3, :2] = 13, 10
    files, name = damaged(form, lambda data: data.replace(b"\r\n", b"\n"), arrays=arrays)
    assert refused(files, "truncated", name).amount == 1


def test_crlf_turned_into_lf_in_a_header():
    arrays = {"w": np.zeros(0x0A0D, np.float32)}
    files, name = damaged("gguf", lambda data: data.replace(b"\r\n", b"\n"), arrays=arrays)
    refused(files, "line-endings", name)


@pytest.mark.parametrize("form", ["ncnn", "tfjs", "safetensors-sharded"])
def test_a_text_entry_may_have_crlf(form):
    files, _ = damaged(form, lambda data: data.replace(b"\n", b"\r\n"), 0)
    assert b"\r\n" in next(iter(files.values())) and tensorio.check(files).ok
    last = list(files)[-1]
    refused(files | {last: files[last][:-8]}, "truncated", last)


@pytest.mark.parametrize("cut", [1, 2, 5, 500])
@pytest.mark.parametrize("side", [24, 200])
@pytest.mark.parametrize("form", FACTORIES)
def test_truncation_is_not_taken_for_anything_else(form, side, cut):
    files, name = damaged(form, lambda data: data[:-cut], arrays=weights(side))
    refused(files, "truncated", name)


@pytest.mark.parametrize("form", [form for form in NAMED_TENSORS if not form.startswith(("npz", "torch", "tflite"))])
def test_truncation_names_the_first_tensor_lost(form):
    files = files_of(form)
    name, tensors = list(files)[-1], list(tensorio.open(files).tensors)
    lost = 2 if "sharded" in form else 1
    keep = files[name].index(weights()["abc"[lost]][-1].tobytes())
    finding = refused(files | {name: files[name][:keep]}, "truncated", name)
    assert finding.tensor == tensors[lost] and repr(tensors[lost]) in finding.message
    missing = 24 * 4 + (2 - lost) * 24 * 24 * 4
    least = 1 if form == "ncnn" else missing  # the lost tags said how wide the lost values were
    assert least <= finding.amount <= len(files[name]) - keep and f"{finding.amount:,}" in finding.message


@pytest.mark.parametrize(
    "form", [form for form in FACTORIES if form not in ("onnx-external", "tflite")]
)  # neither has an end
def test_surplus(form):
    files, name = damaged(form, lambda data: data + b"\xff" * 99)
    refused(files, "surplus-bytes", name)


@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_every_missing_file_is_reported(form, tmp_path):
    entry, *others = files = files_of(form)
    report = tensorio.check(write_files(tmp_path, {entry: files[entry]}))
    assert [(f.kind, f.file) for f in report.findings] == [("missing-file", str(tmp_path / name)) for name in others]


def test_every_pointer_is_reported():
    entry, *shards = files = files_of("tfjs-sharded")
    assert kinds({entry: files[entry]} | dict.fromkeys(shards, POINTER)) == ["git-lfs-pointer"] * 4


@pytest.mark.parametrize("form", ["tfjs-sharded", "safetensors-sharded"])
def test_swapped_shards(form):
    files = files_of(form)
    first, last = list(files)[1], list(files)[-1]
    assert kinds(files | {first: files[last], last: files[first]}) == ["shard-order"]


def test_checksum():
    files, _ = damaged("npz", lambda data: data[:1000] + bytes([data[1000] ^ 1]) + data[1001:])
    assert kinds(files) == ["checksum"]


def zipped(*names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, '{"keras_version": "3"}')
    return stream.getvalue()


FOREIGN = {
    "m.ggml": ("GGML", b"tjgg\3\0\0\0" + bytes(64)),
    "m.pt2": ("torch.export", b"PK\3\4" + bytes(26) + b"m/data/weights/weight_0" + bytes(64)),
    "m.pte": ("ExecuTorch", b"\x1c\0\0\0ET12" + bytes(64)),
    "m.pb": ("TensorFlow graph", b"\n\x30\n\x05input\x12\x0bPlaceholder" + b"\xff" * 64),
    "m.onnxtxt": ("text format", b"ir_version: 8\ngraph {\n}\n"),
    "m.h5": ("HDF5", b"\x89HDF\r\n\x1a\n" + bytes(64)),
    "m.keras": ("Keras", zipped("metadata.json", "config.json")),
    "m.pnnx.param": ("pnnx", b"7767517\n2 1\npnnx.Input in 0 1 0\npnnx.Output out 1 0 0\n"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_other_formats_are_named(name):
    title, data = FOREIGN[name]
    for files in ({name: data}, {"m.bin": data}, {"m.npz": data}, {name: b"\xfe" * 64}):
        assert title in refused(files, "unsupported-format", *files).message


@pytest.mark.parametrize("form", FACTORIES)
@pytest.mark.parametrize("start", [b"\x1f\x8b\x08\0", b"<p>?", b"\r\n\x80?", b"\x01\xef\xbf\xbd"])
def test_weights_that_resemble_damage_are_fine(form, start):
    constant = np.frombuffer(start * 64, np.float32).reshape(8, 8)
    assert tensorio.check(files_of(form, {"a": constant, "b": constant})).ok


def test_text_kept_in_a_tensor_is_fine(tmp_path):
    text = "".join(f"line {n} \ufffd{n}\r\n" for n in range(99)).encode()
    tensorio.save(tmp_path / "m.safetensors", {"vocabulary": np.frombuffer(text, np.uint8)})
    assert tensorio.check(tmp_path / "m.safetensors").ok


def not_finite(arrays):
    floats = {name: a for name, a in arrays.items() if a.size > 1 and ("float" in a.dtype.name or a.dtype.kind == "c")}
    with np.errstate(all="ignore"):
        counts = {name: int((~np.isfinite(array)).sum()) for name, array in floats.items()}
        masks = [name for name, array in floats.items() if ((array == 0) | (array == -np.inf)).all()]
    return [("non-finite", name, count) for name, count in counts.items() if count and name not in masks]


# Files that their own runtime refuses or misreads, as their formats' pages say.
UNSOUND = ("object-pickle", "legacy-", "v16-python-f16", "v17-8d", "v19-padded", "toco-person-detect")
UNSOUND += ("metadata-types", "big-endian", "version-1")


@pytest.mark.parametrize("case", corpus_cases())
def test_no_false_finding_in_the_corpus(case):
    report = tensorio.check(case["path"])
    if case["case"].startswith(UNSOUND) and not (
        case["case"] == "big-endian" and case["entry"].endswith((".npy", ".pt"))
    ):
        assert not report.ok
        return
    model, skipped = tensorio.open(case["path"]), {note.tensor for note in report.notes if note.kind == "not-decoded"}
    assert skipped <= {t["name"] for t in case["tensors"] if str(t.get("stored")).startswith("IQ")}
    generated = case["source"]["kind"] == "generated"
    expected = not_finite({name: model[name] for name in model if name not in skipped}) if generated else []
    assert [(finding.kind, finding.tensor, finding.amount) for finding in report.findings] == expected


@pytest.mark.parametrize("format", registry.built_in())
def test_the_values_of_generated_models_are_judged_as_numpy_would(format):
    """A generated graph need not be one that a runtime takes; each format's own tests compare those findings."""
    for seed in range(40):
        example = fuzz.example(format, seed)
        model, report = tensorio.open(example.files), tensorio.check(example.files)
        excused = model.binding.format.expects_non_finite(model.binding.parsed)
        of_values = [f for f in report.findings if f.kind in ("non-finite", "zero-filled") and f.tensor not in excused]
        expected = not_finite({name: array for name, array in example.tensors.items() if name not in excused})
        assert sorted((f.kind, f.tensor, f.amount) for f in of_values) == sorted(expected), seed


@pytest.mark.parametrize("form", [form for form in FACTORIES if form != "pgm"])
def test_nan_and_infinity_are_counted(form):
    arrays = weights()
    arrays["b"][5, :3] = np.nan, np.inf, -np.inf
    (finding,) = tensorio.check(files_of(form, arrays)).findings
    assert (finding.kind, finding.amount) == ("non-finite", 3) and "1 NaN and 2 infinite" in finding.message


@pytest.mark.parametrize("size", [3, 700_000])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e5m2", "complex64"])
def test_every_float_type_is_scanned_to_its_end(dtype, size, tmp_path):
    arrays = {str(value): np.full(size, -3, tensorio.codecs.dtype_of(dtype)) for value in ("-inf", "1", "inf", "nan")}
    for value, array in arrays.items():
        array[-1] = float(value)
    tensorio.save(tmp_path / "m.safetensors", arrays | {"mask": np.float32("-inf"), "fill": np.full((1, 1), np.nan)})
    found = {finding.tensor: finding.amount for finding in tensorio.check(tmp_path / "m.safetensors").findings}
    assert found == {"-inf": 1, "inf": 1, "nan": 1}


def test_what_cannot_be_decoded_is_a_note(tmp_path):
    np.savez(path := tmp_path / "m.npz", w=np.zeros(3, "V2"))
    report = tensorio.check(path)
    assert report.ok and [(note.kind, note.tensor) for note in report.notes] == [("not-decoded", "w")]


@pytest.mark.parametrize(("scale", "expected"), [(np.inf, []), (np.nan, ["non-finite"])])
def test_an_int8_scale_may_be_infinite(scale, expected):
    graph = b"7767517\n2 2\nInput in 0 1 x\nInnerProduct fc 1 1 x y 0=2 2=4 8=1\n"
    int8_blob = b"\x38\x4b\x0d\0" + bytes([0, 0, 5, 127])
    assert kinds({"m.param": graph, "m.bin": int8_blob + np.float32([scale, 2, 1]).tobytes()}) == expected


def test_float16_on_request():
    values = np.array([0, 1, 65519, 65520, -1e30, 2**-25, -1e-20, 1e-9, 2**-25 * 1.01], np.float32)
    with np.errstate(all="ignore"):
        half = values.astype(np.float16)
    files = files_of("npy", {"a": values})
    assert tensorio.check(files).ok
    assert {finding.kind: finding.amount for finding in tensorio.check(files, float16=True).findings} == {
        "float16-overflow": np.isinf(half).sum(),
        "float16-underflow": ((half == 0) & (values != 0)).sum(),
    }


@pytest.mark.parametrize("form", ["safetensors", "tfjs-sharded", "pfm", "npz"])
def test_memory_does_not_grow_with_the_model(form):
    files = files_of(form, {"a": np.ones((2048, 4096), np.float32)})
    tensorio.check(files_of(form))
    tracemalloc.start()
    report = tensorio.check(files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.ok and peak < 12e6


def test_an_intact_model_does_not_import_the_diagnosis(tmp_path):
    path = write_files(tmp_path, files_of("tfjs-sharded"))
    code = "import sys, tensorio; tensorio.load(sys.argv[1]); sys.exit('tensorio.ops.diagnosis.causes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 0


def test_names_cannot_steer_the_terminal(cli, tmp_path):
    tensorio.save(tmp_path / "\x1b[2J.safetensors", {"\x1b[31m": np.full(2, np.nan)})
    result = cli("check", tmp_path)
    assert result.code == 1 and "\x1b" not in result.out


def test_statistics_agree_with_numpy():
    rng = np.random.default_rng(1)
    arrays = {"far": rng.normal(1e9, 1, 600_000), "half": rng.normal(0, 99, 999).astype("f2"), "int": np.arange(-5, 99)}
    arrays["far"][7] = np.nan
    found = statistics([Tensor.of(*item) for item in arrays.items()])
    for name, array in arrays.items():
        x = array[np.isfinite(array)].astype(np.float64)
        assert found[name] == pytest.approx((x.min(), x.max(), x.mean(), x.std(), x.size), rel=1e-7)


def test_inspect_stats(cli, tmp_path):
    tensorio.save(path := tmp_path / "m.npz", {"w": np.float32([1, 3]), "text": np.array(["a"]), "none": np.ones(0)})
    assert cli("inspect", path, "--stats").out.splitlines()[-3].split()[-4:] == ["1", "3", "2", "1"]
    records = json.loads(cli("inspect", path, "--stats", "--json").out)["tensors"]
    assert [record["std"] for record in records] == [1, None, None]


def test_a_few_missing_bytes_are_not_blamed_on_text_mode():
    files, name = damaged("safetensors", lambda data: data[:-5], arrays={"a": np.full(999, 10, np.int16)})
    assert "text" not in refused(files, "truncated", name).message


def test_a_wrong_count_is_not_put_down_to_the_download():
    files, name = damaged("gguf", lambda data: data[:8] + (100_000).to_bytes(8, "little") + data[16:])
    (finding,) = tensorio.check(files).findings
    assert finding.file == name and "Download" not in finding.message


@pytest.mark.parametrize("form", FACTORIES)
def test_a_file_of_zeros(form):
    files, name = damaged(form, lambda data: bytes(len(data)), which=0)
    refused(files, "zero-filled", name)


@pytest.mark.parametrize(
    "form", [form for form in FACTORIES if form not in ("onnx", "npz", "npz-deflated", "pgm", "barracuda")]
)
@pytest.mark.parametrize("share", [0.7, 0.5, 0.231])
def test_a_tail_of_zeros(form, share):
    def zeroed(data):
        return data[: -int(len(data) * share)].ljust(len(data), b"\0")

    assert kinds(damaged(form, zeroed, arrays=weights(100))[0]) == ["zero-filled"]


def test_a_hole_of_zeros_and_a_shard_of_them():
    files, _ = damaged("gguf", lambda data: data[:50_001] + bytes(20_000) + data[70_001:], arrays=weights(100))
    (finding,) = tensorio.check(files).findings
    assert (finding.kind, finding.tensor, finding.offset, finding.amount) == ("zero-filled", "b", 50_001, 20_000)
    assert kinds(damaged("tfjs-sharded", lambda data: bytes(len(data)), 2, weights(200))[0]) == ["zero-filled"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_zeros_that_a_sound_model_has(dtype, tmp_path):
    dense = weights(128)["a"]
    padded, pruned = dense.copy(), dense.reshape(32, 8, 8, 8).copy()
    padded[100:], pruned[3:20] = 0, 0
    zeros = {
        "lora_A": dense,
        "lora_B": np.zeros((128, 128)),
        "bias": np.zeros(4096),
        "mask": np.triu(dense),
        "pruned": pruned,
    }
    for last, values in (zeros | {"padded": padded}).items():
        tensorio.save(path := tmp_path / "m.safetensors", zeros | {"~" + last: values}, dtype=dtype)
        assert tensorio.check(path).ok


def test_a_mask_of_minus_infinity_is_sound():
    mask = np.triu(np.full((8, 8), -np.inf, np.float32), 1)
    assert kinds(files_of("safetensors", {"mask": mask})) == []
    assert kinds(files_of("safetensors", {"mask": mask + weights(8)["a"]})) == ["non-finite"]


def test_only_ways_out_that_work_are_offered(cli, tmp_path):
    path = write_files(tmp_path, damaged("safetensors", lambda data: data + b"spare")[0])
    assert "`strict=False`" in tensorio.check(path).findings[0].message
    for result in (cli("check", path), cli("inspect", path)):
        assert "`--no-strict`" in result.out + result.err and "strict=" not in result.out + result.err
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"F33"'))
    assert not re.search("strict|repair", cli("check", path).out)


@pytest.mark.parametrize(("start", "seen"), [(1021, True), (1022, False)])
def test_a_file_of_the_right_size_is_judged_by_its_first_kibibyte(start, seen):
    files, _ = damaged("tfjs", lambda data: (bytes(start) + b"\xef\xbf\xbd" + decoded(data))[: len(data)])
    assert ("utf-8-replacement" in kinds(files)) == seen


@pytest.mark.parametrize(("past", "kind"), [(0, "utf-8-replacement"), (1, "surplus-bytes")])
def test_traces_are_looked_for_in_the_first_16_mib(past, kind):
    files, name = damaged("tfjs", lambda data: bytes((16 << 20) - 3 + past) + b"\xef\xbf\xbd")
    refused(files, kind, name)


@pytest.mark.parametrize(("past", "found"), [(0, True), (1, False)])
def test_crlf_is_undone_on_trial_in_up_to_16_mib(past, found):
    stream = io.BytesIO()
    np.save(stream, np.zeros((16 << 20) - 129 + past, np.uint8))
    assert (kinds({"a.npy": stream.getvalue().replace(b"\n", b"\r\n")}) == ["line-endings"]) == found


@pytest.mark.parametrize(("past", "found"), [(0, True), (1, False)])
def test_a_lost_cr_is_put_back_on_trial_in_up_to_128_kib(past, found):
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (%d,), }" % (size := (128 << 10) - 2582 + past)
    whole = b"\x93NUMPY\1\0\r\n" + header.ljust(0x0A0C) + b"\n" + bytes(size)
    assert tensorio.check(whole).ok and len(whole) - 1 == (128 << 10) + past
    assert (kinds({"a.npy": whole.replace(b"\r\n", b"\n")}) == ["line-endings"]) == found


def test_weights_under_another_name(cli, tmp_path):
    files = files_of("ncnn")
    param = write_files(tmp_path, {"net.param": files["model.param"], "other.bin": files["model.bin"]})
    other, out = tmp_path / "other.bin", tmp_path / "out.npz"
    for command in (["inspect"], ["check"], ["explain"], ["convert", out], ["update", out, "-o", tmp_path / "b.param"]):
        words = [command[0], param, *command[1:]]
        assert cli(*words).code and cli(*words, "--weights", other).code == 0
    assert cli("diff", param, out, "--weights-a", other).code == cli("diff", out, param, "--weights-b", other).code == 0
    assert (tmp_path / "b.bin").read_bytes() == files["model.bin"]
    tensorio.convert(param, out, weights=other, compress=True)
    assert tensorio.diff(weights(), out).same


def test_explain_names_a_failed_download():
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.docs.explain({"model.onnx.gz": gzip.compress(bytes(999))})
    assert caught.value.kind == "gzip"


def test_padding_before_constant_values_is_no_trace_of_text_mode():
    np.savez(stream := io.BytesIO(), **{f"w{n}": np.tile(np.float16([2, 4]), 50) for n in range(9)})
    assert kinds({"m.npz": stream.getvalue().replace(b"w8.npy", b"x8.npy", 1)}) == ["malformed"]


def test_zeros_that_begin_with_a_tensor_and_cover_several():
    arrays = {f"layer{n}": weights(128, n)["a"] * (n < 2) for n in range(5)}
    assert kinds(files_of("onnx-external", {name: array + 0.0 for name, array in arrays.items()})) == ["zero-filled"]


@pytest.mark.parametrize("form", FACTORIES)
def test_five_missing_bytes_are_a_cut(form):
    assert kinds(damaged(form, lambda data: data[:-5])[0]) == ["truncated"]


def test_a_fault_before_weights_of_zeros_is_not_put_down_to_them():
    files, name = damaged("safetensors", lambda data: data.replace(b"F32", b"F33"), arrays={"a": np.zeros(9999, "f4")})
    refused(files, "malformed", name)


@pytest.mark.parametrize("form", ["torch", "npz", "barracuda"])
def test_zeros_over_a_directory_or_a_trailer_are_no_cut_and_no_surplus(form):
    ((name, data),) = files_of(form, weights(100)).items()
    damaged = {name: data[:50_001].ljust(len(data), b"\0")}
    assert [finding.kind for finding in tensorio.check(damaged).findings] == ["zero-filled"]


def test_a_cut_among_values_that_are_zeros_is_a_cut():
    for form in ("torch", "safetensors", "ncnn"):
        *_, last = files = files_of(form, weights(100) | {"c": np.zeros((100, 100), np.float32)})
        assert tensorio.check(files | {last: files[last][:-20_000]}).findings[0].kind == "truncated"


def test_zeros_in_small_tensors_and_small_files():
    ((name, data),) = files_of("safetensors", weights(60)).items()
    hole = {name: data[:17_001] + bytes(8192) + data[17_001 + 8192 :]}
    files = files_of("ncnn")
    for damaged in hole, files | {"model.bin": bytes(len(files["model.bin"]))}:
        assert [finding.kind for finding in tensorio.check(damaged).findings] == ["zero-filled"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\xfd7zXZ\0" + bytes(range(99)), "Unpack it"),
        (b"../../blobs/0a1b2c", "text of a link"),
        (b'{\n  "irVersion": "3",\n  "graph": {}\n}', "text format"),
        (b'name: "net"\ninput: "data"\ninput_dim: 1\nlayer {\n  name: "c"\n}\n', "text format"),
    ],
)
def test_more_that_stands_in_for_a_model(data, words):
    (finding,) = tensorio.check({"m.onnx": data}).findings
    assert finding.kind == "unsupported-format" and words in finding.message


def test_a_suffix_of_another_format_gets_a_note():
    report = tensorio.check({"m.gguf": files_of("safetensors")["model.safetensors"]})
    assert report.ok and "named as gguf, but its content is safetensors" in report.notes[0].message


def test_unused_rows_at_the_end_of_a_file_are_a_note():
    table = weights(200)["a"]
    table[50:] = 0
    report = tensorio.check(files_of("safetensors", {"embedding": table}))
    assert report.ok and [(note.kind, note.amount) for note in report.notes] == [("zero-filled", 150 * 200 * 4)]


def test_a_cut_in_the_header_is_not_given_the_size_of_one_field(tmp_path):
    tensorio.save(path := tmp_path / "m.gguf", weights(), metadata={"tokens": [f"token {n:20}" for n in range(999)]})
    (finding,) = tensorio.check(path.read_bytes()[:20_000]).findings
    assert finding.kind == "truncated" and "short)" not in finding.message and "all that should" in finding.message


def test_a_bundle_is_truncated_wherever_it_is_cut():
    with zipfile.ZipFile(model := io.BytesIO(files_of("tflite", weights(4))["model.tflite"]), "a") as labels:
        labels.writestr("labels.txt", "cat")
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as bundle:
        for name in ("a.tflite", "b.tflite"):
            stream.write(bytes(2))  # as MediaPipe aligns its members
            bundle.start_dir = stream.tell()
            bundle.writestr(name, model.getvalue())
    data = stream.getvalue()
    assert kinds({"m.task": data}) == []
    for size in range(len(data) // 4, len(data), 23):
        assert kinds({"m.task": data[:size]}) == ["truncated"], size


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("value", [{"w": [1.0] * 9, "b": 2}, OrderedDict(trees=[1, 2]), np.ones(9)], ids=type)
def test_a_pickle_is_named_under_any_suffix(value, protocol):
    for suffix in (".tflite", ".onnx", ".pt", ".bin", ".safetensors", ".npy", ".npz", ".gguf", ".nn", ".pkl", ""):
        name = f"m{suffix}"
        finding = refused({name: pickle.dumps(value, protocol)}, "unsupported-format", name)
        assert re.search("is a plain (Python )?pickle", finding.message)


def test_an_unzipped_checkpoint_is_named_and_the_advice_works(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(3)}, tmp_path / "m.pt")
    zipfile.main(["-e", str(tmp_path / "m.pt"), str(tmp_path / "out")])
    for path in (tmp_path / "out", tmp_path / "out" / "m", tmp_path / "out" / "m" / "data.pkl"):
        assert "unzipped" in refused(path, "unsupported-format", tmp_path / "out" / "m" / "data.pkl").message
    zipfile.main(["-c", str(tmp_path / "again.pt"), str(tmp_path / "out" / "m")])
    assert torch.load(tmp_path / "again.pt")["w"].tolist() == [1, 1, 1]


def test_a_tensorflow_checkpoint_is_named(tmp_path):
    table = b"\0\0\6\x08\1\x1a\2\x08\1" + bytes(range(99)) + bytes.fromhex("57fb808b247547db")
    files = {"m.ckpt-9.index": table, "m.ckpt-9.data-00000-of-00001": weights()["a"].tobytes(), "old.ckpt": table[9:]}
    write_files(tmp_path, files | {"checkpoint": b'model_checkpoint_path: "m.ckpt-9"\n'})
    for name in (*files, "checkpoint", "m.ckpt-9"):
        assert "TensorFlow checkpoint" in refused(tmp_path / name, "unsupported-format", tmp_path / name).message
    assert all("TensorFlow checkpoint" in finding.message for finding in tensorio.check(tmp_path).findings)


@pytest.mark.parametrize(("method", "word"), [(zipfile.ZIP_DEFLATED, "compressed"), (zipfile.ZIP_STORED, "stored")])
@pytest.mark.parametrize("name", ["app.apk", "models.zip", "m.onnx"])
def test_the_models_in_an_archive_are_named(name, method, word):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr("AndroidManifest.xml", bytes(600))
        archive.writestr("assets/m.tflite", files_of("tflite")["model.tflite"])
    assert f"'assets/m.tflite' ({word})" in refused({name: stream.getvalue()}, "unsupported-format", name).message


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_an_adapter_with_no_tensors(suffix, tmp_path):
    for stem, expected in {"adapter_model": ["no-weights"], "style_LoRA": ["no-weights"], "optimizer": []}.items():
        tensorio.save(path := tmp_path / (stem + suffix), {})
        assert kinds(path) == expected


def test_weights_that_were_not_gathered():
    hollow = {"q.weight": np.zeros(0, "f2"), "k.weight": np.zeros(0, "f2"), "norm.weight": np.ones(4, "f2")}
    (finding,) = tensorio.check(files_of("torch", hollow)).findings
    assert (finding.kind, finding.amount) == ("no-weights", 2) and "ZeRO-3" in finding.message
    assert kinds(files_of("torch", {"observer.min_val": np.zeros(0, "f4"), "q.weight": np.ones(4, "f4")})) == []


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"vocab_size": 41}, []), ({"vocab_size": 40}, ["shape-mismatch"]), ({"vocab_size": 40, "auto_map": {}}, [])],
)
def test_an_embedding_is_compared_with_the_config(config, expected, tmp_path):
    files = files_of("safetensors", {"model.embed_tokens.weight": np.ones((41, 4), "f4")})
    path = write_files(tmp_path, files | {"config.json": json.dumps({"model_type": "llama", **config}).encode()})
    assert kinds(path) == expected
    assert all("41 rows" in f.message and "vocab_size 40" in f.message for f in tensorio.check(tmp_path).findings)
    (tmp_path / "config.json").write_text('{"vocab_size": 40,}')
    assert [note.kind for note in tensorio.check(path).notes] == ["not-checked"]


@pytest.mark.parametrize(("tokens", "expected"), [(5, []), (4, ["shape-mismatch"])])
def test_an_embedding_is_compared_with_the_vocabulary(tokens, expected, tmp_path):
    keys = {"general.architecture": "llama", "llama.block_count": np.uint32(1), "tokenizer.ggml.tokens": ["t"] * tokens}
    tensorio.save(path := tmp_path / "m.gguf", {"token_embd.weight": np.ones((5, 4), "f4")}, metadata=keys)
    assert kinds(path) == expected


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_tail_of_zeros_after_weights_that_were_widened(narrow):
    arrays = {name: array.astype(tensorio.codecs.dtype_of(narrow)).astype("f4") for name, array in weights(100).items()}
    files, _ = damaged("safetensors", lambda data: data[: 1 << 16].ljust(len(data), b"\0"), arrays=arrays)
    assert kinds(files) == ["zero-filled"]


def test_a_tail_of_zeros_that_begins_in_a_mask():
    arrays = {"causal": np.tri(100, dtype="f4")} | {f"layer{n}": weights(100, n)["a"] for n in range(3)}
    files, _ = damaged("gguf", lambda data: data[:20_000].ljust(len(data), b"\0"), arrays=arrays)
    assert kinds(files) == ["zero-filled"]


@pytest.mark.parametrize("form", ["tfjs", "onnx-external"])
def test_opening_bare_weights_names_their_model(form, tmp_path):
    entry, *_, weights = files = files_of(form)
    write_files(tmp_path, files)
    with pytest.raises(tensorio.FormatError, match=f"holds weights of {entry!r}"):
        tensorio.open(tmp_path / weights)
