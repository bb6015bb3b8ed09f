"""Where caches live, and how files are written."""

from __future__ import annotations

import os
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
    """A path from a setting, as people type it: with quotes, stray spaces, `~` or variables."""
    text = os.fspath(path)
    if os.path.exists(text):
        return text
    return os.path.expanduser(os.path.expandvars(text.strip().strip("\"'")))


def write_atomically(path: str | os.PathLike[str], *parts: bytes, durable: bool = True) -> None:
    """Readers see the old file or the whole new one. A link is followed, and permissions are kept."""
    target = os.path.realpath(os.path.expanduser(path))
    draft = os.path.join(os.path.dirname(target), f".trtsafe-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with suppress(OSError):
                os.chmod(draft, os.stat(target).st_mode & 0o777)
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
