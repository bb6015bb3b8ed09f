"""Lists folders, without globbing, since square brackets are legal in paths."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Iterator

from ..storage import typed_path
from .catalog import NAME_STARTS, WINDOWS, group_of, normal, numbers
from .named_tuple import NamedTuple

_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_ "
_LAYOUTS = ("", "lib", "lib64", "bin", "bin/x64", "bin/x86_64", "lib/x64", "Library/bin", "Library/bin/x64")


def forget() -> None:
    """Clears the cached listings. Each survey starts with this, and then lists each folder once."""
    for remembered in (listing, modules_in, identity):
        remembered.cache_clear()


@lru_cache(maxsize=None)
def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


@lru_cache(maxsize=None)
def modules_in(folder: str) -> set[str]:
    return {name.partition(".")[0] for name in listing(folder)}


def children(folder: str, start: str = "") -> list[str]:
    """Returns the entries whose names begin with `start`, highest version first."""
    names = [name for name in listing(folder) if name.lower().startswith(start)]
    names.sort(key=lambda name: (numbers(name.lstrip(_LETTERS)), name), reverse=True)
    return [os.path.join(folder, name) for name in names]


def libraries_in(folder: str) -> dict[str, str]:
    """Returns the catalog's libraries in a folder, by the name that the system's loader compares."""
    names = sorted([name for name in listing(folder) if (name.lower() if WINDOWS else name).startswith(NAME_STARTS)])
    return {normal(name): os.path.join(folder, name) for name in names if group_of(name)}


def library_folders(root: str) -> Iterator[str]:
    """Yields every folder in which an install rooted at `root` may keep its libraries."""
    present = {normal(name) for name in listing(root)}
    for layout in _LAYOUTS:
        if not layout or normal(layout.split("/")[0]) in present:
            yield os.path.normpath(os.path.join(root, layout))
    for target in children(os.path.join(root, "targets")) if "targets" in present else []:
        yield os.path.join(target, "lib")
    for parent in sorted(present & {"bin", "lib"}, reverse=True):
        # cuDNN 9's installer makes bin\12.6; Debian makes lib/x86_64-linux-gnu.
        for name in sorted(listing(os.path.join(root, parent)), reverse=True):
            if name.replace(".", "").isdigit() or name.endswith("-linux-gnu"):
                yield os.path.join(root, parent, name)
                yield os.path.join(root, parent, name, "x64")


def absolute_entries(search_path: str) -> list[str]:
    """Splits a search path, without entries that mean the working folder by accident, as an empty one does."""
    entries = (entry.strip().strip('"') for entry in search_path.split(os.pathsep))
    return [os.path.abspath(entry) for entry in entries if not means_working_folder(entry)]


def means_working_folder(entry: str) -> bool:
    return os.path.normpath(entry) == "."


def from_variables(*variables: str) -> list[tuple[str, str]]:
    """Returns the absolute folders that environment variables name, each with its variable."""
    values = ((typed_path(os.environ[name]), name) for name in variables if name in os.environ)
    return [(folder, name) for folder, name in values if os.path.isabs(folder)]


def text_of(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


class Distribution(NamedTuple):
    """One of pip's records."""

    folder: str
    name: str  # without the CUDA version: `tensorrt_cu12_libs` is `tensorrt_libs`
    cuda: int | None
    version: str


def distributions(site: str, *names: str) -> list[Distribution]:
    """Lists pip's records by their folders' names. `importlib.metadata` takes longer to import than a survey may."""
    found, starts = [], tuple(name.partition("_")[0] for name in names)
    for entry in sorted([entry for entry in listing(site) if entry.startswith(starts)]):
        project, _, version = entry[: -len(".dist-info")].partition("-")
        words = project.split("_")
        cuda = next((word for word in words if word[:2] == "cu" and word[2:].isdigit()), "")
        name = "_".join(word for word in words if word != cuda)
        if name in names and entry.endswith(".dist-info"):
            found.append(Distribution(os.path.join(site, entry), name, int(cuda[2:]) if cuda else None, version))
    return sorted(found, key=lambda distribution: names.index(distribution.name))


@lru_cache(maxsize=None)
def identity(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))
