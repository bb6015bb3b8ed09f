"""Reads a Linux shared library or program."""

from __future__ import annotations

import mmap
import os
import re
import struct
from typing import Any, Iterator

from elftools.elf.elffile import ELFFile

from .. import FLAVOURS
from .catalog import FAMILIES, group_of
from .library import CUT_OFF, Defect, Demand, Exports, Library, built_for_cuda, tensorrt_version

_MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64"}
_C_LIBRARY = ("libc.", "libm.", "libdl.", "librt.", "libpthread.", "libutil.", "ld-linux")
_C_RUNTIME = (*_C_LIBRARY, "libstdc++.", "libgcc_s.")
_GLOBAL = _EXECUTABLE = 1
_FEW_SYMBOLS = 1000


def parse(path: str, data: mmap.mmap) -> Library:
    """Reads a file's imports, exports and run path, or raises `Defect`."""
    image = _loadable_image(data)
    sections = {section["sh_type"]: section for section in image.iter_sections()}
    tags = list(sections["SHT_DYNAMIC"].iter_tags()) if "SHT_DYNAMIC" in sections else []
    needed = [tag.needed for tag in tags if hasattr(tag, "needed")]
    soname = next((tag.soname for tag in tags if hasattr(tag, "soname")), None)
    search = ":".join(getattr(tag, "runpath", getattr(tag, "rpath", "")) for tag in tags)
    runpath = [re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: os.path.dirname(path), part) for part in search.split(":")]

    provides = group_of(soname or "") or group_of(os.path.basename(path))
    exports: set[str] = set()
    imports: dict[str | None, list[str]] = {}
    if provides or any(map(group_of, needed)):
        for name, defined, file in _symbols(image, sections, with_exports=bool(provides)):
            if defined:
                exports.add(name)
            else:
                imports.setdefault(file, []).append(name)
    full_name = re.search(r"\.so\.(\d+\.\d+\.[\d.]+)$", os.path.realpath(path))
    constants = image.get_section_by_name(".rodata") if provides and provides.family in FLAVOURS else None
    others = tuple(name for name in needed if not group_of(name) and not name.startswith(_C_LIBRARY))
    versioned = sections["SHT_GNU_verneed"].iter_versions() if "SHT_GNU_verneed" in sections else ()
    return Library(
        tuple(_demands(path, needed, imports)),
        Exports.of(exports),
        tensorrt_version(exports) or (full_name[1] if full_name else None),
        soname,
        tuple(os.path.normpath(folder) for folder in runpath if os.path.isabs(folder)),
        not any(hasattr(tag, "runpath") for tag in tags),
        others,
        built_for_cuda(data, constants["sh_offset"], constants["sh_size"], b"libnvrtc.so.") if constants else None,
        () if provides else _interface(image, sections),
        tuple((need.name, entry.name) for need, entries in versioned if need.name in others for entry in entries),
        any(part["p_type"] == "PT_GNU_STACK" and part["p_flags"] & _EXECUTABLE for part in image.iter_segments()),
    )


def _interface(image: ELFFile, sections: dict[str, Any]) -> tuple[str, ...]:
    """Lists the names by which a newer copy of a library can be told from an older one."""
    defined = sections["SHT_GNU_verdef"].iter_versions() if "SHT_GNU_verdef" in sections else ()
    versions = tuple(next(names).name for _, names in defined)
    if versions or "SHT_DYNSYM" not in sections or sections["SHT_DYNSYM"].num_symbols() > _FEW_SYMBOLS:
        return versions
    return tuple(name for name, is_defined, _ in _symbols(image, sections, with_exports=True) if is_defined)


def _loadable_image(data: mmap.mmap) -> ELFFile:
    """Opens the file, and raises `Defect` unless this process could load it."""
    if data[:4] != b"\x7fELF":
        raise Defect("it is not a shared library")
    if data[4:5] == b"\x01":
        raise Defect("it is 32-bit")
    if _lacks_mapped_bytes(data):
        raise Defect(CUT_OFF)
    image = ELFFile(data)
    if image["e_machine"] != _MACHINES.get(os.uname().machine, image["e_machine"]):
        raise Defect("it is for another processor")
    return image


def _lacks_mapped_bytes(data: mmap.mmap) -> bool:
    """Whether the file is cut off. It reads the program headers alone, as pyelftools starts at the file's end."""
    try:
        table, entry_size, count = struct.unpack_from("<32xQ14xHH", data)
        segments = [struct.unpack_from("<8xQ16xQ", data, table + index * entry_size) for index in range(count)]
    except struct.error:
        return False  # the system's loader notices that much by itself
    return any(offset + size > len(data) for offset, size in segments)


def _symbols(image: ELFFile, sections: dict[str, Any], with_exports: bool) -> Iterator[tuple[str, bool, str | None]]:
    """Yields each name, whether it is defined here, and the file that its version names.

    The table is unpacked in bulk: pyelftools takes seconds over torch's, one symbol at a time.
    """
    table = sections["SHT_DYNSYM"]
    strings = image.get_section(table["sh_link"]).data()
    files = {}
    if "SHT_GNU_verneed" in sections:
        for need, entries in sections["SHT_GNU_verneed"].iter_versions():
            files.update({entry["vna_other"]: need.name for entry in entries})
    versions = memoryview(sections["SHT_GNU_versym"].data()).cast("H") if files else None
    for index, (start, info, section) in enumerate(struct.iter_unpack("<IBxH16x", table.data())):
        if with_exports if section else info >> 4 == _GLOBAL:  # a weak import may stay unresolved
            name = strings[start : strings.index(0, start)].decode("latin-1")
            yield name, bool(section), files.get(versions[index] & 0x7FFF) if versions else None


def _demands(path: str, needed: list[str], imports: dict[str | None, list[str]]) -> Iterator[Demand]:
    """Yields what a file needs of each library. A symbol without a version is put down to one by its name."""
    ours = {name: FAMILIES[group.family].symbols for name in needed for group in [group_of(name)] if group}
    loose = imports.get(None, [])
    for name, starts in ours.items():
        yield Demand(path, (name,), (*imports.get(name, []), *(item for item in loose if item.startswith(starts))))
    if ours and all(name in ours or name.startswith(_C_RUNTIME) for name in needed):
        accounted = ("Py", "_Py", *(start for family in FAMILIES.values() for start in family.symbols))
        rest = tuple(item for item in loose if not item.startswith(accounted))
        if rest:
            yield Demand(path, tuple(ours), rest, guessed=True)
