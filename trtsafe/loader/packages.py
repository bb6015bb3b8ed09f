"""What the installed Python packages will ask of the system's loader, read from their files."""

from __future__ import annotations

import json
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from typing import NamedTuple

from .. import FLAVOURS
from ..hook import find_unhooked
from .binaries import read
from .catalog import FAMILIES, WINDOWS, group_of, numbers
from .folders import Distribution, distributions, identity, libraries_in, library_folders, listing, text_of
from .library import Demand


class Package(NamedTuple):
    name: str
    folder: str
    version: str | None = None
    demands: tuple[Demand, ...] = ()
    own_folders: tuple[str, ...] = ()
    from_path: tuple[str, ...] = ()  # names that it looks up on PATH and loads by full path
    self_loaded: tuple[str, ...] = ()  # files that its `_libs` package loads by full path
    cuda: int | None = None  # the CUDA major version that it was built for
    fault: tuple[str, str] | None = None  # what is wrong with the package itself, and the fix


def installed() -> dict[str, Package]:
    packages = (_torch(), *map(_tensorrt, FLAVOURS), _pycuda())
    return {package.name: package for package in packages if package}


def is_installed(module: str) -> bool:
    return _origin(module) is not None


def has_flavour(flavour: str) -> bool:
    """A `tensorrt.py` of the user's counts only if it hides the real thing, which is then reported."""
    front = _origin(flavour)
    if front and _is_users_script(front):
        return _hidden_package(flavour, front) is not None
    return bool(front) or is_installed(f"{flavour}_bindings")


def _origin(module: str) -> str | None:
    spec = find_unhooked(module)
    return spec.origin if spec and spec.has_location else None


def _binaries(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(listing(folder)) if name.lower().endswith(suffixes)]


def from_binaries(name: str, folder: str, files: list[str], own_folders: tuple[str, ...] = ()) -> Package:
    libraries = list(map(read, files))
    runpath = (folder for library in libraries if library.demands for folder in library.runpath)
    demands = tuple(demand for library in libraries for demand in library.demands)
    return Package(name, folder, None, demands, tuple(dict.fromkeys((*own_folders, *runpath))))


def _declared_version(source: str) -> str | None:
    match = re.search(r"""\n__version__[^=\n]*= *['"](\d[^'"]*)""", "\n" + source)
    return match[1] if match else None


def _torch() -> Package | None:
    origin = _origin("torch")
    if not origin:
        return None
    folder = os.path.dirname(origin)
    lib = os.path.join(folder, "lib")
    # On Windows torch loads every DLL in its folder, by full path. On Linux it names them, so a loaded copy serves.
    files = _binaries(lib, (".dll",) if WINDOWS else (".so",))
    files = [file for file in files if WINDOWS or os.path.basename(file).startswith(("libtorch", "libc10"))]
    package = from_binaries("torch", folder, files, (lib,))
    carried = tuple(Demand(path, (name,), optional=True) for name, path in libraries_in(lib).items())
    version = _declared_version(text_of(os.path.join(folder, "version.py")))
    return package._replace(version=version, demands=package.demands + carried)


def _pycuda() -> Package | None:
    origin = _origin("pycuda")
    if not origin:
        return None
    folder = os.path.dirname(origin)
    package = from_binaries("pycuda", folder, _binaries(folder, tuple(EXTENSION_SUFFIXES)))
    found = distributions(os.path.dirname(folder), "pycuda")
    return package._replace(version=found[0].version if found else None)


