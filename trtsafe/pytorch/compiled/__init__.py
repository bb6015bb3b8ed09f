"""A module that runs on engines where the guards pass, and falls back to PyTorch otherwise."""

import sys
from importlib import import_module
from types import ModuleType


def _from_the_converters(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module("trtsafe.module"), name)


# Files of format 2 name their classes in these modules, which pickle has to find.
for _name in ("demand", "dispatcher", "history", "interface", "learner", "parts", "recipe", "routes", "sealed"):
    _module = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}")
    vars(_module)["__getattr__"] = _from_the_converters
