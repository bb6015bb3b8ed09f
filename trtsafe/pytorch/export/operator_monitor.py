"""A dispatch mode for the check: it catches bad indices, and can add the rounding errors of a lower precision."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Sequence

from ...builder.check.rule import disturb
from ...foreign import DType, Operator, Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...torch_private import DispatchMode, tree_map
from ...trees import tensors_in
from .operators import Derived, draws_random, returns_an_operand, stem_of, written_by

_PRODUCTS = ("convolution", "mm", "addmm", "bmm", "baddbmm")
_RANKINGS = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min")
_NARROW = {torch.float16: 10, torch.bfloat16: 7}  # with the bits of their mantissas
_CHUNK = 1 << 20


class OperatorMonitor(DispatchMode):
    """Sees each operator. `noise` has the bits and gain for `disturb`, which it applies downstream of `inputs`.

    Attributes:
        has_nested: Whether one has made a nested tensor, or asked if it could.
        has_drawn: Whether an operator has drawn random numbers.
        dtypes: The dtypes of all results.
        largest: The bytes of the largest result that is no view.
    """

    def __init__(self, inputs: Sequence[Tensor] = (), noise: tuple[int, float] | None = None) -> None:
        """Adds the noise to the `inputs` at once, in place."""
        super().__init__()
        self.has_drawn, self._noise, self._derived = False, noise, Derived(inputs)
        self.has_nested, self.largest = False, 0
        self.dtypes: set[DType] = set()
        for tensor in inputs:
            self._disturb(tensor)

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        stem, kwargs = stem_of(operator), kwargs or {}
        operands = tensors_in((args, kwargs))
        self.has_drawn |= draws_random(operator, args, kwargs)
        self.has_nested |= stem.startswith("_nested")
        if any(tensor.is_cuda for tensor in operands) and not self.has_nested:
            _try_indices_on_cpu(operator, args, kwargs, operands)
        elif stem in _PRODUCTS and all(tensor.dtype in _NARROW for tensor in operands):  # very slow otherwise
            widened = [arg.float() if torch.is_tensor(arg) else arg for arg in args]
            return self._after(operator, operands, operator(*widened, **kwargs).to(args[0].dtype), [])
        if self._noise and not self._noise[1] and stem in _RANKINGS and args[0].is_floating_point():
            args = (_with_ties_broken(args[0]), *args[1:])
        return self._after(operator, operands, operator(*args, **kwargs), written_by(operator, args, kwargs))

    def _after(self, operator: Operator, operands: list[Tensor], result: object, written: list[Tensor]) -> object:
        """Adds noise to an operator's results and written operands, if they depend on the inputs."""
        made = tensors_in(result)
        self.dtypes.update(tensor.dtype for tensor in made)
        if not (self._noise or self.has_nested or returns_an_operand(operator)):
            self.largest = max((self.largest, *(tensor.numel() * tensor.element_size() for tensor in made)))
        if self._noise:
            fresh = [tensor for tensor in made if not self._derived.any([tensor])]
            if self._derived.follow(stem_of(operator), operands, made):
                aliases = Derived(operands)
                for tensor in (*written, *(tensor for tensor in fresh if not aliases.any([tensor]))):
                    self._disturb(tensor)
        return result

    def _disturb(self, tensor: Tensor) -> None:
        if self._noise and self._noise[1] and tensor.is_floating_point() and tensor.layout == torch.strided:
            bits, gain = self._noise
            bits = min(bits, _NARROW.get(tensor.dtype, 24) - 1)  # a narrow value has been rounded already
            for chunk in tensor.view(-1).split(_CHUNK) if tensor.is_contiguous() else [tensor]:
                disturbed = disturb(chunk.float(), bits, gain).to(chunk.dtype)
                chunk.copy_(torch.where(disturbed.isfinite(), disturbed, chunk))


def _with_ties_broken(values: Tensor) -> Tensor:
    jitter = torch.arange(values.numel(), device=values.device).mul(0.7548777).frac().view(values.shape)
    return values + (jitter * (values.abs().float() * 1e-6 + 1e-30)).nan_to_num(0, 0).to(values.dtype)


def _try_indices_on_cpu(operator: Operator, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> None:
    """Tries an operator's indices on the CPU, where a bad one raises.

    On the GPU it would cause a device-side assert.
    """

    def stand_in(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        is_float = value.is_floating_point()
        return torch.empty(value.shape, dtype=value.dtype) if is_float else value.to("cpu", copy=True)

    takes_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in operands[1:])
    if (takes_indices and "pointwise" not in str(operator.tags)) or stem_of(operator) == "_assert_async":
        cpu_args, cpu_kwargs = tree_map(stand_in, (args, kwargs))
        try:
            with suppress(NotImplementedError):
                operator(*cpu_args, **cpu_kwargs)
        except RuntimeError as error:  # only some mean an index. The GPU will raise any other itself
            if not takes_indices or "out of" in str(error):
                raise
