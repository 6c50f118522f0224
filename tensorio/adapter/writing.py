"""Having a format lay a model out, and writing the result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from tensorio import codecs
from tensorio.adapter import casting, checksums, hub_config, read_back, refusals, replacing
from tensorio.adapter.format import Files, codes_and_scales, parse
from tensorio.adapter.options import CastOptions, made, names_of
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import CastError, Error, FormatError
from tensorio.files.ranges import Composed
from tensorio.files.saving import Progress, Target
from tensorio.files.source import Source
from tensorio.host.collector import Paused
from tensorio.tensor import Tensor


class Output(NamedTuple):
    path: Target
    overwrite: bool | None
    progress: Progress | None


def save(
    format: AnyFormat,
    name: str,
    changes: Changes,
    base: Parsed | None,
    options: Mapping[str, Any],
    output: Output,
    origins: Iterable[Parsed],
) -> Files:
    """Lay a model out as the entry `name`, and write it. `origins` are the models that its values are read from."""
    origins = list(origins)
    for origin in origins:
        if origin is not base:
            read_back.require_sound(origin)
    with laid_out(format, name, changes, base, options) as files:
        if isinstance(output.path, str | os.PathLike) and hub_config.PRETRAINED.fullmatch(name):
            folder, is_copy = os.path.dirname(output.path), not (changes.edits or changes.restructured)
            _require_unhidden(folder, name, base if is_copy and options.get("dtype") is None else None)
            if not (base and changes.in_place) or format.scales(base):
                _require_fitting_config(folder, format, files, origins)
        lay_out = partial(_files, format, changes=changes, base=base, options=options)
        return replacing.write(output.path, files, output.overwrite, output.progress, origins, lay_out=lay_out)


def _require_unhidden(folder: str, name: str, copied: Parsed | None) -> None:
    """Refuse shards that transformers would pass over for a whole file, unless they are only a copy of that."""
    whole = os.path.join(folder, hub_config.WHOLE_FILES.get(name, ""))
    if os.path.isfile(whole) and not (copied and replacing.is_entry_of(whole, copied)):
        raise Error(f"transformers would load {whole!r} in place of these shards; move it, or choose another folder")


def _require_fitting_config(folder: str, format: AnyFormat, files: Files, origins: list[Parsed]) -> None:
    """Refuse floats that transformers would take for codes, and codes that it would take for floats."""
    path, written = os.path.join(folder, "config.json"), Source({n: Composed(n, data) for n, data in files.items()})
    with suppress(FormatError), closing(Source(path)) as written.original:
        says_quantized = bool(hub_config.quantization(hub_config.read(written.original)))
        # Some tools state their quantization elsewhere, so a config may be silent if that of the source was too.
        if says_quantized or any(hub_config.quantization(hub_config.read(it.reader.source)) for it in origins):
            has_codes = bool(format.scales(parse(format, written)))
            if says_quantized != has_codes:
                cause = "has no" if has_codes else "has a"
                raise Error(
                    f"{path!r} {cause} `quantization_config`, so transformers would misread these "
                    f"{'quantized' if has_codes else 'unquantized'} weights; choose another folder, or another config"
                )


def _files(format: AnyFormat, name: str, changes: Changes, base: Parsed | None, options: Mapping[str, Any]) -> Files:
    if base is not None and format.weights_only and options.get("dtype") is not None:
        # Cast, codes would pass for weights, and scales would be rounded.
        decoded = {new.name for old, new in changes.edits if (old.dtype, old.shape) != (new.dtype, new.shape)}
        if spared := ({tensor.name for tensor in changes.tensors} - decoded) & codes_and_scales(format.scales(base)):
            options = casting.sparing(options, spared)
    options = options if base is None else casting.keeping_by_module(options, changes.tensors, base)
    if format.dtypes or (format.weights_only and "dtype" not in names_of(format.WriteOptions)):
        options = dict(options)
        wish = CastOptions(options.pop("dtype", None), options.pop("keep", None) or ())
        changes = changes.with_tensors([_storable(t, format) for t in casting.with_dtype(changes.tensors, wish)])
    if options.get("quantize") and "quantize" not in names_of(format.WriteOptions):
        raise Error(f"tensorio does not quantize {format.name} files; use {format.quantizer}")
    given: object = made(format.WriteOptions, options, f"saving {format.name}")
    with Paused():
        return format.write(name, changes, base, given)


def _storable(tensor: Tensor, format: AnyFormat) -> Tensor:
    """A tensor as a format that lists its `dtypes` is promised it: little-endian and in C order, or as it was read."""
    if not format.dtypes or tensor.codec.name in format.dtypes:
        return tensor
    if (dtype := tensor.codec.dtype_name) not in format.dtypes:
        raise Error(f"{format.name} cannot hold tensor {tensor.name!r}: it has {', '.join(format.dtypes)}, not {dtype}")
    return tensor.encoded(codecs.storage(dtype))


@contextmanager
def laid_out(
    format: AnyFormat, name: str, changes: Changes, base: Parsed | None, options: Mapping[str, Any]
) -> Iterator[Files]:
    """The files of a model. Values are cast while those are written, so a refusal is explained here, afterwards."""

    def write(changes: Changes, **more: object) -> Files:
        return _files(format, name, changes, base, {**options, **more})

    if base is not None:  # or damage would get a right checksum
        checksums.verify(base.reader)
    try:
        try:
            files = write(changes)
        except Error as error:
            if base is not None or isinstance(error, CastError | FormatError):
                raise
            kept = casting.kept(changes.tensors, CastOptions(keep=options.get("keep") or ()))
            raise refusals.of_dtypes(
                error, changes.tensors, format.name, lambda t: write(Changes([t]), keep=list({t.name} & kept) or None)
            ) from None
        read_back.require_kept(format, files, changes, base, options)
        if base is not None and (changes.edits or changes.restructured or any(options.values())):
            read_back.require_container_edits(base, files)
        yield files
    except CastError as error:
        if options.get("dtype") is None:
            raise
        raise _explained(error, format, changes, base, options, lambda keep: write(changes, keep=keep)) from None


def _explained(
    error: CastError,
    format: AnyFormat,
    changes: Changes,
    base: Parsed | None,
    options: Mapping[str, Any],
    write_keeping: Callable[[list[str]], object],
) -> CastError:
    keep = options.get("keep") or ()
    named = casting.keeping_by_module(options, changes.tensors, base) if base else options
    wish = CastOptions(options["dtype"], named.get("keep") or ())
    dtype_name, spared = codecs.name_of(codecs.dtype_of(wish.dtype)), casting.kept(changes.tensors, wish)
    castable = None if base is None else format.castable(base, dtype_name)
    if castable is None:
        plan = zip(changes.tensors, casting.cast_plan(changes.tensors, wish), strict=True)
        castable = {tensor.name for tensor, name in plan if name == dtype_name}
    tensors = [t for t in changes.tensors if t.name in castable and t.name not in spared and t.codec.decodable]
    earlier = [keep] if isinstance(keep, str) else list(keep)
    return refusals.of_cast(error, tensors, wish.dtype, lambda patterns: write_keeping(earlier + patterns))
