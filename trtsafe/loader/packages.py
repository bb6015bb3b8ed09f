"""What the installed Python packages will ask of the system's loader, read from their files. None of them is run."""

from __future__ import annotations

import json
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES, FileFinder, ModuleSpec, PathFinder
from typing import Any

from .. import FLAVOURS
from ..hook import find_unhooked
from .binaries import read
from .catalog import FAMILIES, WINDOWS, group_of, numbers
from .folders import Distribution, distributions, identity, libraries_in, library_folders, listing, modules_in, text_of
from .library import Demand
from .named_tuple import NamedTuple

ONNX_RUNTIME = "onnxruntime"


class Package(NamedTuple):
    """An installed Python package, and the libraries that it needs."""

    name: str
    folder: str
    version: str | None = None
    demands: tuple[Demand, ...] = ()
    binaries: tuple[str, ...] = ()  # the files that make those demands
    own_folders: tuple[str, ...] = ()
    # The rest is for TensorRT's flavours.
    module: str = ""  # what to import: the flavour, or its bindings
    genuine: bool = True  # false where only its name says that it is TensorRT
    from_path: tuple[str, ...] = ()  # names that it looks up on PATH and loads by full path
    self_loaded: tuple[str, ...] = ()  # files that its `_libs` package loads by full path
    cuda: int | None = None  # the CUDA major version that pip's records give
    hidden_by: str | None = None  # a module of the user's with the same name
    lacks_bindings: bool = False


def installed() -> dict[str, Package]:
    torch = _torch()
    packages = (torch, *(_tensorrt(flavour, torch) for flavour in FLAVOURS), _pycuda(), _onnx_runtime())
    return {package.name: package for package in packages if package}


def find(module: str) -> Any:
    """Returns the module's spec, if it is a file."""
    # Most are absent, and the path's finder would look at every entry anew for each.
    plain_folders = not getattr(sys, "frozen", False) and all(map(_is_plain_folder, sys.path))
    absent = plain_folders and not any(module in modules_in(entry or ".") for entry in sys.path)
    spec = find_unhooked(module, skip=PathFinder if absent else None)
    return spec if spec and spec.has_location else None


def _is_plain_folder(entry: str) -> bool:
    finder = sys.path_importer_cache.get(entry, entry)
    return isinstance(finder, (FileFinder, type(None))) or bool(listing(entry or "."))


def from_binaries(name: str, folder: str, files: list[str], own_folders: tuple[str, ...] = ()) -> Package:
    libraries = {path: read(path) for path in files}
    asking = {path: library for path, library in libraries.items() if library.demands or library.defect}
    runpath = (folder for library in asking.values() for folder in library.runpath)
    demands = tuple(demand for library in asking.values() for demand in library.demands)
    return Package(name, folder, None, demands, tuple(asking), tuple(dict.fromkeys((*own_folders, *runpath))))


def _files(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(listing(folder)) if name.lower().endswith(suffixes)]


def _source(spec: Any) -> str:
    """Reads a module's text. Of a frozen one, which has only bytecode, it gives the names and constants in order."""
    if not getattr(sys, "frozen", False) or not hasattr(spec.loader, "get_code"):
        return text_of(spec.origin) if spec.origin.endswith(".py") else ""
    import dis

    words: list[str] = []
    codes = [spec.loader.get_code(spec.name)]
    for step in (step for code in codes if code for step in dis.get_instructions(code)):
        if hasattr(step.argval, "co_code"):
            codes.append(step.argval)
        elif step.opname == "STORE_NAME" and words:
            words.append(f"\n{step.argval} = {words[-1]}\n")
        elif isinstance(step.argval, (str, tuple)):
            words.append(repr(step.argval))
    return ", ".join(words)


def _declared_version(source: str) -> str | None:
    values = (line.partition("=")[2].strip() for line in source.splitlines() if line.startswith("__version__"))
    return next((value.split(value[0])[1] for value in values if value[1:2].isdigit() and value[0] in "'\""), None)


