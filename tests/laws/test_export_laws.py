"""The laws of `diff` and `update`, over generated networks and their real exports. The runtimes are the judges.

`TENSORIO_EXPORTS` names a folder in which exports are kept, for runs that repeat a `--hypothesis-seed`.
"""

import copy
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, reject, settings

import tensorio
from tests.support import exports, networks
from tests.support.exports import arrays_of, torch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return Path(os.environ.get("TENSORIO_EXPORTS") or tmp_path_factory.mktemp("exports"))


def distance(path, net):
    """How far what the runtime computes lies from what PyTorch does, as a share of that."""
    inputs = networks.inputs(net, 4)
    with torch.no_grad():
        expected = np.concatenate([net(x).numpy().ravel() for x in inputs])
    found = np.concatenate(exports.run_all(path, inputs))
    return np.nan_to_num(np.linalg.norm(found - expected) / np.linalg.norm(expected), nan=np.inf)


def right_export(design, cache):
    """A network, its export, and the distance that its runtime is allowed. A tool that fails rejects the example."""
    net = design.network()
    try:
        path = design.export(net, cache)
        error = distance(path, net)
    except Exception:
        reject()
    is_rounded = design.quantizer in networks.QUANTIZERS
    if error > (0.2 if is_rounded else 0.01):
        reject()
    return net, path, 4 * error + (2e-3 if is_rounded or design.exporter == "pnnx" else 2e-5)


def with_weights(net, arrays):
    net = copy.deepcopy(net)
    net.load_state_dict({name: torch.from_numpy(np.array(array)) for name, array in arrays.items()})
    return net


