"""Checks the result of a model that runs in parts, while running it only once, eagerly.

Each float tensor that an engine would have changed gets a shadow tensor with the value that it would have had. The
model's operators are repeated on the shadows. Its Python code, hooks and side effects see only the real values.
"""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence
from weakref import ref

from ...foreign import Operator, Tensor
from ...kinds import Args, Kwargs
from ...torch_private import DispatchMode, tree_map
from ...trees import tensors_in
from ..export.operators import draws_random, written_by


class Shadows(DispatchMode):
    """Repeats each operator on the shadows. `compare` tells what is wrong with a shadow beside its real tensor.

    Attributes:
        fault: The first such finding.
    """

    def __init__(self, compare: Callable[[Tensor, Tensor], str | None]) -> None:
        super().__init__()
        self.fault: str | None = None
        self._compare = compare
        self._shadows: dict[int, tuple[object, Tensor]] = {}

    def of(self, value: Any) -> Any:
        """Returns the shadow of a tensor, or the tensor itself if it has none."""
        return self._shadows.get(id(value), (None, value))[1]

    def attach(self, tensors: Sequence[Tensor], shadows: Sequence[Tensor]) -> None:
        for tensor, shadow in zip(tensors, shadows):
            if tensor.is_floating_point() and (shadow.shape, shadow.dtype) == (tensor.shape, tensor.dtype):
                forget = partial(self._shadows.pop, id(tensor))
                self._shadows[id(tensor)] = ref(tensor, forget), shadow

    def check(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not self.fault and self.of(tensor) is not tensor:
                self.fault = self._compare(self.of(tensor), tensor)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def close(self) -> None:
        self._shadows.clear()

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        operands, kwargs = tensors_in((args, kwargs)), kwargs or {}
        if all(self.of(tensor) is tensor for tensor in operands):
            return operator(*args, **kwargs)
        written = written_by(operator, args, kwargs)
        unshadowed = [tensor for tensor in written if self.of(tensor) is tensor]
        self.attach(unshadowed, [tensor.clone() for tensor in unshadowed])
        shadow_args, shadow_kwargs = tree_map(self.of, (args, kwargs))
        result = operator(*args, **kwargs)
        made = tensors_in(result)
        floats = [tensor for tensor in made if tensor.is_floating_point()]
        is_random = draws_random(operator, args, kwargs)
        if is_random or not made or len(floats) < len(made):
            self.check(operands)  # shadows follow the real argmax or threshold, so its inputs are compared here
        if floats and not is_random and all(tensor.is_floating_point() for tensor in written):
            try:
                self.attach(made, tensors_in(operator(*shadow_args, **shadow_kwargs)))
            except RuntimeError as error:
                self.fault = self.fault or f"makes {operator} fail: {error}"
        return result