def _torch() -> Package | None:
    spec = find("torch")
    if not spec:
        return None
    folder = os.path.dirname(spec.origin)
    lib = os.path.join(folder, "lib")
    # On Windows torch loads every DLL in its folder, by full path. On Linux it names them, so a loaded copy serves.
    files = _files(lib, (".dll",) if WINDOWS else (".so",))
    files = [file for file in files if WINDOWS or os.path.basename(file).startswith(("libtorch", "libc10"))]
    package = from_binaries("torch", folder, files, (lib,))
    carried = tuple(Demand(path, (name,), optional=True) for name, path in libraries_in(lib).items())
    frozen = find_unhooked("torch.version", [folder]) if getattr(sys, "frozen", False) else None
    version = _declared_version(_source(frozen) if frozen else text_of(os.path.join(folder, "version.py")))
    return package._replace(version=version, demands=package.demands + carried)


def _pycuda() -> Package | None:
    spec = find("pycuda")
    if not spec:
        return None
    folder = os.path.dirname(spec.origin)
    package = from_binaries("pycuda", folder, _files(folder, tuple(EXTENSION_SUFFIXES)))
    found = distributions(os.path.dirname(folder), "pycuda")
    return package._replace(version=found[0].version if found else None)


def _onnx_runtime() -> Package | None:
    """Reads ONNX Runtime, if it has the TensorRT provider. It opens that when a session asks for it."""
    spec = find(ONNX_RUNTIME)
    if not spec:
        return None
    folder = os.path.dirname(spec.origin)
    name = "onnxruntime_providers_{}.dll" if WINDOWS else "libonnxruntime_providers_{}.so"
    providers = [os.path.join(folder, "capi", name.format(provider)) for provider in ("tensorrt", "cuda")]
    if not os.path.exists(providers[0]):
        return None
    package = from_binaries(ONNX_RUNTIME, folder, list(filter(os.path.exists, providers)))
    cores = (name for demand in package.demands for name in demand.names if re.match(r"(lib)?nvinfer[._\d]+[sd]", name))
    plugins = tuple(Demand(providers[0], (core.replace("nvinfer", "nvinfer_plugin"),), optional=True) for core in cores)
    # It does without the CUDA provider.
    demands = tuple(demand._replace(optional=demand.by != providers[0]) for demand in package.demands)
    return package._replace(version=_declared_version(_source(spec)), demands=demands + plugins)


def _tensorrt(flavour: str, torch: Package | None) -> Package | None:
    """Finds a flavour's package, and tells it from a module of the user's with the same name."""
    front, bindings = find(flavour), find(f"{flavour}_bindings")
    # The zip's wheel holds the extension itself. pip's front package only forwards to `_bindings`.
    compiled = bool(front and from_binaries(flavour, "", _extensions(front)).binaries)
    forwards = bool(front and not compiled and f"{flavour}_bindings" in _source(front))
    if front and not compiled and not (forwards and bindings and _site(front) == _site(bindings)):
        hidden = None if forwards else _hidden_package(front)
        if hidden:
            mine = os.path.dirname(front.origin) if front.submodule_search_locations else front.origin
            return Package(flavour, os.path.dirname(hidden), module=flavour, hidden_by=mine)
        if _is_the_projects(front) or (bindings and not distributions(_site(front), flavour)):
            front = None
    spec = front if compiled or not bindings else bindings
    if not spec:
        return None

    package = _read_flavour(flavour, spec, spec is bindings, torch)
    return package._replace(module=(front or spec).name, lacks_bindings=forwards and not bindings)


def _read_flavour(flavour: str, spec: Any, is_bindings: bool, torch: Package | None) -> Package:
    """Reads the version and the demands of the module that holds a flavour's extension."""
    folder, source, site = os.path.dirname(spec.origin), _source(spec), _site(spec)
    records = distributions(site, f"{flavour}_bindings", flavour, f"nvidia_{flavour}", f"{flavour}_libs")
    version = _declared_version(source) or (records[0].version if records else None)
    libs = find(f"{flavour}_libs") if is_bindings or f"{flavour}_libs" in source else None
    own = (folder, *([os.path.dirname(libs.origin)] if libs else []), os.path.join(site, f"{flavour}.libs"))
    package = from_binaries(flavour, folder, _extensions(spec), own)

    from_path = _windows_search(source, package) if WINDOWS and not (libs and "_libs_wheel_imported" in source) else []
    self_loaded = _self_loaded(libs) if libs else []
    demands = [demand._replace(version=version) if _is_core(demand, flavour) else demand for demand in package.demands]
    demands += [Demand(spec.origin, (name,), optional=_may_be_absent(name, version)) for name in from_path]
    demands += [Demand(spec.origin, (name,), optional=True) for name in map(_name, self_loaded) if group_of(name)]
    # An installer put it there: it has pip's records, lies beside torch, or is served by an editable install.
    was_installed = records or (torch and os.path.dirname(torch.folder) == site) or site not in sys.path
    return package._replace(
        version=version,
        demands=tuple(demands),
        own_folders=package.own_folders + _unpacked_from(records),
        genuine=bool(package.binaries or was_installed),
        from_path=tuple(from_path),
        self_loaded=tuple(self_loaded),
        cuda=next((record.cuda for record in records if record.cuda), None),
    )