def wrong_values(arrays, choose):
    """Ways in which people get the values of one tensor wrong."""
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f"]
    noise = np.random.default_rng(0).standard_normal
    for spoil in (
        lambda array: array * np.float32(choose([2, 255, 0.6, 1.1, -1, 0])),
        lambda array: array + noise(array.shape, np.float32) * np.abs(array).max() / 4,
        lambda array: np.where(np.arange(array.size).reshape(array.shape) == array.size // 2, array + 0.7, array),
    ):
        name = choose(floats)
        yield {name: spoil(arrays[name])}
    # Zeros and ones are in every graph, so it is easy to find them in the wrong place.
    if fills := [name for name in floats if np.isin(np.unique(arrays[name]), (0, 1)).all()]:
        name = choose(fills)
        yield {name: 1 - arrays[name]}


def wrong_places(arrays, choose):
    """Rows shifted, two tensors swapped, two modules swapped, and a square weight transposed."""
    floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    name = choose(list(floats))
    yield {name: np.roll(floats[name], 1, 0 if floats[name].ndim else None)}
    if pairs := [(a, b) for a in floats for b in floats if a < b and floats[a].shape == floats[b].shape]:
        a, b = choose(pairs)
        yield {a: floats[b], b: floats[a]}
    modules = {}
    for name, array in floats.items():
        module, _, leaf = name.rpartition(".")
        modules.setdefault(module, {})[leaf] = array.shape
    if pairs := [(a, b) for a in modules for b in modules if a < b and modules[a] == modules[b]]:
        a, b = choose(pairs)
        yield {f"{x}.{leaf}": floats[f"{y}.{leaf}"] for x, y in ((a, b), (b, a)) for leaf in modules[a]}
    if squares := [name for name, array in floats.items() if array.ndim > 1 and array.shape[0] == array.shape[1]]:
        name = choose(squares)
        yield {name: floats[name].swapaxes(0, 1)}


def assert_mostly(outcomes, law):
    """A refusal satisfies a law, so those of right exports of supported networks are bounded."""
    print(f"{law}: {dict(outcomes)}")
    done, refused = outcomes["supported, done"], outcomes["supported, refused"]
    assert done and refused <= max(0.05 * (done + refused), 4)


def outcome(design, is_done):
    return f"{'supported' if design.is_supported else 'other'}, {'done' if is_done else 'refused'}"


def check_diff(design, cache, folder, outcomes):
    net, path, allowed = right_export(design, cache)
    arrays, choose = arrays_of(net), random.Random(design.seed).choice

    def diff(arrays, **options):
        tensorio.save(folder / "weights.safetensors", arrays, {"format": "pt"})
        return tensorio.diff(folder / "weights.safetensors", path, **options)

    outcomes[outcome(design, diff(arrays).same)] += 1
    for spoils in (wrong_values, wrong_places):
        for spoiled in spoils(arrays, choose):
            result = diff(arrays | spoiled, subset=True)  # which passes whatever passes without it
            outcomes["spoiled"] += 1
            if result.same and distance(path, with_weights(net, arrays | spoiled)) > allowed:
                unplaced = {name for match in result.unplaced for name in match.sources}
                # exp(zeros) is ones, so a gain of ones is in the export, though in another place.
                has_ones = not design.is_trained and all(name.endswith("log_std") for name in spoiled)
                assert (spoils is wrong_places or has_ones) and not unplaced.isdisjoint(spoiled), list(spoiled)
                outcomes["spoiled, counted as unplaced"] += 1
    if layers := [name for name, array in arrays.items() if array.ndim == 2 and name.endswith(".weight")]:
        layer = choose(layers)
        rows, columns = arrays[layer].shape
        adapter = {"lora_A.weight": np.ones((2, columns), "f4"), "lora_B.weight": np.ones((rows, 2), "f4")}
        unmerged = {layer.removesuffix("weight") + name: array for name, array in adapter.items()}
        assert not diff(arrays | unmerged, subset=True).same


def check_update(design, cache, folder, outcomes):
    net, path, allowed = right_export(design, cache)
    old, out = arrays_of(net), folder / path.name
    one = random.Random(design.seed).choice(list(old))
    share = 0.1 if design.quantizer.startswith("Q") else 0.3  # the scales of activations stay as they were
    for names in (None, [one]):
        new = networks.moved(net, design.seed + 1, share, names)
        try:
            tensorio.update(path, arrays_of(new), out, like=old, overwrite=True)
        except tensorio.Error as refusal:
            # pnnx writes scalars into the graph's text, which `update` does not edit. No recipe could help there.
            is_in_graph = design.exporter == "pnnx" and "wrote it into the graph" in str(refusal)
            has_scalars = any(array.size <= 2 and array.dtype.kind == "f" for array in old.values())
            outcomes["scalar in pnnx's graph" if is_in_graph and has_scalars else outcome(design, False)] += 1
            continue
        outcomes[outcome(design, True)] += 1
        error = distance(out, new)
        assert error <= allowed or error <= 4 * distance(design.export(new, folder / str(names)), new), names


def check_update_by_name(design, cache, folder, outcomes):
    """Each tensor that kept its name, alone and all together. Any may be refused, so nothing bounds that."""
    net, path, allowed = right_export(design, cache)
    with tensorio.open(path) as model:
        kept = [name for name in arrays_of(net) if name in model.tensors]
    for names in [kept, *([name] for name in kept)] if kept and not design.quantizer.startswith("Q") else ():
        new = networks.moved(net, design.seed + 1, 0.3, names)
        given = {name: array for name, array in arrays_of(new).items() if name in names}
        try:
            tensorio.update(path, given, folder / path.name, overwrite=True)
        except tensorio.Error:
            outcomes["refused"] += 1
            continue
        outcomes[outcome(design, True)] += 1
        error = distance(folder / path.name, new)
        assert error <= allowed or error <= 4 * distance(design.export(new, folder / "again"), new), names
        shutil.rmtree(folder / "again", ignore_errors=True)


@pytest.mark.parametrize("check", [check_diff, check_update, check_update_by_name])
def test_no_wrong_yes(check, cache, tmp_path_factory):
    outcomes = Counter()

    # Each example is an export, so there are few by default, and one that fails is not shrunk.
    @settings(max_examples=int(os.environ.get("TENSORIO_EXAMPLES", 20)), phases=[Phase.generate])
    @given(networks.designs())
    def run(design):
        check(design, cache, tmp_path_factory.mktemp("law"), outcomes)
        outcomes["networks"] += 1

    run()
    assert_mostly(outcomes, check.__name__)
