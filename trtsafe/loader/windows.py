"""The Windows-specific part of loading. `linux` has the same functions."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import contextmanager
from typing import Iterator, Sequence

from .folders import absolute_entries, children, libraries_in
from .library import Library

assert sys.platform == "win32"

SEARCH_VARIABLE = "PATH"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # a private instance, as `ctypes.windll` is shared
_added: dict[str, object] = {}
_NO_DIALOGS = 0x8001  # SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX


def loaded_files() -> list[str]:
    """Lists the loaded libraries in load order. Among equal names, the first one serves."""
    modules, size = (ctypes.c_void_p * 8192)(), ctypes.c_ulong()
    _kernel32.K32EnumProcessModules(ctypes.c_void_p(-1), modules, ctypes.sizeof(modules), ctypes.byref(size))
    text = ctypes.create_unicode_buffer(32768)
    handles = modules[: size.value // ctypes.sizeof(ctypes.c_void_p)]
    return [text.value for handle in handles if _kernel32.GetModuleFileNameW(ctypes.c_void_p(handle), text, len(text))]


def default_roots() -> Iterator[str]:
    programs = os.environ.get("PROGRAMFILES", r"C:\Program Files")
    for vendor in ("NVIDIA GPU Computing Toolkit", "NVIDIA"):
        for product in children(os.path.join(programs, vendor)):
            yield from children(product, "v")  # CUDA\v12.6, CUDNN\v9.5
            yield product


def system_folders() -> list[str]:
    # Spelled as on `PATH`, so that this large folder is listed once.
    return [os.path.dirname(sys.executable), os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "system32")]


def search_order(path: str, library: Library) -> list[str]:
    """Lists where the system's loader looks, unaided, for what this library needs."""
    return [os.path.dirname(path), *system_folders(), *absolute_entries(os.environ.get(SEARCH_VARIABLE, ""))]


def working_folder_offers(name: str) -> bool:
    """Returns False: Python does not search that folder, and `importing_tensorrt` takes it off `PATH`."""
    return False


def add_folders(folders: Sequence[str]) -> None:
    """Adds folders to the DLL directories, for extension modules, and to `PATH`, for TensorRT and `LoadLibrary`."""
    for folder in folders:
        if folder not in _added:
            _added[folder] = os.add_dll_directory(folder)
    rest = [entry for entry in os.environ.get("PATH", "").split(";") if entry not in folders]
    os.environ["PATH"] = ";".join([*folders, *rest])


def preload(path: str) -> ctypes.CDLL:
    with _no_dialogs():
        return ctypes.CDLL(path)


@contextmanager
def importing_tensorrt(folders: Sequence[str]) -> Iterator[None]:
    """A context in which `PATH` has only the chosen copies. TensorRT's package loads the first match on `PATH`."""
    before = os.environ.get("PATH", "")
    harmless = [entry for entry in absolute_entries(before) if not libraries_in(entry)]
    os.environ["PATH"] = narrowed = ";".join([*folders, *harmless])
    try:
        with _no_dialogs():
            yield
    finally:
        added = [entry for entry in os.environ["PATH"].split(";") if entry not in narrowed.split(";")]
        os.environ["PATH"] = ";".join([*added, before])


@contextmanager
def _no_dialogs() -> Iterator[None]:
    before = ctypes.c_ulong()
    _kernel32.SetThreadErrorMode(_NO_DIALOGS, ctypes.byref(before))
    try:
        yield
    finally:
        _kernel32.SetThreadErrorMode(before, None)


def owned_by_another_user(path: str) -> bool:
    """Whether a file's owner is neither this user, the system nor the administrators."""
    security = ctypes.WinDLL("advapi32")
    owner, descriptor = ctypes.c_void_p(), ctypes.c_void_p()
    file_object = owner_information = 1
    if security.GetNamedSecurityInfoW(
        path, file_object, owner_information, ctypes.byref(owner), None, None, None, ctypes.byref(descriptor)
    ):
        return False  # the file system records no owners
    try:
        everyone, local_system, administrators = 1, 22, 26
        if not owner or any(security.IsWellKnownSid(owner, kind) for kind in (everyone, local_system, administrators)):
            return False
        our_token, token_user, user = ctypes.c_void_p(-4), 1, (ctypes.c_void_p * 32)()
        if not security.GetTokenInformation(
            our_token, token_user, user, ctypes.sizeof(user), ctypes.byref(ctypes.c_ulong())
        ):
            raise ctypes.WinError()
        return not security.EqualSid(owner, ctypes.c_void_p(user[0]))
    finally:
        _kernel32.LocalFree(descriptor)
