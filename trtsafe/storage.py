"""Where caches live, and how files are written."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress


def cache_folder(kind: str) -> str:
    """Raises `OSError` for a user without a home folder."""
    if os.environ.get("TRTSAFE_CACHE"):
        return os.path.join(typed_path(os.environ["TRTSAFE_CACHE"]), kind)
    if os.name == "nt":
        root = os.path.join(os.environ.get("LOCALAPPDATA", ""), "trtsafe", "Cache")
    else:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trtsafe")
    if not os.path.isabs(root):
        raise FileNotFoundError("There is no home folder to keep a cache in. Name a folder in TRTSAFE_CACHE.")
    return os.path.join(root, kind)


def typed_path(path: str | os.PathLike[str]) -> str:
    """Reads a path from a setting, as people type it: with quotes, stray spaces, `~` or variables."""
    text = os.fspath(path)
    if os.path.exists(text):
        return text
    return os.path.expanduser(os.path.expandvars(text.strip().strip("\"'")))


def write_atomically(path: str | os.PathLike[str], *parts: bytes, durable: bool = True) -> None:
    """Writes a file so that readers see the old one or the whole new one. It follows a link, and keeps permissions.

    A pipe or a device is written to, never replaced.
    """
    given = os.path.expanduser(path)
    if os.path.exists(given) and not os.path.isfile(given):
        with open(given, "wb") as file:
            return file.writelines(parts)
    target = os.path.realpath(given)
    folder = os.path.dirname(target)
    draft = os.path.join(folder, f".trtsafe-{os.urandom(8).hex()}.tmp")
    unnamed = _unnamed_file(folder)
    if unnamed is None:
        _remove_old_drafts(folder)
    try:
        with open(draft, "xb") if unnamed is None else open(unnamed, "wb") as file:
            with suppress(OSError):
                os.chmod(draft if unnamed is None else unnamed, os.stat(target).st_mode & 0o777)
            file.writelines(parts)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if unnamed is not None:  # only with a `dir_fd` does Python follow the link
                os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _unnamed_file(folder: str) -> int | None:
    """Opens a file that vanishes if the process is killed. Only Linux has such, and not on every file system."""
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _remove_old_drafts(folder: str) -> None:
    """Removes the drafts of killed processes. One that is being written is seconds old."""
    with suppress(OSError):
        for entry in os.scandir(folder):
            is_draft = entry.name.startswith(".trtsafe-") and entry.name.endswith(".tmp") and len(entry.name) == 29
            if is_draft and entry.stat().st_mtime < time.time() - 3600:
                os.unlink(entry.path)
