"""Finds where a module turns its input's values into Python ones, which tracing would freeze into the engine."""

from __future__ import annotations

import linecache
import sys
from typing import Any, Callable, Sequence
from warnings import WarningMessage
from weakref import WeakValueDictionary

from ..optional import torch

_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"}


def find(
    run: Callable[[Sequence[Any]], object], examples: Sequence[Any], warned: Sequence[WarningMessage]
) -> str | None:
    """The first such line.

    The tracer's warnings alone say too much, since to it a size is a tensor too. An ordinary run alone says too
    much as well, since libraries skip such lines while they are traced. So both must point at the line.
    """
    suspects = {(each.filename, each.lineno) for each in warned if "Converting a tensor" in str(each.message)}
    if not suspects:
        return None
    derived: WeakValueDictionary[int, Any] = WeakValueDictionary({id(tensor): tensor for tensor in examples})
    found: list[tuple[str, int]] = []

    class Follow(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
            only_sizes = name.endswith("_like") or name.startswith("new_")
            if not only_sizes and any(
                id(value) in derived for value in torch.utils._pytree.tree_flatten((args, kwargs))[0]
            ):
                if name in _TO_PYTHON:
                    caller: Any = sys._getframe(1)
                    while caller.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
                        caller = caller.f_back
                    found.append((caller.f_code.co_filename, caller.f_lineno))
                written = args[0] if name == "__setitem__" else result
                derived.update(
                    {
                        id(value): value
                        for value in torch.utils._pytree.tree_flatten(written)[0]
                        if torch.is_tensor(value)
                    }
                )
            return result

    with Follow():
        run(examples)
    lines = (
        (file, number, linecache.getline(file, number).strip()) for file, number in found if (file, number) in suspects
    )
    return next((f"{file}:{number}: {text}" for file, number, text in lines if not text.startswith("assert")), None)
