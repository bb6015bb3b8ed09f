"""Reads libraries through a cache on disk, so that a warm start parses none."""

from __future__ import annotations

import marshal
import os
import sys
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..storage import cache_folder, write_atomically
from .catalog import WINDOWS
from .library import Defect, Demand, Exports, Library

_FORMAT = 3  # raise it whenever `pe` or `elf` would read a file differently
_unsaved: set[str] = set()


def read(path: str) -> Library:
    """Returns what a file imports and exports, or why it cannot be loaded."""
    try:
        stat = os.stat(path)
    except OSError as error:
        return Library(defect=f"it cannot be opened ({error.strerror})")
    # The change time catches a copy that kept its size and modification time.
    identity, known = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino), _known()
    if path in known and known[path][0] == identity:
        demands, exports, *rest = known[path][1:]
        return Library(tuple(Demand(*demand) for demand in demands), Exports(exports), *rest)
    library = _parse(path)
    if not library.defect:
        known[path] = (identity, tuple(map(tuple, library.demands)), str(library.exports), *library[2:])
        _unsaved.add(path)
    return library


def save() -> None:
    """Writes the cache, if it has grown. Call it once after many reads, as it holds every library's symbols."""
    if _unsaved:
        _unsaved.clear()
        body = marshal.dumps({path: entry for path, entry in list(_known().items()) if os.path.exists(path)})
        with suppress(OSError):  # a read-only cache only costs time
            os.makedirs(cache_folder("libraries"), exist_ok=True)
            write_atomically(_cache_file(), _seal(body), body, durable=False)


@lru_cache(maxsize=None)
def _known() -> dict[str, tuple[Any, ...]]:
    with suppress(OSError), open(_cache_file(), "rb", buffering=0) as file:
        checksum, body = file.read(4), file.read()
        if checksum == _seal(body):
            return marshal.loads(body)
    return {}


def _cache_file() -> str:
    """Returns this environment's one file. Opening one for each library is slow on Windows."""
    return os.path.join(cache_folder("libraries"), f"{zlib.crc32(os.fsencode(sys.prefix + sys.version)):08x}.{_FORMAT}")


def _seal(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def _parse(path: str) -> Library:
    import mmap

    if WINDOWS:
        from .pe import parse
    else:
        from .elf import parse
    try:
        if not os.path.isfile(path) or not os.path.getsize(path):
            raise Defect("it is empty")
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse(path, data)
    except Defect as defect:
        return Library(defect=str(defect))
    except OSError as error:
        return Library(defect=f"it cannot be opened ({error.strerror})")
    except Exception as error:  # the parsers fail in many ways on a damaged file
        return Library(defect=f"it is damaged ({error})")
