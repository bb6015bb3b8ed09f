"""Start an unchanged script, module or native program with the chosen libraries."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys

from ..errors import LoadError, TrtsafeError
from ..loader import apply, discover, pins, system
from ..loader.catalog import WINDOWS
from ..loader.choose import Selection
from ..loader.folders import absolute_entries, identity
from ..loader.packages import ONNX_RUNTIME, from_binaries
from ..loader.resolve import search_orders
from ..loader.status import Status, assess
from ..loader.survey import survey
from ..torch2trt import shim

_NOT_FOUND, _NOT_RUNNABLE = 127, 126


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "trtsafe run [--torch2trt] (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENT ...]"
    parser.add_argument("--torch2trt", action="store_true", help="serve `import torch2trt` from trtsafe")


def main(options: argparse.Namespace) -> int:
    return start([])


def start(command: list[str]) -> int:
    """Runs the command that follows `run`, and returns its exit status."""
    if command[:1] == ["--torch2trt"]:
        os.environ[shim.VARIABLE], command = "1", command[1:]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise TrtsafeError("run needs a script, -m MODULE, or a program.")
    is_script = command[0].lower().endswith((".py", ".pyw", ".pyz"))
    if is_script:
        pins.script_to_run = command[0]
    status = assess(survey())
    name, native = status.flavour or ONNX_RUNTIME, False
    if is_script or command[0].startswith("-"):
        # A portable Python has a ._pth file, which makes it ignore PYTHONPATH.
        command = [sys.executable, *(["-m", f"{__package__}.launch"] if sys.flags.isolated else []), *command]
    else:
        program = _find_program(command[0], status)
        if not program:
            print(f"trtsafe: {command[0]} was not found, or may not be run.", file=sys.stderr)
            return _NOT_FOUND
        if WINDOWS and program.lower().endswith((".bat", ".cmd")):
            raise TrtsafeError(f"{program} would need a shell, which rewrites arguments. Use: trtsafe run cmd /c ...")
        command = [program, *command[1:]]
        real = os.path.realpath(program)
        package = from_binaries(os.path.basename(real), os.path.dirname(real), [real], _beside(real))
        if package.demands:
            name, native = package.name, True
            status = Status(survey(program=package), name)
    # A broken Python package is reported when the program imports it, which it may never do.
    if status.survey.pin_fault or (native and status.problems):
        raise LoadError(status.survey.pin_fault or "\n\n".join(map(str, status.problems)))
    beside = _beside(os.path.realpath(command[0])) if command[0] != sys.executable else ()
    _prepare_environment(status.selection, name, native, beside)
    return _execute(command)


def _beside(program: str) -> tuple[str, ...]:
    folder = os.path.dirname(program)
    return folder, os.path.join(os.path.dirname(folder), "lib")


def _find_program(name: str, status: Status) -> str | None:
    """Finds a program. A pinned or chosen TensorRT's own tools come before those on PATH."""
    pin, core = status.survey.pins.paths.get("tensorrt"), status.selection.in_use(status.flavour or "tensorrt")
    installs = [*(pin.folders if pin else ()), *([core.folder] if core and core.origin != discover.SYSTEM else ())]
    tools = [os.path.join(os.path.dirname(folder), "bin") for folder in installs]
    found = shutil.which(name, path=os.pathsep.join([*tools, os.environ.get("PATH", ""), "/usr/src/tensorrt/bin"]))
    return found and os.path.abspath(found)


def _prepare_environment(selection: Selection, name: str, native: bool, beside: tuple[str, ...]) -> None:
    """Sets the variables by which the program and its children find the chosen libraries."""
    files = selection.files(name)
    order, _ = search_orders(selection.survey.copies, selection.choice, files)[0]
    # Newer trtexec opens TensorRT by name, so its import table does not lead to its libraries.
    own = [folder for folder in beside if "tensorrt" in pins.kinds_in(folder)]
    folders = list(dict.fromkeys([*order, *apply.folders_for(selection, name), *own]))
    apply.export_to_children(selection)
    if not WINDOWS:
        # System folders are searched anyway, and ahead of other programs' run paths they would do harm.
        searched = set(map(os.path.realpath, system.system_folders()))
        folders = [folder for folder in folders if folder not in searched]
        if native:  # a Python program preloads for itself
            ahead = [*folders, *absolute_entries(os.environ.get(system.SEARCH_VARIABLE, ""))]
            shadowed = [path for key, path in files.items() if _first_found(key, ahead) not in (None, identity(path))]
            for path in shadowed:
                if set(path) & set(" :"):
                    raise LoadError(f"{path} must be preloaded, and LD_PRELOAD takes no path with a space or colon.")
            apply.prepend_to("LD_PRELOAD", shadowed)
    apply.prepend_to(system.SEARCH_VARIABLE, folders)
    apply.prepend_to("PYTHONPATH", [os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")])


def _first_found(name: str, folders: list[str]) -> str | None:
    return next(map(identity, filter(os.path.exists, (os.path.join(folder, name) for folder in folders))), None)


def _execute(command: list[str]) -> int:
    """Puts the program in this process's place. On Windows it waits for it, and returns its status."""
    try:
        if sys.platform == "win32":  # it has no exec; the console sends Ctrl-C to the program too
            child = subprocess.Popen(command)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGBREAK, signal.SIG_IGN)
            status = child.wait()
            return status - (1 << 32) if status >= 1 << 31 else status  # `sys.exit` takes a signed number
        else:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execv(command[0], command)
    except OSError as error:
        print(f"trtsafe: {command[0]} cannot be started: {error.strerror}.", file=sys.stderr)
        return _NOT_RUNNABLE
