"""NumPy archive (`.npz`)

A ZIP archive with one `<name>.npy` member per array, stored (`numpy.savez`) or deflated (`numpy.savez_compressed`).

## Reading

A member's contents are a `.npy` file, after inflating them if `method` is not 0. A member that does not start as one
does is some other file, and no tensor. `numpy.load` takes a file for an archive only if it starts with a member, or
with the end record.

Nothing needs to be aligned, and numpy aligns nothing. tensorio pads `extra` so that the elements of the stored members
that it writes start at a multiple of 64. numpy gives every member a zip64 record, needed or not.

## Source

`numpy/lib/_npyio_impl.py` in <https://github.com/numpy/numpy>.
"""

from . import npy, zip

File = zip.File
SUFFIX = ".npy"

FILES = {**zip.FILES, "A member's contents": npy.File}
LIMITS = [*zip.LIMITS, *npy.LIMITS]
