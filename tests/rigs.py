"""Real libraries for the loader's tests, fetched once into a cache folder: NVIDIA's wheels, and a Windows Python."""

import os
import re
import shutil
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path

import platformdirs
from filelock import FileLock

HOME = Path(os.environ.get("TRTSAFE_TEST_RIGS") or platformdirs.user_cache_dir("trtsafe-tests"))
ON_WINDOWS = sys.platform == "win32"
_WINDOWS = ("--platform", "win_amd64", "--python-version", "3.11", "--only-binary=:all:")
_WINDOWS = () if ON_WINDOWS else _WINDOWS
_LEAN = "tensorrt-lean-cu12-{}=={}"
WHEELS = {
    "windows-support": (
        *_WINDOWS,
        *("numpy==1.26.4", "pefile", "packaging", "tomlkit", "filelock", "typing_extensions"),
        *("sympy", "mpmath", "fsspec", "jinja2", "markupsafe", "networkx"),
    ),
    "windows-torch": (*_WINDOWS, "torch==2.9.1"),
    "windows-cloudpickle": (*_WINDOWS, "cloudpickle"),
    "windows-rtx": (*_WINDOWS, "tensorrt-rtx-cu12-libs==1.7.1.116", "tensorrt-rtx-cu12-bindings==1.7.1.116"),
    "windows-onnx": (*_WINDOWS, "onnx==1.17.0", "protobuf", "tqdm", "colorama"),
    "windows-pyqt5": (*_WINDOWS, "PyQt5==5.15.11", "PyQt5-Qt5==5.15.2", "PyQt5-sip"),
    "windows-lean-libs": (*_WINDOWS, _LEAN.format("libs", "10.16.1.11")),
    "windows-lean-bindings": (*_WINDOWS, _LEAN.format("bindings", "10.16.1.11")),
    "windows-cublas-11.10": (*_WINDOWS, "nvidia-cublas-cu11==11.10.3.66"),
    "windows-cublas-11.11": (*_WINDOWS, "nvidia-cublas-cu11==11.11.3.6"),
    "lean-10.15-libs": (_LEAN.format("libs", "10.15.1.29"),),
    "lean-10.16-libs": (_LEAN.format("libs", "10.16.1.11"),),
    "lean-10.16-bindings": (_LEAN.format("bindings", "10.16.1.11"),),
    "lean-11": (_LEAN.format("libs", "11.4.0.106"), _LEAN.format("bindings", "11.4.0.106")),
    "bindings-10.0.1": ("tensorrt-cu12-bindings==10.0.1",),
    "bindings-10.16.1.11": ("tensorrt-cu12-bindings==10.16.1.11",),
    "bindings-11": ("tensorrt-cu12-bindings==11.*",),
    "rtx-oldest": tuple(f"tensorrt-rtx-cu13{part}==1.4.0.76" for part in ("", "-libs", "-bindings")),
    "onnxruntime-gpu": ("onnxruntime-gpu==1.32.0",),
    "onnxruntime-cpu": ("onnxruntime==1.32.0",),
    "tensorrt-8.6": ("--python-version", "3.10", "--only-binary=:all:", "tensorrt==8.6.0"),
}


def _alone(name):
    """A lock, as the tests run in several processes."""
    HOME.mkdir(parents=True, exist_ok=True)
    return FileLock(HOME / f"{name}.lock")


