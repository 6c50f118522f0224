"""Fuzzing."""

import random

from benchmarks.harness import Case
from tensorio.adapter import registry
from tensorio.fuzz import corpus
from tensorio.fuzz.damage import Subject
from tests import toy_loader

RUNS, TRIALS = 200, 10


def verdict(data, bugs):
    try:
        toy_loader.load(data, bugs)
    except (toy_loader.Refused, toy_loader.Crashed, toy_loader.Hung) as failure:
        return type(failure)
    return None


def found(inputs):
    """The planted bugs that some input exposes. Byte flips carry no label, so a correct loader is their oracle."""
    return sum(any(verdict(data, [bug]) != verdict(data, []) for data in inputs) for bug in toy_loader.BUGS)


def flipped(data, seed):
    chance = random.Random(seed)
    for _ in range(RUNS):
        place = chance.randrange(len(data))
        yield data[:place] + bytes([data[place] ^ chance.randrange(1, 256)]) + data[place + 1 :]


def cases(folder):
    from samples.make_tiny import tiny

    sample, subject, total = tiny().to_bytes()["model.nn"], Subject("barracuda"), TRIALS * len(toy_loader.BUGS)
    ours = sum(found([case.files["model.nn"] for case in corpus.cases(subject, RUNS, seed)]) for seed in range(TRIALS))
    flips = sum(found(list(flipped(sample, seed))) for seed in range(TRIALS))
    share = f"planted bugs found in {RUNS} runs: {ours / total:.0%}; by byte flips of `tiny.nn`: {flips / total:.0%}"
    for format in registry.built_in():
        subject = Subject(format)
        note = share if format == "barracuda" else ""
        yield Case(
            f"{format}: 100 cases", lambda subject=subject: list(corpus.cases(subject, 100)), {}, note, items=100
        )