def _name(path: str) -> str:
    return os.path.normcase(os.path.basename(path))


def _site(spec: Any) -> str:
    folder = os.path.dirname(spec.origin)
    return os.path.dirname(folder) if spec.submodule_search_locations else folder


def _extensions(spec: Any) -> list[str]:
    """Returns a package's extension modules, or the module itself if it is one."""
    suffixes = tuple(EXTENSION_SUFFIXES)
    if spec.submodule_search_locations:
        return [path for path in _files(os.path.dirname(spec.origin), suffixes) if _name(path)[:3] != "lib"]
    return [spec.origin] if spec.origin.endswith(suffixes) else []


def _is_core(demand: Demand, flavour: str) -> bool:
    group = group_of(demand.names[0])
    return group is not None and group.family == flavour and len(demand.names) == 1


def _is_the_projects(spec: Any) -> bool:
    """Whether a module is the user's own: a lone source file, or one beside the script."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    beside = (".", os.path.dirname(script) or ".")
    return not spec.submodule_search_locations or identity(_site(spec)) in map(identity, beside)


def _hidden_package(front: ModuleSpec) -> str | None:
    """Returns the package that `front` keeps from being imported."""
    specs = (PathFinder.find_spec(front.name, [entry]) for entry in sys.path)
    others = (spec for spec in specs if spec and spec.origin and identity(spec.origin) != identity(str(front.origin)))
    return next((spec.origin for spec in others if _extensions(spec) or "_bindings" in _source(spec)), None)


def _windows_search(source: str, package: Package) -> list[str]:
    """Returns the DLLs that the package's `__init__` names.

    It lists every flavour's, and only the full one needs CUDA's.
    """
    imported = [name for demand in package.demands for name in demand.names]
    named = [text.lower() for text in source.replace("'", '"').split('"') if text.endswith(".dll")]
    others = set(FLAVOURS if package.name == "tensorrt" else FAMILIES) - {package.name}
    groups = {name: group_of(name) for name in (*imported, *named)}
    return [name for name, group in groups.items() if group and group.family not in others]


def _may_be_absent(name: str, version: str | None) -> bool:
    return name.startswith(("cublas", "cudnn")) and numbers(version) >= (10,)


def _self_loaded(libs: Any) -> list[str]:
    """Lists what a `_libs` package loads: every library in its own folder, and in those of the wheels that it names."""
    folder = os.path.realpath(os.path.dirname(libs.origin))
    wheels = [rest.partition('"')[0] for rest in _source(libs).replace("'", '"').split('"nvidia", "')[1:]]
    folders = [os.path.join(os.path.dirname(folder), "nvidia", wheel, "bin" if WINDOWS else "lib") for wheel in wheels]
    suffix = ".dll" if WINDOWS else ".so"
    return [os.path.join(place, name) for place in (*folders, folder) for name in listing(place) if suffix in name]


def _unpacked_from(records: list[Distribution]) -> tuple[str, ...]:
    """Lists the library folders of NVIDIA's zip or tar, if pip's records say that the wheel came from one."""
    for record in records:
        text = text_of(os.path.join(record.folder, "direct_url.json"))
        if text and re.search(r'"file:[^"]*/python/[^"/]*\.whl"', text):
            from urllib.request import url2pathname

            wheel = url2pathname(json.loads(text)["url"][len("file://") :])
            return tuple(library_folders(os.path.dirname(os.path.dirname(wheel))))
    return ()