def _tensorrt(flavour: str) -> Package | None:
    front, bindings, libs = (_origin(flavour + part) for part in ("", "_bindings", "_libs"))
    hidden = _hidden_package(flavour, front) if front else None
    if front and hidden:
        mine = os.path.dirname(front) if front.endswith("__init__.py") else front
        fault = (f"{mine} hides the real {flavour} package in {os.path.dirname(hidden)}.", f"Rename {mine}.")
        return Package(flavour, os.path.dirname(front), fault=fault)
    # The zip's wheel holds the extension itself. pip's front package only forwards to `_bindings`.
    forwards = not front or not _extensions(front)
    origin = bindings if forwards and bindings else front
    if not origin or _is_users_script(origin):
        return None

    folder, source = os.path.dirname(origin), text_of(origin)
    site = os.path.dirname(folder)
    records = distributions(site, f"{flavour}_bindings", flavour, f"nvidia_{flavour}", f"{flavour}_libs")
    version = _declared_version(source) or (records[0].version if records else None)
    libs = libs if origin == bindings or f"{flavour}_libs" in source else None
    own = (folder, *([os.path.dirname(libs)] if libs else []), os.path.join(site, f"{flavour}.libs"))
    package = from_binaries(flavour, folder, _extensions(origin), own)

    from_path = _windows_search(source, package) if WINDOWS and not (libs and "_libs_wheel_imported" in source) else []
    self_loaded = _self_loaded(libs) if libs else []
    demands = [demand._replace(version=version) if _is_core(demand, flavour) else demand for demand in package.demands]
    demands += [Demand(origin, (name,), optional=_may_be_absent(name, version)) for name in from_path]
    demands += [Demand(str(libs), (name,), optional=True) for name, _ in self_loaded]
    package = package._replace(
        version=version,
        demands=tuple(demands),
        own_folders=package.own_folders + _unpacked_from(records),
        from_path=tuple(from_path),
        self_loaded=tuple(path for _, path in self_loaded),
        cuda=next((record.cuda for record in records if record.cuda), None),
    )
    if forwards and not bindings and f"{flavour}_bindings" in source:
        missing = f"{flavour} {version or ''}".strip() + f" in {folder} lacks its bindings package, {flavour}_bindings."
        return package._replace(fault=(missing, install_command(package, "bindings")))
    return package


def install_command(package: Package, part: str) -> str:
    cuda = f"-cu{package.cuda}" if package.cuda else "" if numbers(package.version)[:1] in ((8,), (9,)) else "-cu12"
    exact = f"=={package.version}" if package.version else ""
    return f"pip install {package.name.replace('_', '-')}{cuda}-{part}{exact}"


def _extensions(origin: str) -> list[str]:
    """A package's extension modules, or the module itself if it is one."""
    suffixes = tuple(EXTENSION_SUFFIXES)
    if os.path.basename(origin).startswith("__init__."):
        return [path for path in _binaries(os.path.dirname(origin), suffixes) if os.path.basename(path)[:3] != "lib"]
    return [origin] if origin.endswith(suffixes) else []


def _is_core(demand: Demand, flavour: str) -> bool:
    group = group_of(demand.names[0])
    return group is not None and group.family == flavour and len(demand.names) == 1


def _is_users_script(origin: str) -> bool:
    return origin.endswith(".py") and not origin.endswith("__init__.py") and _beside_script(origin)


def _beside_script(path: str) -> bool:
    return bool(sys.path) and identity(os.path.dirname(path)) == identity(sys.path[0] or ".")


def _hidden_package(flavour: str, origin: str) -> str | None:
    """The real package, if a file of the user's with its name comes first."""
    is_package = origin.endswith("__init__.py")
    if is_package and not _beside_script(os.path.dirname(origin)):
        return None
    if _extensions(origin) or f"{flavour}_bindings" in text_of(origin):
        return None
    specs = (PathFinder.find_spec(flavour, [entry]) for entry in sys.path)
    return next((spec.origin for spec in specs if spec and spec.origin and spec.origin != origin), None)


def _windows_search(source: str, package: Package) -> list[str]:
    """The DLLs that the package's `__init__` names. It lists every flavour's, and only the full one needs CUDA's."""
    imported = [name for demand in package.demands for name in demand.names]
    named = [name.lower() for name in re.findall(r"""["'](\w+\.dll)["']""", source)]
    others = set(FLAVOURS if package.name == "tensorrt" else FAMILIES) - {package.name}
    groups = {name: group_of(name) for name in (*imported, *named)}
    return [name for name, group in groups.items() if group and group.family not in others]


def _may_be_absent(name: str, version: str | None) -> bool:
    return name.startswith(("cublas", "cudnn")) and numbers(version) >= (10,)


def _self_loaded(libs: str) -> list[tuple[str, str]]:
    folder = os.path.dirname(libs)
    wheels = re.findall(r"""["']nvidia["'], *["'](\w+)["']""", text_of(libs))
    folders = [os.path.join(os.path.dirname(folder), "nvidia", wheel, "bin" if WINDOWS else "lib") for wheel in wheels]
    return [item for place in (*folders, folder) for item in libraries_in(place).items()]


def _unpacked_from(records: list[Distribution]) -> tuple[str, ...]:
    """pip records the wheel's path, and a wheel from NVIDIA's zip or tar lies in that install's `python` folder."""
    for record in records:
        text = text_of(os.path.join(record.folder, "direct_url.json"))
        if text and re.search(r'"file:[^"]*/python/[^"/]*\.whl"', text):
            from urllib.request import url2pathname

            wheel = url2pathname(json.loads(text)["url"][len("file://") :])
            return tuple(library_folders(os.path.dirname(os.path.dirname(wheel))))
    return ()
