"""Write the working set of libraries to trtsafe.toml."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from ..errors import LoadError
from ..loader import pins
from ..loader.catalog import FAMILIES
from ..loader.packages import ONNX_RUNTIME
from ..loader.problems import BUILDER, no_tensorrt
from ..loader.status import Status, assess
from ..loader.survey import survey
from ..storage import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds no arguments."""


def main(options: argparse.Namespace) -> int:
    import tomlkit

    status = assess(survey())
    pinned, found = status.survey.pins, status.versions()
    problems = [
        problem for problem in status.blocking(status.flavour or ONNX_RUNTIME, "torch") if problem not in status.drift
    ]
    if problems or "tensorrt" not in found:
        raise LoadError("There is no working set to pin.\n" + "\n\n".join(map(str, problems or [no_tensorrt()])))
    root = next(filter(pins.is_project_root, pins.project_folders(os.getcwd())), os.getcwd())
    path = pinned.file or os.path.join(root, pins.FILE_NAME)
    before = pins.read_text(path) if pinned.file else ""
    document = tomlkit.parse(before)

    _add_folders(document, status, path)
    _update_versions(document.setdefault("versions", tomlkit.table()), found, path)
    text = tomlkit.dumps(document)
    if "\r\n" in before:
        text = text.replace("\r\n", "\n").replace("\n", "\r\n")
    try:
        write_atomically(path, text.encode())
    except OSError as error:
        raise LoadError(f"{path} cannot be written: {error.strerror}.") from error
    print(f"Wrote {path}:\n\n{text}")
    for problem in status.blocking(BUILDER):
        print(f"Problem: {problem}")
    return 0


def _add_folders(document: dict[str, Any], status: Status, path: str) -> None:
    """Pins each kind that the file at `path` does not pin yet."""
    pinned = status.survey.pins
    for kind, folder in _folders(status).items():
        pin = pinned.paths.get(kind)
        if kind not in document:
            document[kind] = _portable(pin.path if pin else folder, os.path.dirname(path))
        elif pin and pin.source != path:
            print(f"Kept {kind} as the file has it, although {pin.source} overrides that now.")


def _update_versions(versions: dict[str, str], found: dict[str, str | None], path: str) -> None:
    """Writes the versions that were found. A range of the user's own is kept, or else is an error."""
    for key in dict.fromkeys((*versions, *(key for key in found if key in pins.VERSIONED))):
        written, version = versions.get(key), found.get(key)
        if written is not None and pins.allows(written, version):
            continue
        if written is not None and (not version or not written.startswith("==") or set(written) & set(",*")):
            raise LoadError(f'{path} asks for {key} "{written}", and it is {version or "not found"}. Edit that line.')
        if version:
            versions[key] = f"=={version}"


def _folders(status: Status) -> dict[str, str]:
    """Chooses one folder for each kind of pin."""
    selection = status.selection
    copies = {
        "tensorrt": selection.in_use(status.flavour or "tensorrt"),
        "cuda": selection.in_use("cublas") or selection.in_use("cuda"),
        "cudnn": selection.in_use("cudnn"),
    }
    folders = {kind: copy.folder for kind, copy in copies.items() if copy}
    # The cuda pin governs all of CUDA's families that its folder holds, so it must not displace a chosen one.
    chosen = {group: copy.folder for group, copy in selection.choice.items() if copy and group.family != "cudnn"}
    held = (
        copy for group in chosen for copy in status.survey.copies.get(group, ()) if copy.folder == folders.get("cuda")
    )
    if any(chosen[copy.group] != copy.folder and FAMILIES[copy.group.family].pin == "cuda" for copy in held):
        del folders["cuda"]
    return folders


def _portable(folder: str, base: str) -> str:
    """Writes a path as relative within the project, and with forward slashes, which need no escaping."""
    path, project = Path(folder), Path(os.path.realpath(base))
    return (path.relative_to(project) if project in path.parents else path).as_posix()
