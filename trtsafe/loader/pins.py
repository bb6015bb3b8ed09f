"""The user's pins: from `configure()`, then the environment, then `trtsafe.toml`."""

from __future__ import annotations

import os
import sys
from typing import Any, Iterable

from ..errors import LoadError
from ..storage import typed_path
from . import system
from .catalog import FAMILIES, group_of
from .folders import libraries_in, library_folders
from .named_tuple import NamedTuple

KINDS = ("tensorrt", "cuda", "cudnn")
VERSIONED = (*KINDS, "cublas", "torch", "pycuda")
FILE_NAME = "trtsafe.toml"
INHERITED_FILE = "TRTSAFE_CONFIG"
_ROOT_MARKS = (".git", ".hg", "pyproject.toml", "setup.py")
_LARGEST_FILE = 1 << 20
_BACKSLASHES = "In double quotes a backslash starts an escape. Write the path in single quotes: 'C:\\TensorRT\\lib'."

configured: dict[str, str] = {}
script_to_run: str | None = None  # set by `trtsafe run`, which plans on a script's behalf


class Pin(NamedTuple):
    """A folder from which one kind of library must come."""

    path: str
    source: str
    folders: tuple[str, ...]


class Pins(NamedTuple):
    """All pins by kind, with the versions that the file asks for."""

    paths: dict[str, Pin]
    versions: dict[str, str]
    file: str | None


def variable(kind: str) -> str:
    return f"TRTSAFE_{kind.upper()}"


def current() -> Pins:
    """Gathers the pins, each from the first source that has it."""
    file = find_file()
    table = read_file(file) if file else {}
    paths = {}
    for kind in KINDS:
        if kind in configured:
            paths[kind] = make_pin(kind, configured[kind], "configure()")
        elif os.environ.get(variable(kind), "").strip():
            paths[kind] = make_pin(kind, os.environ[variable(kind)], variable(kind))
        elif file and kind in table:
            paths[kind] = make_pin(kind, table[kind], file, os.path.dirname(file))
    return Pins(paths, table.get("versions", {}), file)


def make_pin(kind: str, typed: str | os.PathLike[str], source: str, base: str = "") -> Pin:
    """Finds the library folders within a typed path, or raises `LoadError`."""
    path = os.path.abspath(os.path.join(base, typed_path(typed)))
    what = f"{source} pins {kind} to {path}"
    if not os.fspath(typed).strip():
        raise LoadError(f"{source} pins {kind} to an empty path. Name a folder, or remove the pin.")
    if any(character < " " for character in path):
        raise LoadError(f"{source} pins {kind} to {typed!r}, which holds a control character. {_BACKSLASHES}")
    if not os.path.isdir(path):
        raise LoadError(f"{what}, which {'is not a folder' if os.path.exists(path) else 'does not exist'}.")
    roots = [path]
    if os.path.basename(path).lower() in ("lib", "bin"):
        roots.append(os.path.dirname(path))  # TensorRT's zip moved its DLLs from lib to bin in 10.14
    for root in roots:
        folders = [os.path.realpath(folder) for folder in library_folders(root) if kind in kinds_in(folder)]
        if folders:
            return Pin(path, source, tuple(dict.fromkeys(folders)))
    title = "CUDA" if kind == "cuda" else FAMILIES[kind].title
    raise LoadError(f"{what}, which holds no {title} libraries. Name the install's root or its library folder.")


def kinds_in(folder: str) -> set[str]:
    return {FAMILIES[group.family].pin for group in map(group_of, libraries_in(folder)) if group}


def find_file() -> str | None:
    """Looks from the main script's folder up to its project's root."""
    script, inherited = _main_script(), os.environ.get(INHERITED_FILE)
    if inherited and not script:
        return inherited
    for folder in project_folders(os.path.dirname(script) if script else _working_folder()):
        if os.path.lexists(os.path.join(folder, FILE_NAME)):
            return os.path.join(folder, FILE_NAME)
    return inherited or None


def project_folders(folder: str) -> list[str]:
    folders = [folder]
    while not is_project_root(folder) and folder not in (os.path.dirname(folder), os.path.expanduser("~")):
        folder = os.path.dirname(folder)
        folders.append(folder)
    return folders


def is_project_root(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _ROOT_MARKS)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was deleted
        return os.path.expanduser("~")


def _main_script() -> str | None:
    """Returns the script's path.

    A prompt, a notebook or a tool has none, and belongs to the working folder's project.
    """
    if getattr(sys, "frozen", False):
        return sys.executable
    if script_to_run:
        return os.path.realpath(script_to_run)
    # While a `spawn` worker imports the script, it goes by the second name.
    files = (getattr(sys.modules.get(name), "__file__", None) for name in ("__main__", "__mp_main__"))
    script = os.path.realpath(next(filter(None, files), "<none>"))
    tools = (os.path.dirname(sys.executable), os.path.join(sys.prefix, "Scripts"), os.path.dirname(__file__) + "/..")
    if not os.path.isfile(script) or os.path.dirname(script) in map(os.path.realpath, tools):
        return None
    return None if {"site-packages", "dist-packages"} & set(script.split(os.sep)) else script


def read_text(path: str) -> str:
    """Reads a pin file, unless it is another user's or too large."""
    try:
        if system.owned_by_another_user(path):
            raise LoadError(
                f"{path} belongs to another user, and it decides which code loads. Take ownership of it or remove it."
            )
        if os.path.getsize(path) > _LARGEST_FILE:
            raise LoadError(f"{path} is larger than 1 MiB.")
        with open(path, encoding="utf-8-sig", newline="") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8. Save it again with the encoding UTF-8.") from error
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from error


def read_file(path: str) -> dict[str, Any]:
    """Parses a pin file, and checks its keys and values."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = f" {_BACKSLASHES}" if "\\" in text else ""
        raise LoadError(f"{path} is not valid TOML: {error}.{hint}") from error
    versions = table.get("versions", {})
    if not isinstance(versions, dict):
        raise LoadError(f"{path}: `versions` must be a table: [versions].")
    _check_entries(path, [item for item in table.items() if item[0] != "versions"], (*KINDS, "versions"))
    _check_entries(f"{path}, [versions]", versions.items(), VERSIONED)
    for key, specifier in versions.items():
        try:
            allows(specifier.strip() or "?", "0")
        except ValueError as error:
            raise LoadError(
                f'{path}, [versions]: {key} = "{specifier}" is no version specifier, such as "==10.3.*" or ">=10,<11".'
            ) from error
    return table


def _check_entries(where: str, entries: Iterable[tuple[str, object]], keys: tuple[str, ...]) -> None:
    for key, value in entries:
        if key not in keys:
            from difflib import get_close_matches

            guess = "".join(f" Did you mean `{close}`?" for close in get_close_matches(key.lower(), keys, 1))
            raise LoadError(f"{where}: unknown key `{key}`.{guess} The keys are {', '.join(keys)}.")
        if not isinstance(value, str):
            raise LoadError(f"{where}: `{key}` must be text in quotes.")


def allows(specifier: str, version: str | None) -> bool:
    from packaging.specifiers import SpecifierSet

    return version is not None and SpecifierSet(specifier).contains(version, prereleases=True)
