"""For any damage of a model, what `repair` writes has all of the original's values, or nothing is written.

A case is one fault, perhaps followed by a mishap in transfer. Some faults, such as a changed weight in a format with no
checksum, give another sound model. `repair` is then held to that model's values.
"""

import gzip
import itertools
import json
import os
import random
import shutil
from collections import Counter
from functools import cache

import numpy as np
import pytest

import tensorio
from tensorio.adapter import registry
from tests.support import exactly, write_files
from tests.support.small_models import FACTORIES, saved, weights

CASES = int(os.environ.get("TENSORIO_EXAMPLES", 50))


def torch_stream(arrays):
    torch = pytest.importorskip("torch")
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return saved("m.pt", lambda path: torch.save(state, path, _use_new_zipfile_serialization=False))


FORMS = {
    **FACTORIES,
    "gguf-split": lambda arrays: saved("m-00001-of-00003.gguf", lambda path: tensorio.save(path, arrays)),
    "torch-stream": torch_stream,
    "torch-sharded": lambda arrays: saved("m.bin.index.json", lambda path: tensorio.save(path, arrays, shard_size=1)),
}
BOM = b"\xef\xbb\xbf"
PAGE = b"<br />\n<b>Warning</b>: Cannot modify header information\n"
ENDINGS = ["dense", "dense", "zero tensor", "zero rows", "one zero", "sparse", "ones", "small integers", "text"]
"""How the last tensor ends decides whether bytes that are pushed past it look like padding."""


@cache
def model(form, ending, seed=0):
    arrays = weights(16, seed)
    last, rng = arrays["c"], np.random.default_rng(seed)
    if ending == "zero tensor":
        last[:] = 0
    elif ending == "zero rows":
        last[-8:] = 0
    elif ending == "one zero":
        last[-1, -1] = 0
    elif ending == "sparse":
        last[rng.random(last.shape) < 0.5] = 0
    elif ending == "ones":
        last[:] = 1
    elif ending == "small integers":
        last.view(np.int32)[:] = rng.integers(0, 99, last.shape)
    elif ending == "text":
        last.view(np.uint8)[:] = rng.integers(ord("a"), ord("z"), (16, 64))
    return FORMS[form](arrays)


def junk(chance):
    size = chance.choice([1, 2, 3, 4, 8, 16, 64, 100, 512, 1024])
    return chance.choice([bytes(size), b"\xff" * size, chance.randbytes(size), b"\n", b"\r\n", b"spare", PAGE])


def spliced(data, chance, removed, added):
    at = chance.choice([chance.randrange(len(data)), max(len(data) - chance.randrange(1, 300), 0)])
    return data[:at] + added + data[at + removed :]


def flipped(data, chance):
    """A bit near either end, where the structure is."""
    at = chance.choice([1, -1]) * chance.randrange(min(len(data), 400))
    changed = bytearray(data)
    changed[at] ^= 1 << chance.randrange(8)
    return bytes(changed)


def resumed_early(data, chance):
    stop = chance.randrange(1, len(data))
    return data[:stop] + data[max(stop - chance.choice([4, 64, 512, 1024]), 0) :]


# Each takes a file, the same file of another model with the same shapes, and the source of chance.
FILE_FAULTS = {
    "appended": lambda data, other, chance: data + junk(chance),
    "prepended": lambda data, other, chance: junk(chance) + data,
    "inserted": lambda data, other, chance: spliced(data, chance, 0, junk(chance)),
    "deleted": lambda data, other, chance: spliced(data, chance, len(junk(chance)), b""),
    "cut": lambda data, other, chance: data[: chance.randrange(len(data))],
    "zeroed": lambda data, other, chance: data[: chance.randrange(len(data))].ljust(len(data), b"\0"),
    "flipped": lambda data, other, chance: flipped(data, chance),
    "saved twice": lambda data, other, chance: chance.choice([data + other, other + data]),
    "saved over a longer file": lambda data, other, chance: data + other[-chance.randrange(64, 2000) :],
    "started over": lambda data, other, chance: data[: chance.randrange(len(data))] + data,
    "resumed early": lambda data, other, chance: resumed_early(data, chance),
    "lost its CRs": lambda data, other, chance: data.replace(b"\r\n", b"\n"),
    "checked out as text": lambda data, other, chance: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
    "decoded": lambda data, other, chance: data.decode(chance.choice(["latin-1", "utf-8"]), "replace").encode(),
}


def shuffled(files, other, chance):
    _, *names = files
    return files | dict(zip(names, chance.sample([files[name] for name in names], len(names)), strict=True))


def replaced_by_a_stranger(files, other, chance):
    """A companion is gone, and one of another model lies beside it."""
    *kept, lost = files
    return {name: files[name] for name in kept or files} | {"other" + os.path.splitext(lost)[1]: other[lost]}


def lost_a_tensor(files, other, chance):
    """A file is written anew with one tensor fewer, while the model's other files stay."""
    *_, last = files
    if not last.endswith(".safetensors") or len(files) == 1:
        return files
    header = json.dumps({"__metadata__": {}}).encode()
    return files | {last: len(header).to_bytes(8, "little") + header}


