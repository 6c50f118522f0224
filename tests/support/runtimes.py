"""What `verify` does in a child process, done in this one, which spares each test the start of a runtime."""

import os
import runpy

import numpy as np
import pytest

import tensorio
from tensorio.verifying.inputs import fitted


def outputs(path, *inputs):
    return runner(path)(*inputs)


def runner(path):
    """A function from inputs to what the format's own runtime computes. Skips the test if that is not installed."""
    with tensorio.open(path) as model:
        runtime = model.binding.format.runtime(model.binding.parsed)
        paths = [os.path.join(os.path.dirname(path), name) for name in model.files]
    driver = runpy.run_path(runtime.driver)
    try:
        driver["start"]()
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    run = driver["load"](paths, runtime.settings)
    return lambda *inputs: run([fitted(np.asarray(x), port) for x, port in zip(inputs, runtime.inputs, strict=True)])
