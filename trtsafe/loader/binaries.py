"""Reads libraries through a cache on disk, so that a warm start parses none."""

from __future__ import annotations

import json
import os
import zlib
from contextlib import suppress
from functools import lru_cache

from ..storage import cache_folder, write_atomically
from .catalog import WINDOWS
from .library import Defect, Demand, Library

_FORMAT = 1  # raise it whenever `pe` or `elf` would read a file differently


def read(path: str) -> Library:
    try:
        stat = os.stat(path)
    except OSError as error:
        return Library(defect=f"it cannot be opened ({error.strerror})")
    # The change time catches a copy that kept its size and modification time.
    return _read(path, repr((_FORMAT, path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)))


@lru_cache(maxsize=2048)
def _read(path: str, identity: str) -> Library:
    entry = os.path.join(cache_folder("libraries"), f"{zlib.crc32(os.fsencode(path)):08x}")
    with suppress(OSError), open(entry, "rb") as file:
        seal, body = file.read(4), file.read()
        if seal == _seal(identity, body):
            return _decode(body)
    library = _parse(path)
    if not library.defect:
        with suppress(OSError):  # a read-only cache only costs time
            os.makedirs(os.path.dirname(entry), exist_ok=True)
            body = json.dumps(library._replace(exports=" ".join(library.exports))).encode()  # type: ignore[arg-type]
            write_atomically(entry, _seal(identity, body), body, durable=False)
    return library


def _seal(identity: str, body: bytes) -> bytes:
    """Fails alike for a changed library and a damaged entry."""
    return zlib.crc32(body, zlib.crc32(identity.encode())).to_bytes(4, "little")


def _decode(body: bytes) -> Library:
    demands, exports, version, soname, runpath, needs_driver, _ = json.loads(body)
    demands = tuple(Demand(by, tuple(names), tuple(symbols), *rest) for by, names, symbols, *rest in demands)
    return Library(demands, frozenset(exports.split()), version, soname, tuple(runpath), needs_driver)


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
