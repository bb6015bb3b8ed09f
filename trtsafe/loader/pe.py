"""Reads a Windows DLL."""

from __future__ import annotations

import mmap
import os
import re
import sysconfig
from typing import Any

import pefile

from .. import FLAVOURS
from .catalog import ZLIB, ZLIB_BUILT_IN_SINCE, Group, group_of, numbers
from .library import CUT_OFF, Defect, Demand, Exports, Library, built_for_cuda, tensorrt_version

_EXPORTS, _IMPORTS, _RESOURCES = 0, 1, 2
_MACHINES = {"win32": 0x14C, "win-amd64": 0x8664, "win-arm64": 0xAA64}
_ALWAYS_THERE = ("api-ms-", "ext-ms-", "kernel32", "python3")
_ALL_SYMBOLS = 1 << 20  # pefile drops exports beyond 8,192 in silence


def parse(path: str, data: mmap.mmap) -> Library:
    """Reads a file's imports, exports and version, or raises `Defect`."""
    try:
        image = pefile.PE(data=data, fast_load=True, max_symbol_exports=_ALL_SYMBOLS)
    except pefile.PEFormatError as error:
        raise Defect(CUT_OFF if data[:2] == b"MZ" else "it is not a DLL") from error
    if image.FILE_HEADER.Machine != _MACHINES.get(sysconfig.get_platform(), image.FILE_HEADER.Machine):
        raise Defect("it is 32-bit" if image.FILE_HEADER.Machine == 0x14C else "it is for another processor")
    if len(image.sections) < image.FILE_HEADER.NumberOfSections or any(
        section.PointerToRawData + section.SizeOfRawData > len(data) for section in image.sections
    ):
        raise Defect(CUT_OFF)

    group = group_of(os.path.basename(path))
    image.parse_data_directories([_IMPORTS], import_dllnames_only=True)
    needed = [_dll(entry) for entry in getattr(image, "DIRECTORY_ENTRY_IMPORT", [])]
    demands = _demands(path, image) if any(map(group_of, needed)) else []
    exports = _exports(image) if group else Exports()
    version = tensorrt_version(exports) or _version(image)
    if group and group.family == "cudnn" and str(version).partition(".")[0] != group.tag:
        version = None  # some builds give the version of CUDA there
    # The rest of a file is hundreds of megabytes of kernels.
    constants = [
        (section.PointerToRawData, section.SizeOfRawData)
        for section in image.sections
        if section.Name.startswith(b".rdata")
    ]
    if group == Group("cudnn", "8") and ZLIB not in needed and numbers(version) < ZLIB_BUILT_IN_SINCE:
        named = any(data.find(ZLIB.encode(), start, start + size) >= 0 for start, size in constants)
        demands.append(Demand(path, (ZLIB,), optional=not named))
    cuda = (
        built_for_cuda(data, *constants[0], b"nvrtc64_") if constants and group and group.family in FLAVOURS else None
    )
    others = tuple(name for name in needed if not group_of(name) and not name.startswith(_ALWAYS_THERE))
    return Library(tuple(demands), exports, version, other_needs=others, cuda=cuda)


def _dll(entry: Any) -> str:
    return entry.dll.decode("latin-1").lower()


def _symbol(name: bytes | None, ordinal: int) -> str:
    return name.decode("latin-1") if name else f"#{ordinal}"


def _demands(path: str, image: pefile.PE) -> list[Demand]:
    image.parse_data_directories([_IMPORTS])
    return [
        Demand(path, (_dll(entry),), tuple(_symbol(item.name, item.ordinal) for item in entry.imports))
        for entry in image.DIRECTORY_ENTRY_IMPORT
        if group_of(_dll(entry))
    ]


def _exports(image: pefile.PE) -> Exports:
    image.parse_data_directories([_EXPORTS])
    symbols = image.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(image, "DIRECTORY_ENTRY_EXPORT") else []
    return Exports.of(_symbol(name, item.ordinal) for item in symbols for name in (item.name, None))


def _version(image: pefile.PE) -> str | None:
    """Reads the version from a file's resources."""
    image.parse_data_directories([_RESOURCES])
    for block in (block for blocks in getattr(image, "FileInfo", []) for block in blocks):
        for table in getattr(block, "StringTable", []):
            described = re.search(rb"Version (\d+(?:\.\d+)+)", table.entries.get(b"FileDescription", b""))
            if described:
                return described[1].decode()
    for fixed in getattr(image, "VS_FIXEDFILEINFO", []):
        parts = (*divmod(fixed.FileVersionMS, 1 << 16), *divmod(fixed.FileVersionLS, 1 << 16))
        if parts[:2] != (6, 14):  # CUDA's libraries all carry this driver-style number
            return ".".join(map(str, parts))
    return None