FOLDER_FAULTS = {fault.__name__: fault for fault in (shuffled, replaced_by_a_stranger, lost_a_tensor)}


def renamed(files, name, rename):
    return {rename(name) if each == name else each: data for each, data in files.items()}


# These lose nothing, so `repair` is expected to undo them.
MISHAPS = {
    "gzip": lambda files, name: files | {name: gzip.compress(files[name], 1)},
    "gz": lambda files, name: renamed(files | {name: gzip.compress(files[name], 1)}, name, lambda old: old + ".gz"),
    "crlf": lambda files, name: files | {name: files[name].replace(b"\n", b"\r\n")},
    "bom": lambda files, name: files | {name: BOM + files[name]},
    "copy": lambda files, name: renamed(files, name, lambda old: " (1)".join(os.path.splitext(old))),
}


def values_of(source):
    return sorted(map(exactly, tensorio.load(source).values()))


def outcome(form, seed, folder):
    """What was done to the model, and whether `repair` refused it, copied it or repaired it."""
    chance = random.Random(f"{form} {seed}")
    ending = chance.choice(ENDINGS)
    files, other = model(form, ending), model(form, ending, 1)
    entry, expected = next(iter(files)), values_of(files)
    fault = chance.choice(
        [None] * 4 + ["appended", "inserted", *FILE_FAULTS, *(FOLDER_FAULTS if len(files) > 1 else ())]
    )
    name = chance.choice([*files, list(files)[-1]])
    if fault in FOLDER_FAULTS:
        files = FOLDER_FAULTS[fault](files, other, chance)
    elif fault:
        files = files | {name: FILE_FAULTS[fault](files[name], other[name], chance)}
    if fault and tensorio.check(files).ok:
        expected = values_of(files)
    mishap = chance.choice(list(MISHAPS)) if not fault or chance.random() < 0.2 else None
    if mishap and name in files:
        files = MISHAPS[mishap](files, name)
        if fault and tensorio.check(files).ok:  # the two have cancelled out in size
            expected = values_of(files)
    case, target = (form, seed, ending, fault, mishap, name), folder / "out" / entry
    try:
        actions = tensorio.repair(write_files(folder / "in", files), target)
    except tensorio.Error:
        assert not target.parent.exists(), case
        return fault, "refused"
    assert values_of(target) == expected, (case, actions)
    return fault, "repaired" if actions else "copied"


@pytest.mark.parametrize("form", FORMS)
def test_the_result_has_the_original_values_or_nothing_is_written(form, tmp_path):
    counts = Counter()
    for seed in range(CASES):
        counts[outcome(form, seed, tmp_path / "case")] += 1
        shutil.rmtree(tmp_path / "case")
    print(form, dict(Counter(result for _, result in counts.elements())))
    # A split GGUF finds its parts by the first one's name, so a renamed first part is refused.
    lossless = sum(count for (fault, _), count in counts.items() if fault is None)
    assert counts[None, "refused"] <= (lossless // 2 if form == "gguf-split" else 0)
    assert sum(count for (_, result), count in counts.items() if result == "refused") <= 0.8 * CASES


def test_the_law_covers_every_format():
    assert {tensorio.open(model(form, "dense")).format for form in FACTORIES} == set(registry.built_in())


@pytest.mark.parametrize("form", ["tfjs-sharded", "safetensors-sharded", "torch-sharded"])
def test_every_order_of_the_shards(form, tmp_path):
    entry, *shards = files = model(form, "dense")
    for number, order in enumerate(itertools.permutations(shards)):
        moved = files | {name: files[source] for name, source in zip(shards, order, strict=True)}
        try:
            actions = tensorio.repair(moved, target := tmp_path / str(number) / entry)
        except tensorio.Error:
            continue
        assert not actions or values_of(target) == values_of(files), order


@pytest.mark.parametrize("form", ["gguf", "safetensors", "npy"])
def test_a_flipped_bit_in_a_header(form, tmp_path):
    ((name, data),) = model(form, "dense").items()
    bits = range(8 * (len(data) - 3 * 16 * 16 * 4))
    for bit in random.Random(0).sample(bits, min(2 * CASES, len(bits))):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        try:
            actions = tensorio.repair({name: changed}, tmp_path / name)
        except tensorio.Error:
            continue
        assert not actions or values_of(tmp_path / name) == values_of({name: data}), (bit, actions)


@pytest.mark.parametrize("ending", ENDINGS[1:])
@pytest.mark.parametrize("form", ["safetensors", "npy", "tfjs"])
def test_weights_that_were_pushed_past_the_end_are_not_taken_for_padding(form, ending, tmp_path):
    *_, last = files = model(form, ending)
    for size in (1, 2, 3, 4, 8, 16, 64, 512, 1024):
        pushed = files | {last: files[last][:-1500] + files[last][-1500 - size :]}
        with pytest.raises(tensorio.Error):
            tensorio.repair(pushed, tmp_path / next(iter(files)))
