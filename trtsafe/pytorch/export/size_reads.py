"""Collects the sizes that a trace freezes: each size, or value computed from sizes, that reaches Python.

To the tracer a size is a tensor, so these can be further outputs. The graph is valid wherever they keep their values.
"""

from __future__ import annotations

import threading
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence

from ...foreign import Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...torch_private import DisableTorchFunction
from ...trees import tensors_in
from .corrections import name_of
from .operators import FROM_LISTS, Derived

_READ_VALUES = {
    *("__array__", "__bool__", "__complex__", "__contains__", "__float__", "__format__", "__index__", "__int__"),
    *("__repr__", "allclose", "equal", "is_nonzero", "item", "numpy", "tolist"),
}
_READ_ALL_SIZES = {"nbytes", "storage_offset", "stride"}
_GIVE_SIZES = {"nelement", "numel", "shape", "size"}
# The count of their results is frozen. Each has the index of its `dim`, if it takes one.
_COUNT_SLICES = {"__iter__": None, "__len__": None, "unbind": 1, "chunk": 2, "split": 2, "tensor_split": 2}
_CONVERTED = "Converting a tensor to a"  # how the tracer's warning begins


class SizeReads(torch.overrides.TorchFunctionMode):
    """Watches one trace.

    Attributes:
        tensors: What was read, as it was then. Those that come from the inputs' values are left to `frozen.py`.
    """

    def __init__(self, warnings: Sequence[str]) -> None:
        """Takes the list to which this thread's warnings are added."""
        super().__init__()
        self.tensors: list[Tensor] = []
        self._warnings, self._derived = warnings, Derived()

    @contextmanager
    def over(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        self.tensors, self._derived = [], Derived(inputs)
        with self._seeing_hashes(), self:
            yield

    @contextmanager
    def _seeing_hashes(self) -> Iterator[None]:
        """Records hashed sizes. In a trace, a size is never found in a dict or a set, and no mode sees the lookup."""
        thread, own_hash = threading.get_ident(), torch.Tensor.__hash__

        def noted_hash(tensor: Tensor) -> int:
            with DisableTorchFunction():
                if threading.get_ident() == thread and not tensor.dim() and tensor.dtype is torch.int64:
                    self.note([tensor])
            return own_hash(tensor)

        torch.Tensor.__hash__ = noted_hash
        try:
            yield
        finally:
            torch.Tensor.__hash__ = own_hash

    def note(self, tensors: Sequence[Tensor]) -> None:
        self.tensors += [tensor.clone() for tensor in tensors if not self._derived.any([tensor])]

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs, log = name_of(function), kwargs or {}, len(self._warnings)
        operands = tensors_in((args, kwargs))
        self.note(_read_by(name, args, kwargs, operands))
        result = function(*args, **kwargs)
        is_known = name in _READ_VALUES or name in _COUNT_SLICES
        if not is_known and any(text.startswith(_CONVERTED) for text in self._warnings[log:]):
            self.note([tensor for tensor in operands if not tensor.dim()])  # as an argument that is to be a float
        if name not in _GIVE_SIZES:
            self._derived.follow(name, operands, operands[:1] if name == "__setitem__" else tensors_in(result))
        return result


def _read_by(name: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> list[Tensor]:
    if name in _READ_VALUES or name == "tensor":
        return operands
    if name in FROM_LISTS:
        return tensors_in([value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple))])
    if not (operands and operands[0].dim()):
        return []
    if name in _READ_ALL_SIZES:
        return tensors_in(operands[0].shape)
    if name in _COUNT_SLICES:
        size = operands[0].size(_dim_of(args, kwargs, _COUNT_SLICES[name], 0))
        if name != "chunk":
            return tensors_in(size)
        chunks = args[1] if args[1:] else kwargs["chunks"]
        is_uneven = size % chunks != 0  # only then does their count depend on the size
        return tensors_in([size * is_uneven, chunks])
    if name == "squeeze":
        dims = _dim_of(args, kwargs, 1, range(operands[0].dim()))
        return tensors_in([operands[0].size(dim) == 1 for dim in ([dims] if isinstance(dims, int) else dims)])
    return []


def _dim_of(args: Args, kwargs: Kwargs, position: int | None, default: object) -> Any:
    return args[position] if position and len(args) > position else kwargs.get("dim", kwargs.get("axis", default))
