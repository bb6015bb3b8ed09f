"""Names the types of NumPy, torch, onnx and TensorRT for annotations. `foreign.pyi` says what each one is.

Only type checkers read that file. So nothing is imported here, and PyInstaller finds no import to follow.
"""

from typing import Any


def __getattr__(name: str) -> object:
    if name.startswith("_"):
        raise AttributeError(name)
    return Any
