"""Handles random numbers that a module draws and never uses, as LayerDrop does in eval mode.

An engine does not need them. Its call still draws them, so that the generators advance as they would in eager mode.
"""

from __future__ import annotations

import random
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, NoReturn, Sequence, Tuple

import numpy as np

from ...foreign import Operator
from ...kinds import Args, Kwargs
from ...optional import torch
from ...torch_private import DispatchMode
from .operators import draws_random

Draw = Tuple[str, str, Sequence[Any]]  # a library, its function, and that one's arguments
_LIBRARIES = {"random": random, "numpy": np.random, "torch": torch}
_FUNCTIONS = (("random", "random"), ("random", "uniform"), ("numpy", "rand"), ("numpy", "random"), ("numpy", "uniform"))
_one_at_a_time = threading.RLock()  # so that each thread restores the original functions


class _Used(BaseException):
    """A random number is used after all. It bypasses a model's `except Exception`, and never leaves this file."""


class _Number:
    """A placeholder for a random number. Any use of it raises."""

    def _use(self, *_: object) -> NoReturn:
        raise _Used

    __bool__ = __eq__ = __ne__ = __format__ = __repr__ = __hash__ = _use


def repeat(draws: Sequence[Draw]) -> None:
    for library, name, args in draws:
        getattr(_LIBRARIES[library], name)(*args, **({"device": "cpu"} if library == "torch" else {}))


@contextmanager
def skipped() -> Iterator[list[Draw]]:
    """A context in which this thread's draws advance no generator.

    It yields a list of them, and raises for a large one.
    """
    found: list[Draw] = []

    class TorchsDraws(DispatchMode):
        def __torch_dispatch__(
            self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
        ) -> object:
            if not draws_random(operator, args, kwargs):
                return operator(*args, **(kwargs or {}))
            zeros = torch.zeros(*args, **(kwargs or {})) if operator is torch.ops.aten.rand.default else None
            if zeros is None or (zeros.numel(), zeros.dtype, zeros.device.type) != (1, torch.float32, "cpu"):
                raise _Used
            found.append(("torch", "rand", [1]))
            return zeros

    with skipped_outside_torch(found), TorchsDraws():
        yield found


@contextmanager
def skipped_outside_torch(found: list[Draw]) -> Iterator[None]:
    """A context in which this thread's draws from Python's and NumPy's generators return placeholders."""
    thread = threading.get_ident()

    def replaced(library: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: object, **kwargs: object) -> object:
            if threading.get_ident() != thread or kwargs or not {type(arg) for arg in args} <= {int, float}:
                return function(*args, **kwargs)
            found.append((library, name, args))
            return _Number()

        return draw

    with _one_at_a_time, ExitStack() as stack:
        for library, name in _FUNCTIONS:
            home = _LIBRARIES[library]
            stack.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, replaced(library, name, getattr(home, name)))
        try:
            yield
        except _Used as used:
            raise RuntimeError("It uses a random number on this input.") from used
