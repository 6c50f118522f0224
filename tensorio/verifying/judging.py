"""Comparing outputs with what was expected."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.errors import Finding, printable
from tensorio.model import Model
from tensorio.ops.outcome import precision
from tensorio.verifying.inputs import spelled

_FLOAT32, _16_BITS, _QUANTIZED = 1e-4, 1e-2, 0.1
_MASKED = -9e3
"""Masks fill in or add -1e4 or less."""
_LEAST_COORDINATE, _LEAST_SCORES = 16, 8
_LEAST_SIGNAL = 0.1
"""An output that its inputs hardly move still has this share of the tolerance, for the rounding of its bias."""
_SILENT = 1e-4
"""A detector that finds nothing in noise gives less. So far out on a sigmoid, relative errors mean nothing."""


@dataclass
class Verdict:
    """What `verify` found. `outputs`, `errors` and `cosines` are by the name of the model's output."""

    outputs: dict[str, Array] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    """The largest difference, relative to the largest magnitude that was expected of such values."""
    cosines: dict[str, float] = field(default_factory=dict)
    rtol: float | None = None
    runtimes: list[str] = field(default_factory=list)
    """The name and version of the model's runtime, then of the reference's."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        result = "runs and gives finite outputs" if self.rtol is None else f"agrees within {self.rtol:g}"
        last = f"ok: the model {result}" if self.ok else "not verified"
        last += f" ({', '.join(dict.fromkeys(self.runtimes))})" if self.runtimes else ""
        return "\n".join(map(printable, [*self.notes, *map(str, self.findings), last]))


def tolerance_of(model: Model) -> float:
    """What the coarsest weights allow. Integers without a scale, such as a mask, lose nothing."""
    tensors = model.current().values()
    if model.binding.format.scales(model.binding.parsed) or any(precision(tensor)[1] for tensor in tensors):
        return _QUANTIZED
    return max((tolerance_for(tensor.codec.dtype_name) for tensor in tensors if tensor.size > 1), default=_FLOAT32)


def tolerance_for(dtype: str) -> float:
    size = codecs.dtype_of(dtype).itemsize if codecs.kind_of(dtype) == "float" else 4
    return {1: _QUANTIZED, 2: _16_BITS}.get(size, _FLOAT32)


def judge(
    verdict: Verdict,
    expected: Mapping[str, Array],
    for_zeros: Mapping[str, Array],
    rtol: float | None,
    usual: float,
    are_drawn: bool,
) -> None:
    """Complete a verdict that has its outputs. `for_zeros` are the outputs for inputs of zeros, if it took those."""
    verdict.rtol = (usual if rtol is None else rtol) if expected else None
    constant = []
    for name, output in verdict.outputs.items():
        wanted = expected.get(name, output)
        if wanted.shape != output.shape:
            _fail(verdict, "mismatch", name, f"has the shape {spelled(output.shape)}, not {spelled(wanted.shape)}")
            continue
        if not (codecs.kind_of(output.dtype.name) and codecs.kind_of(wanted.dtype.name)):
            if not np.array_equal(output.astype(str), wanted.astype(str)):
                _fail(verdict, "mismatch", name, "has other text than expected")
            continue
        ours, theirs = _wide(output), _wide(wanted)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        # An infinity that was expected, as in masked logits, is right. NaN equals nothing.
        if wrong := np.count_nonzero(~finite & (ours != theirs) if name in expected else ~finite):
            if name in expected and np.isnan(theirs).any():
                _fail(verdict, "inconclusive", name, "is expected to hold NaN; the inputs may not suit the model")
            else:
                _fail(verdict, "non-finite", name, f"has NaN or infinity in {wrong:,} of {ours.size:,} values")
            continue
        error, signal = _error(output, wanted), _error(for_zeros[name], output) if name in for_zeros else np.inf
        ours, theirs = ours[finite], theirs[finite]
        # Labels and counts are right or wrong, but 8-bit pixels are rounded.
        is_exact = rtol is None and output.dtype.kind in "biu" and output.dtype.name not in ("int8", "uint8")
        limit = 0.0 if is_exact else verdict.rtol or 0.0
        largest = float(np.abs(theirs).max(initial=0))
        # Values this close together would be matched by a constant.
        is_flat = theirs.size > 1 and np.abs(theirs - theirs[0]).max() <= min(limit, usual) * largest
        if not largest or is_flat or not signal:
            constant.append(name)
        if name not in expected:
            continue
        lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
        verdict.errors[name] = error
        verdict.cosines[name] = float(np.vdot(ours, theirs).real / lengths) if lengths else np.nan
        has_error = f"has a relative error of {error:.3g}"
        if error > limit and are_drawn and max(largest, np.abs(ours).max()) < _SILENT:
            _fail(verdict, "inconclusive", name, "is nearly zero for drawn inputs; give `inputs=`")
        elif error > limit:
            _fail(verdict, "mismatch", name, f"{has_error}, above {limit:g}")
        elif rtol is None and error > limit * max(2 * signal, _LEAST_SIGNAL):
            advice = "give other `inputs=`, or the `rtol=` that you accept"
            _fail(verdict, "inconclusive", name, f"{has_error}, and its inputs move it by only {signal:.3g}; {advice}")
    verdict.notes += [f"output {name!r} is constant or all zero, which proves nothing" for name in constant]
    verdict.notes += [
        f"output {name!r} was not compared" for name in verdict.outputs if expected and name not in expected
    ]
    if expected and verdict.ok and expected.keys() <= set(constant):
        message = "all that was compared is constant within the tolerance; give other `inputs=`, or a lower `rtol=`"
        verdict.findings.append(Finding("inconclusive", message))


def excuse_randomness(verdict: Verdict, again: Mapping[str, Array]) -> None:
    """An output that is not the same in a second run, as in a speech synthesizer, cannot match anything."""
    for number, finding in enumerate(verdict.findings):
        name = finding.tensor or ""
        is_numeric = finding.kind == "mismatch" and codecs.kind_of(again[name].dtype.name)
        if is_numeric and _error(again[name], verdict.outputs[name]) > max(verdict.rtol or 0, _FLOAT32):
            message = f"output {name!r} differs from run to run; give `inputs=` that switch its noise off"
            verdict.findings[number] = finding._replace(kind="inconclusive", message=message)


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _error(output: Array, expected: Array) -> float:
    """The largest relative difference. It is infinite for another shape, or for NaN."""
    if output.shape != expected.shape:
        return np.inf
    ours, theirs = _wide(output), _wide(expected)
    error = float(np.max(np.abs(ours - theirs) / _scales(theirs), initial=0, where=ours != theirs))
    return np.inf if np.isnan(error) else error


def _scales(expected: Array) -> Array:
    """What the error of each value is relative to: the largest magnitude, unless that is of another kind of value.

    Beside masked logits, or the coordinates of a detector's boxes, any scores would be within the tolerance.
    """
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    scales, is_masked = np.full(sizes.shape, sizes.max(initial=0)), expected.real < _MASKED
    if 0 < (unmasked := sizes.max(initial=0, where=~is_masked)) < -_MASKED / 10:
        scales[~is_masked] = unmasked
    for axis in range(sizes.ndim):
        peaks = sizes.max(tuple(other for other in range(sizes.ndim) if other != axis), keepdims=True, initial=0)
        are_scores = (peaks > 0) & (peaks <= 1)
        if sizes.size >= _LEAST_SCORES * peaks.size and not ((peaks > 1) & (peaks < _LEAST_COORDINATE)).any():
            scales = np.where(are_scores, np.minimum(scales, 1), scales)
    return scales


def _fail(verdict: Verdict, kind: str, name: str, message: str) -> None:
    verdict.findings.append(Finding(kind, f"output {name!r} {message}", tensor=name))
