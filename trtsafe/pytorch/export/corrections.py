"""Replaces the calls that torch's tracing exporter gets wrong for some values, during the trace.

That affects only this thread, so the exporter's registry of symbolics stays as the user left it.
"""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any, Callable, Sequence

from ...kinds import Args, Kwargs
from ...optional import torch
from .decompositions import DECOMPOSITIONS, Unfaithful, with_plain_indices
from .promotion import with_promotion

_COMPOSITES = ("torch.nn.functional", "torch.functional")
_NO_OVERRIDES = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
_INDEXING = ("__getitem__", "__setitem__", "index", "index.Tensor", "index_put", "index_put_")


class Corrections(torch.overrides.TorchFunctionMode):
    """Replaces calls by their decompositions. Under it, torch's transformer layers also leave their fused path.

    Attributes:
        called: The names of all functions that it has seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()
        self._mended_lookups = 0
        self._entered: list[FunctionType] = []

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs = name_of(function), kwargs or {}
        self.called.add(name)
        if name in _INDEXING and len(args) > 1:
            index, count = with_plain_indices(args[0], args[1], is_a_list=not name.startswith("__"))
            args = (args[0], index, *args[2:])
            self._mended_lookups += count > 1
        return with_promotion(name, partial(self._call, name, function), args, kwargs)

    def _call(self, name: str, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        result = DECOMPOSITIONS[name](*args, **kwargs) if name in DECOMPOSITIONS else None
        if result is not None:
            return result
        if isinstance(function, FunctionType) and function.__module__ in _COMPOSITES and function not in self._entered:
            return self._enter(function, args, kwargs)
        return function(*args, **kwargs)

    def _enter(self, function: FunctionType, args: Args, kwargs: Kwargs) -> object:
        """Runs one of torch's Python functions such that the calls within it are corrected too."""
        names = {**function.__globals__, **_NO_OVERRIDES}
        body = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        body.__kwdefaults__ = function.__kwdefaults__
        self._entered.append(function)
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self._entered.pop()

    def require_all_fixed(self, warnings: Sequence[str]) -> None:
        """Raises if the exporter has warned of a wrong result that no decomposition has fixed, as in TorchScript."""
        grave = [text for text in warnings if "incorrect" in text and "trace" not in text.lower()]
        lookups = [text for text in grave if "advanced indexing" in text]
        for text in (*(text for text in grave if text not in lookups), *lookups[self._mended_lookups :]):
            raise Unfaithful(f"torch's exporter says: {text}")


def name_of(function: Any) -> str:
    """Returns the name of a function, a method or a property."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name
