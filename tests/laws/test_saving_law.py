"""After any saves in a folder, each target has the values of exactly one save, and every other model has its own.

A reader meanwhile sees one version, or an error of the kind `changed`.
"""

import os
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tensorio
from tests.support import snapshot, write_files
from tests.support.small_models import SEVERAL_FILES, files_of

IS_LONG = "TENSORIO_EXAMPLES" in os.environ
EXAMPLES = int(os.environ.get("TENSORIO_EXAMPLES", 6))
FIRST_SEED = random.randrange(1 << 30) if IS_LONG else 0


@cache
def version(form, number, side=24):
    """The files of a model in which every value is `number`."""
    return files_of(form, {name: np.full((side, side), number, np.float32) for name in "abc"})


def values(source):
    return [np.unique(array).tolist() for array in tensorio.load(source).values()]


def layout_options(form, rng):
    choices = [{}, {"dtype": "float16"}] if form != "onnx-external" else [{}, {"external": "one"}]
    if form != "ncnn":
        choices.append({"shard_size": rng.choice([2400, 5000, 10**6])})
    if form == "onnx-external":
        choices += [{"external": "inline"}, {"external": "per-tensor"}]
    return rng.choice(choices)


def step(form, folder, expected, number, rng):
    """One thing that a user does in a folder. `expected` has the values of each entry, and is brought up to date."""
    usual = next(iter(version(form, 0)))
    target = folder / rng.choice([usual, usual, "other." + usual.partition(".")[2]])
    action = rng.choice(["save", "copy", "copy", "edit", "convert"]) if target in expected else "save"
    options = {"overwrite": rng.choice([None, True]), **layout_options(form, rng)}
    if action == "save":
        tensorio.open(version(form, number, rng.choice([24, 24, 32]))).save(target, **options)
        expected[target] = [[number]] * 3
    elif action == "edit":
        with tensorio.open(target) as model:
            first = next(iter(model))
            model[first] = np.full_like(model[first], number)
            model.save(target, **options)
        expected[target] = values(target)
        assert [number] in expected[target]
    elif action == "convert":
        source = rng.choice(sorted(expected))
        before = expected[source]
        tensorio.convert(source, target, **options)
        expected[target] = before
    elif form != "ncnn":  # whose graph does not name its weights, so that a copy has none
        name = rng.choice(["release-{}", "{}.bak", "{}~", ".{}.orig", "backup"]).format(target.name)
        expected[shutil.copy(target, folder / name)] = expected[target]


@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_saves_in_turn_change_only_their_targets(form, tmp_path):
    refusals, steps = Counter(), 12
    for seed in range(FIRST_SEED, FIRST_SEED + EXAMPLES):
        rng, expected = random.Random(seed), {}
        (folder := tmp_path / str(seed)).mkdir()
        for number in range(1, steps + 1):
            before = snapshot(folder)
            try:
                step(form, folder, expected, number, rng)
            except tensorio.Error as error:
                refusals[str(error).replace(str(folder), "")] += 1
                assert snapshot(folder) == before, seed
            assert {entry: sorted(values(entry)) for entry in expected} == {
                entry: sorted(each) for entry, each in expected.items()
            }, seed
        assert not [name for name in os.listdir(folder) if name.startswith(".tensorio") or name.endswith(".saving")]
        shutil.rmtree(folder)
    assert refusals.total() <= 0.05 * steps * EXAMPLES, refusals


@pytest.mark.parametrize("overwrite", [None, True])
@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_no_companion_is_the_target_of_another_model(form, overwrite, tmp_path):
    write_files(tmp_path, files := version(form, 1))
    for name in list(files)[1:]:
        with pytest.raises(tensorio.Error, match="also belongs to"):
            tensorio.save(tmp_path / name, {"a": np.zeros(3)}, format="safetensors", overwrite=overwrite)
    assert values(tmp_path) == [[1]] * 3


@pytest.mark.parametrize("side", [24, 200])
@pytest.mark.parametrize("form", ["ncnn", "tfjs-sharded", "onnx-external", "safetensors-sharded"])
def test_two_savers_and_a_reader_never_mix_versions(form, side, tmp_path, monkeypatch):
    models = [tensorio.open(version(form, number, side + number // 2)) for number in range(4)]
    models[0].save(path := tmp_path / models[0].files[0])
    whole, rng, replace = [[[number]] * 3 for number in range(4)], random.Random(FIRST_SEED), os.replace
    # Threads then take turns between any two renames.
    monkeypatch.setattr(os, "replace", lambda old, new: time.sleep(rng.random() / 2000) or replace(old, new))

    def save(numbers):
        for number in numbers * max(EXAMPLES // 2, 1):
            models[number].save(path)
            time.sleep(rng.random() / 100)

    with ThreadPoolExecutor(2) as pool:
        savers = [pool.submit(save, [0, 2]), pool.submit(save, [1, 3])]
        while not all(saver.done() for saver in savers):
            try:
                assert values(path) in whole
            except tensorio.FormatError as error:
                assert error.kind == "changed", error
    assert [saver.exception() for saver in savers] == [None, None]
    assert values(path) in whole[2:]
    assert sorted(tensorio.open(path).files) == sorted(os.listdir(tmp_path))
