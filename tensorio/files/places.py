"""Paths and URLs as users give them: telling them apart, and listing folders."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

if TYPE_CHECKING:
    from tensorio.files.stores import FsspecStore

StorageOptions: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
"""A scheme has two letters or more, unlike a drive of Windows."""


def is_url(place: object) -> TypeGuard[str]:
    return isinstance(place, str) and _URL.match(place) is not None


def store_of(url: str, options: StorageOptions) -> FsspecStore:
    from tensorio.files import stores

    kinds = {"http": stores.WebStore, "https": stores.WebStore, "hf": stores.HubStore}
    return kinds.get(url.partition("://")[0].lower(), stores.FsspecStore)(url, options)


def is_folder(place: object, options: StorageOptions = None) -> TypeGuard[str | os.PathLike[str]]:
    if is_url(place):
        return store_of(place, options).is_folder()
    return isinstance(place, str | os.PathLike) and os.path.isdir(place)


def listing(folder: str, options: StorageOptions = None) -> tuple[list[str], list[str]]:
    """The places of a folder's files and of its subfolders, each sorted. Links are followed."""
    if is_url(folder):
        return store_of(folder, options).listing()
    entries = sorted(os.listdir(folder))
    found: dict[bool, list[str]] = {False: [], True: []}
    for path in (os.path.join(folder, name) for name in entries):
        found[os.path.isdir(path)].append(path)
    return found[False], found[True]


def name_of(place: str) -> str:
    """The last step of a path or a URL."""
    return store_of(place, None).name if is_url(place) else os.path.basename(place)


def beside(place: str, name: str) -> str:
    """The place of a file, by its name relative to the folder of another."""
    return store_of(place, None).url_of(name) if is_url(place) else os.path.join(os.path.dirname(place), name)