def _once(name, command):
    folder = HOME / name
    with _alone(name):
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            done = subprocess.run([part.format(folder=folder) for part in command], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            (folder / ".ready").touch()
    return folder


def wheels(name):
    """A folder to put on Python's path."""
    folder = name if name.startswith("windows") else f"{name}-{sys.implementation.cache_tag}"
    pip = (sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", "{folder}")
    return _once(folder, (*pip, *WHEELS[name]))


def conda_torch():
    """conda-forge's torch for this Python, which needs the libstdc++ of its own environment."""
    version = "{}.{}".format(*sys.version_info)
    create = ("micromamba", "create", "-yq", "-p", "{folder}", "-c", "conda-forge", f"python={version}")
    return _once(f"conda-torch-{version}", (*create, "pytorch-cpu", "nomkl")) / f"lib/python{version}/site-packages"


def wine():
    return shutil.which("wine64", path=f"/usr/lib/wine:{os.environ['PATH']}") or shutil.which("wine")


def mingw(tool):
    return shutil.which(tool if ON_WINDOWS else f"x86_64-w64-mingw32-{tool}")


def missing_for_windows():
    tools = {"mingw-w64": mingw("gcc")}
    if not ON_WINDOWS:
        tools.update(Wine=wine(), micromamba=shutil.which("micromamba"))
    return [name for name, found in tools.items() if not found]


def windows_path(path):
    return str(path) if ON_WINDOWS else "Z:" + str(path).replace("/", "\\")


def windows_home():
    create = ("micromamba", "create", "-yq", "-p", "{folder}", "--platform", "win-64", "-c", "conda-forge")
    return _once("python", (*create, "python=3.11"))


@lru_cache(maxsize=None)
def _wine_kept_running():
    """Wine's server ends with its last program, and takes down one that starts just then, with status 1 and no word.

    So one program stays, until this process closes its input.
    """
    command = [wine(), str(windows_home() / "python.exe"), "-S", "-c", "print(flush=True); open(0).read()"]
    env = {**os.environ, "WINEPREFIX": str(HOME / "prefix"), "WINEDEBUG": "-all"}
    with _alone("prefix"):
        for _ in range(5):
            keeper = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            if keeper.stdout.readline():
                return keeper
    raise RuntimeError(f"Wine does not start: status {keeper.wait()}")


def windows_python(arguments, env, cwd, search_path=(), home=None):
    """Runs Windows Python. Wine only logs a missing symbol, so that log line becomes WinError 127 here."""
    search = ";".join(map(str, search_path))
    env = {**env, "PYTHONUTF8": "1"}
    if ON_WINDOWS:
        env["PATH"] = f"{search};{os.environ['SYSTEMROOT']}\\System32"
        return subprocess.run(
            [sys.executable, "-S", *arguments], env=env, cwd=cwd, capture_output=True, encoding="utf-8"
        )
    _wine_kept_running()
    command = [wine(), str((home or windows_home()) / "python.exe"), "-S", *arguments]
    env.update(WINEPREFIX=str(HOME / "prefix"), WINEDEBUG="-all,warn+module", WINEPATH=search)
    env.update(KMP_AFFINITY="disabled", LC_ALL="C.UTF-8")
    for _ in range(3):  # Linux places Wine's heap at random, now and then on an address that Wine needs to start
        status, stdout, stderr = _until_it_exits(command, env=env, cwd=cwd)
        if "wine: failed to map the shared user data" not in stderr:
            break
    lines = [line for line in stderr.splitlines() if ":module:" not in line and not line.startswith("wine: ")]
    if status:  # pytest shows it if the test fails
        print(f"Wine ended with status {status}. The end of its log:", *stderr.splitlines()[-40:], sep="\n")
    for symbol in re.findall(r"No implementation for ((?:cu|nv)\S+)", stderr, re.IGNORECASE)[:3]:
        status, lines = status or 127, [*lines, f"WinError 127: {symbol}"]
    return subprocess.CompletedProcess(arguments, status, stdout, "\n".join(lines))


def _until_it_exits(command, **options):
    """Wine's services inherit the pipes and outlive the program, so the end of its output never comes."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **options) as process:
        output = {process.stdout: b"", process.stderr: b""}
        for pipe in output:
            os.set_blocking(pipe.fileno(), False)
        while True:
            status = process.poll()
            for pipe in output:
                output[pipe] += pipe.read() or b""
            if status is not None:
                return status, *(text.decode(errors="replace").replace("\r\n", "\n") for text in output.values())
            time.sleep(0.005)
