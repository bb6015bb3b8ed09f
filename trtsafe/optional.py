"""Large packages that only some programs need, imported by `from .optional import torch`.

PyInstaller and its kind follow import statements, and would put gigabytes into applications that never use them.
"""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("torch", "onnxruntime", "cupy"):
        raise AttributeError(name)
    module = globals()[name] = import_module(name)  # asking again would take 20 µs of a call
    return module
