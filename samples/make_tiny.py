"""Write tiny.nn, a two-layer policy network in Unity Barracuda's format: python samples/make_tiny.py"""

from pathlib import Path

import numpy as np

from tensorio.formats import barracuda


def ramp(*shape):
    return (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 17 - 8) / 16


def tiny():
    return barracuda.build(
        [
            barracuda.Layer("hidden", "Dense", ["observation"], ["hidden/kernel", "hidden/bias"], activation="Relu"),
            barracuda.Layer("action", "Dense", ["hidden"], ["action/kernel", "action/bias"], activation="Tanh"),
        ],
        {"hidden/kernel": ramp(8, 16), "hidden/bias": ramp(16), "action/kernel": ramp(16, 2), "action/bias": ramp(2)},
        inputs={"observation": [-1, 1, 1, 8]},
        outputs=["action"],
        version=16,
        producer_name="tensorio",
    )


if __name__ == "__main__":
    tiny().save(Path(__file__).with_name("tiny.nn"))
