"""`verify`: run a model in the runtime of its format, and compare what it computes."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter import replacing
from tensorio.adapter.runtime import Port
from tensorio.codecs import Array
from tensorio.errors import Error, Finding, FormatError
from tensorio.files.source import PathLike, SourceLike
from tensorio.model import Model, reread
from tensorio.ops.loading import load
from tensorio.ops.opening import SOURCE_OPTIONS, is_arrays, using
from tensorio.tensor import as_array
from tensorio.verifying.inputs import (
    drawn,
    fitted,
    image_for,
    in_shape,
    is_mask,
    matched,
    real,
    shapes_to_try,
    spelled,
    with_channels,
)
from tensorio.verifying.judging import Verdict, excuse_randomness, judge, tolerance_for, tolerance_of
from tensorio.verifying.running import MissingRuntimeError, Run, Subject, run

__all__ = ["Verdict", "verify"]

_LATER_STEPS = [f"step {number}" for number in range(2, 17)]
"""Further runs of two models that keep state. In the first, the weights for the state multiply zeros."""


def verify(
    model: SourceLike | Model,
    inputs: Any = None,
    expect: Any = None,
    against: SourceLike | Model | None = None,
    rtol: float | None = None,
    python: PathLike | None = None,
    *,
    shape: Mapping[str, Sequence[int]] | None = None,
    timeout: float = 300,
    **options: Any,
) -> Verdict:
    """Run a model in its own runtime, in a child process. A wrong call raises; a fault of the model is a finding.

    inputs, expect: an array, a list or mapping of arrays, or a source. Inputs that are not given are drawn.
    against: a model whose outputs for the same inputs are the expected ones.
    rtol: the error allowed, relative to an output's largest magnitude. The default follows the coarsest weights.
    python: the interpreter that has the runtime, by default this one. It does not need tensorio.
    shape: the shapes of inputs to draw, by name.
    timeout: the seconds that each child process may take.
    options: those of `open`.
    """
    if expect is not None and against is not None:
        raise Error("give `expect=` or `against=`, not both")
    if not (timeout > 0 and 0 <= (rtol or 0) < np.inf):
        raise Error("`timeout=` must be positive, and `rtol=` finite and not negative")
    if not all(isinstance(size, int | np.integer) and size >= 0 for sizes in (shape or {}).values() for size in sizes):
        raise Error("`shape=` maps the names of inputs to sequences of sizes")
    with ExitStack() as stack, np.errstate(all="ignore"):
        try:
            subjects = [_subject(stack, model, options)]
        except FormatError as error:
            if error.kind in ("missing-file", "unreadable", "unknown-format"):
                raise
            return Verdict(findings=[Finding.of(error)])
        if against is not None:
            subjects.append(_subject(stack, against, {key: options[key] for key in SOURCE_OPTIONS if key in options}))
        expected = _arrays(expect, "expect")
        matched(expected, subjects[0].runtime.outputs, "outputs")  # a wrong call is refused before the run
        verdict, interpreter = Verdict(), None if python is None else os.fspath(python)
        given = _arrays(inputs, "inputs", subjects[0].runtime.inputs)
        runs = _runs(verdict, subjects, given, shape or {}, bool(expected), interpreter, timeout)
        verdict.runtimes = [item.version for item in runs]
        if verdict.ok:
            _compare(verdict, subjects, runs, expected, rtol, are_drawn=not given)
        if any(finding.kind == "mismatch" and finding.tensor for finding in verdict.findings):
            again = run(subjects[0], {"main": runs[0].inputs["main"]}, interpreter, timeout)
            if not again.failure:
                excuse_randomness(verdict, _named(again, subjects[0])["main"])
        return verdict


def _compare(
    verdict: Verdict,
    subjects: list[Subject],
    runs: list[Run],
    expected: Mapping[str, Array],
    rtol: float | None,
    are_drawn: bool,
) -> None:
    ports, ours = subjects[0].runtime.outputs, _named(runs[0], subjects[0])
    theirs = _named(runs[1], subjects[1]) if len(runs) > 1 else {"main": dict(expected)}
    if not all(subject.runtime.outputs for subject in subjects):
        raise Error("a model without outputs computes nothing to verify")
    verdict.outputs = ours["main"]
    try:
        targets = matched(theirs["main"], ports, "outputs")
    except Error as error:
        verdict.findings.append(Finding("mismatch", str(error)))
        return
    usual = [tolerance_of(subject.model) for subject in subjects if targets]
    usual += [tolerance_for(array.dtype.name) for array in theirs["main"].values()]
    channels_move = any(subject.runtime.channels_last for subject in subjects)

    def judged(result: Verdict, feed: str, for_zeros: Mapping[str, Array]) -> Verdict:
        wanted = {port.name: real(theirs[feed][name], port) for name, port in targets.items()}
        for name, array in wanted.items():
            fit = in_shape(array, result.outputs[name].shape, channels_move)
            wanted[name] = array if fit is None else fit
        judge(result, wanted, for_zeros, rtol, max(usual, default=0), are_drawn)
        return result

    judged(verdict, "main", ours.get("zeros", {}))
    for step in _LATER_STEPS:
        if not verdict.ok or step not in theirs:
            break
        if step not in ours:
            verdict.findings.append(
                Finding("refused", f"at {step}, the model fails to run, and the reference does not")
            )
        else:
            failures = [item for item in judged(Verdict(ours[step]), step, {}).findings if item.kind != "inconclusive"]
            verdict.findings += [item._replace(message=f"at {step}, {item.message}") for item in failures]
    if verdict.ok and "weak" in ours and "weak" in theirs:
        for finding in judged(Verdict(ours["weak"]), "weak", {}).findings:
            if finding.kind == "mismatch":
                message = f"for drawn inputs of a tenth the size, {finding.message}; give `inputs=`"
                verdict.findings.append(finding._replace(kind="inconclusive", message=message))


def _named(done: Run, subject: Subject) -> dict[str, dict[str, Array]]:
    """For each feed, the values that the outputs stand for."""
    ports = subject.runtime.outputs
    return {
        feed: {port.name: real(array, port) for port, array in zip(ports, arrays, strict=True)}
        for feed, arrays in done.outputs.items()
    }


def _subject(stack: ExitStack, source: SourceLike | Model, options: Mapping[str, Any]) -> Subject:
    """A path is run as it lies on disk. Anything else, such as an edited model, is saved to a temporary folder."""
    if isinstance(source, str | os.PathLike) and _is_bundle(os.fspath(source)):
        from tensorio import unreal

        source = stack.enter_context(unreal.read(source).open())
    if isinstance(source, Model):  # edits of its container may have changed its inputs and outputs
        source = reread(source.binding, source.render())
    model = stack.enter_context(using(source, **options))
    format, files = model.binding.format, model.binding.source
    runtime = format.runtime(model.binding.parsed)
    if runtime is None:
        raise Error(f"no runtime for {model.format} files can be driven from Python; `tensorio.diff` compares weights")
    for port in *runtime.inputs, *runtime.outputs:
        if port.dtype in codecs.BITS:
            raise Error(f"{port.name!r} is {port.dtype}, which runtimes cannot exchange with numpy")
    paths = [os.path.join(files.folder or "", name) for name in model.files]
    if files.folder is None or not all(map(os.path.isfile, paths)):
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorio-", ignore_cleanup_errors=True))
        rendered = model.render(model.files[0] if os.path.splitext(model.files[0])[1] else "model" + format.suffixes[0])
        paths = [os.path.join(folder, name) for name in rendered]
        replacing.write(paths[0], rendered, None, None)
    return Subject(model, runtime._replace(inputs=[with_channels(model, port) for port in runtime.inputs]), paths)


def _is_bundle(path: str) -> bool:
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return os.path.isfile(os.path.join(folder, "OnnxExternalDataDescriptor"))


def _arrays(given: Any, keyword: str, ports: Sequence[Port] = ()) -> dict[str, Array]:
    if given is None:
        return {}
    if isinstance(given, list | tuple):
        given = {f"array {number}": item for number, item in enumerate(given)}
    elif hasattr(given, "dtype") or isinstance(given, int | float):
        given = {"array": given}
    if not is_arrays(given):
        with using(given) as model:
            is_image = model.format == "netpbm" and len(model) == len(ports) == 1
            given = {"image": image_for(model, ports[0])} if is_image else load(model)
    if not given:
        raise Error(f"`{keyword}=` holds no arrays")
    return {name: as_array(name, values) for name, values in given.items()}


def _runs(
    verdict: Verdict,
    subjects: list[Subject],
    given: Mapping[str, Array],
    shape: Mapping[str, Sequence[int]],
    has_expectation: bool,
    python: str | None,
    timeout: float,
) -> list[Run]:
    """Run the model and the reference, if any, on the same inputs. Failures go into the verdict."""
    # The side that says most about its inputs leads: they are drawn for it, and fitted to the other.
    leader = min(subjects, key=_vagueness)
    ports = leader.runtime.inputs
    if any(len(subject.runtime.inputs) != len(ports) for subject in subjects):
        raise Error("the two models have different numbers of inputs")
    sides = [matched([port.name for port in ports], subject.runtime.inputs, "inputs") for subject in subjects]
    own = {port.name: name for side in sides[::-1] for name, port in side.items()}
    by_port = matched(given, subjects[0].runtime.inputs, "inputs") if given.keys() - own.keys() else {}
    values = {own[by_port[name].name if by_port else name]: array for name, array in given.items()}
    values = {name: real(array, sides[0][name]) for name, array in values.items()}
    if unknown := shape.keys() - own.keys():
        raise Error(f"the model has no input {min(unknown)!r}, only {list(own)}")
    known = {name: array.shape for name, array in values.items()} | {own[name]: shape[name] for name in shape}
    missing = [port for port in ports if port.name not in values]
    try:
        attempts = shapes_to_try(leader, known)
    except Error:
        # Whether the runtime takes the model at all can be told without inputs.
        if not (loading := run(subjects[0], {}, python, timeout)).failure:
            raise
        verdict.findings.append(loading.failure)
        return [loading]
    is_guess = len(attempts) > 1 or any(port.hint and port.name not in known for port in missing)
    is_guess |= any(codecs.kind_of(port.dtype or "") != "float" and not port.scale for port in missing)
    keep_state = [subject.runtime.keeps_state for subject in subjects]
    are_alike = keep_state in ([False, False], [True, True])  # or else they agree in their first run only
    first_failure = None
    for shapes in attempts:
        random = np.random.RandomState(0)  # unlike `default_rng`, the same in every numpy
        inputs = values | {port.name: drawn(leader.model, port, shapes[port.name], random) for port in missing}
        runs: list[Run] = []
        for subject, side in zip(subjects, sides, strict=True):
            by_name, own_ports = {port.name: inputs[name] for name, port in side.items()}, subject.runtime.inputs
            feeds, is_reference = {"main": [fitted(by_name[port.name], port) for port in own_ports]}, bool(runs)
            if keep_state == [True, True]:
                feeds |= dict.fromkeys(_LATER_STEPS, feeds["main"])
            if are_alike and not values and any(port.dtype == "float32" for port in ports):
                # Full-scale noise can saturate a model of sound, which then gives the same whatever its weights.
                feeds["weak"] = _scaled(feeds["main"], own_ports, 0.1)
            if ports and not is_reference and (has_expectation or len(subjects) > 1):
                feeds["zeros"] = _scaled(feeds["main"], own_ports, 0)  # what stays the same for these is only a bias
            try:
                runs.append(run(subject, feeds, python, timeout))
            except MissingRuntimeError:
                if python is None or not is_reference:
                    raise
                runs.append(run(subject, feeds, None, timeout))  # `python` need only have the runtime under test
        ours, theirs = runs[0].failure, runs[-1].failure
        # A failure says nothing of the model if the inputs were guessed, and no reference shows that they are valid.
        may_be_inputs = is_guess and runs[0].stage == "run" and (theirs or not subjects[-1].runtime.checks_shapes)
        first_failure = first_failure or ours
        failure = next((item.failure for item in runs if item.stage == "run"), None)
        if not failure or failure.kind == "timeout" or (ours and not may_be_inputs):
            break
    if ours and may_be_inputs and first_failure:
        advice = "the model loads, but drawn inputs may not suit it; give `inputs=` or `shape=`. "
        verdict.findings.append(first_failure._replace(kind="inconclusive", message=advice + first_failure.message))
        shapes = attempts[0]
    elif ours:
        verdict.findings.append(ours)
    elif theirs:
        verdict.findings.append(theirs._replace(kind="inconclusive", message=f"as the reference, {theirs.message}"))
    if missing and runs[0].stage != "load":
        verdict.notes.append("drawn inputs: " + ", ".join(f"{p.name} {spelled(shapes[p.name])}" for p in missing))
    return runs


def _scaled(feed: list[Array], ports: Sequence[Port], factor: float) -> list[Array]:
    """Inputs with less signal, or none. Masks stay, and so do integers unless the factor is 0."""

    def scaled(array: Array, port: Port) -> Array:
        if not factor:
            return np.full_like(array, port.zero_point)
        return np.asarray(array * factor) if array.dtype.kind == "f" else array

    return [array if is_mask(port) else scaled(array, port) for array, port in zip(feed, ports, strict=True)]


def _vagueness(subject: Subject) -> tuple[bool, int]:
    sizes = [size for port in subject.runtime.inputs for size in port.hint or port.shape or [None]]
    unknown = sum(not isinstance(size, int) for size in sizes)
    return bool(unknown) and not subject.runtime.checks_shapes, unknown
