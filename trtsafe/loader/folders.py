"""Looking into folders. No globbing: square brackets are legal in paths."""

from __future__ import annotations

import os
import re
from typing import Iterator

from ..storage import typed_path
from .catalog import NAME_STARTS, group_of, normal

_LAYOUTS = ("", "lib", "lib64", "bin", "bin/x64", "bin/x86_64", "lib/x64", "Library/bin", "Library/bin/x64")


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def children(folder: str, start: str = "") -> list[str]:
    """The entries whose names begin with `start`, highest version first."""
    names = [name for name in listing(folder) if name.lower().startswith(start)]
    names.sort(key=lambda name: ([int(part) for part in re.findall(r"[0-9]+", name)], name), reverse=True)
    return [os.path.join(folder, name) for name in names]


def libraries_in(folder: str) -> dict[str, str]:
    """The catalog's libraries in a folder, by the name that the system's loader compares."""
    names = sorted(name for name in listing(folder) if normal(name).startswith(NAME_STARTS))
    return {normal(name): os.path.join(folder, name) for name in names if group_of(name)}


def library_folders(root: str) -> Iterator[str]:
    """Every folder in which an install rooted at `root` may keep its libraries."""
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
    """An empty or relative entry means the working folder, from which nothing may load."""
    entries = (entry.strip().strip('"') for entry in search_path.split(os.pathsep))
    return [entry for entry in entries if os.path.isabs(entry)]


def from_variables(*variables: str) -> list[tuple[str, str]]:
    """The absolute folders that environment variables name, each with its variable."""
    values = ((typed_path(os.environ[name]), name) for name in variables if name in os.environ)
    return [(folder, name) for folder, name in values if os.path.isabs(folder)]


def text_of(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def distributions(site: str, pattern: str) -> list[re.Match[str]]:
    """Installed distributions whose name fits `pattern`, with `name` and `version` groups.

    Folder names say enough, and `importlib.metadata` takes longer to import than a whole plan may.
    """
    names = (name for name in sorted(listing(site)) if name.endswith(".dist-info"))
    matches = (re.fullmatch(rf"(?P<name>{pattern})-(?P<version>[^-]+)\.dist-info", name) for name in names)
    return [match for match in matches if match]


def identity(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))
