"""File names that come from inside a model, and so cannot be trusted."""

from __future__ import annotations

import ntpath
import os
import posixpath
import re
from collections.abc import Iterable

from tensorio.errors import Error

TEMPORARY = ".tensorio-"
"""What the names of the temporary files of a save start with."""


def normal(name: str) -> str:
    """The one spelling of a relative name: `./w.bin` and `sub/../w.bin` are both `w.bin`."""
    return posixpath.normpath(name)


def stays_inside(name: str) -> bool:
    """Whether a name, by its spelling alone, is a file below the folder that it is relative to, on any system."""
    steps = normal(name.replace("\\", "/")).split("/")
    return "\0" not in name and steps[0] not in ("", ".", "..") and not (os.name == "nt" and ntpath.splitdrive(name)[0])


def journal_of(entry_path: str) -> str:
    """The file that exists while a save is moving the files of a model into place."""
    folder, name = os.path.split(entry_path)
    return os.path.join(folder, f".{name}.saving")


def journaled(files: Iterable[str]) -> list[str]:
    """The entries whose journals are among these paths."""
    return [match[1] + match[2] for path in files if (match := re.fullmatch(r"(.*[/\\]|)\.([^/\\]+)\.saving", path))]


def is_readable(folder: str, name: str, root: str | None) -> bool:
    """Whether a model in `folder` may read `name`: links followed, it lies in that folder, its blob store or `root`."""
    if "\0" in name:
        return False
    path, inside = os.path.join(folder, name), stays_inside(name)
    if inside and os.path.basename(name) == name and not os.path.islink(path):
        return True
    allowed = [folder, *_blob_stores(folder)] if inside else []
    return any(_contains(base, path) for base in (allowed if root is None else [root, *allowed]))


def writable_path(folder: str, name: str) -> str:
    """Where to write `name`. A link in its place is replaced, not followed; a linked subfolder must stay inside."""
    if not is_inside(folder, name):
        raise Error(f"cannot write {name!r}: the name leaves the folder {folder!r}")
    return os.path.join(folder, normal(name))


def is_inside(folder: str, name: str) -> bool:
    """Whether `name` is an entry of `folder` or of a folder that truly lies below it."""
    parent = os.path.dirname(os.path.join(folder, normal(name)))
    return stays_inside(name) and (os.path.basename(name) == name or _contains(folder, parent))


def same_place(path: str | os.PathLike[str], other: str) -> bool:
    """Whether two paths name one entry of one folder, so that replacing the first replaces the other."""
    (folder, name), (other_folder, other_name) = os.path.split(path), os.path.split(other)
    if name.casefold() != other_name.casefold():
        return False
    folders = identity(folder or os.curdir), identity(other_folder or os.curdir)
    if None in folders or folders[0] != folders[1]:
        return False
    return name == other_name or (identity(path, follow=False) or ()) == identity(other, follow=False)


def identity(path: str | os.PathLike[str], follow: bool = True) -> tuple[int, int] | None:
    """What is the same for every spelling of a path, as macOS and Windows ignore case. None if nothing is there."""
    try:
        status = os.stat(path, follow_symlinks=follow)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _contains(folder: str, path: str) -> bool:
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(os.path.realpath(folder), ""))


def _blob_stores(folder: str) -> list[str]:
    """In a Hugging Face cache, `<cache>/<kind>--<repo>/snapshots/...` links into the repo's or the cache's `blobs`."""
    repository, found, _ = os.path.join(os.path.realpath(folder), "").rpartition(f"{os.sep}snapshots{os.sep}")
    cache, name = os.path.split(repository)
    if not (found and name.startswith(("models--", "datasets--", "spaces--"))):
        return []
    stores = [os.path.join(repository, "blobs"), os.path.join(cache, "blobs")]
    return [store for store in stores if not os.path.islink(store)]


def shown(place: str) -> str:
    """A path or a URL without the password and the signed query that a URL may hold."""
    if "://" not in place:
        return place
    # A password may hold anything, even a slash. A port, an IPv6 address and the `::` of a chain start none.
    # A query may hold an @ too, so the password ends before the first question mark if it can.
    password = r"[^/:@?\[]*:(?!:\w+://|\d*(?:[/?]|$))(?:[^?]*@|.*?@)"
    place = re.sub(rf"(?<=://)(?:{password}|(?<=http://)[^/?]*@|(?<=https://)[^/?]*@)", "", place)
    return place.partition("?")[0]
