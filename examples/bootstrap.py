"""Makes `.venv`, installs trtsafe with torch and a TensorRT that suits this machine, and runs the quickstart."""

import ctypes
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WINDOWS = sys.platform == "win32"
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if WINDOWS else "bin/python")


def tensorrt_package():
    """TensorRT-RTX builds without a GPU. With one, take TensorRT for the CUDA version that the driver runs."""
    try:
        driver, version = ctypes.CDLL("nvcuda.dll" if WINDOWS else "libcuda.so.1"), ctypes.c_int()
    except OSError:
        return "tensorrt-rtx"
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return "tensorrt-rtx"
    return f"tensorrt-cu{min(version.value // 1000, 13)}"


def run(*arguments):
    status = subprocess.call([PYTHON, *arguments], cwd=ROOT)
    if status:
        sys.exit(status)


def install(*more):
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    print("Installing into .venv. The first time, torch and TensorRT are several gigabytes.", flush=True)
    packages = (tensorrt_package(), "torchvision", "onnxruntime")  # the last only speeds the check up
    run("-m", "pip", "install", "--quiet", "--editable", ".[torch]", *packages, *more)


if __name__ == "__main__":
    install()
    run("examples/quickstart.py")
