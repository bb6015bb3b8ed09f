"""Makes every write to a module's tensors raise their version counter, and computes their checksums."""

from __future__ import annotations

import copy
from functools import lru_cache
from importlib import import_module
from typing import Any, Sequence, SupportsIndex

import numpy as np

from ...foreign import Tensor, TorchDevice
from ...optional import torch
from ...runtime import torch_gpu
from ...torch_private import DisableTorchFunction, disabled_torch_function

_CHUNK = 1 << 18  # words that are summed at once, so that a checksum needs only 4 MiB
_WORDS = {1: torch.uint8, 2: torch.int16}


class Watched(torch.Tensor):
    """A tensor whose `.data` shares its version, so that torch counts the writes through it too.

    Results of computing with it, its copies and its pickles are ordinary tensors and parameters.
    """

    __torch_function__ = disabled_torch_function

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Tensor:
        """Returns an ordinary parameter, as libraries make a new one with `type(old)(data)`."""
        return torch.nn.Parameter(data, requires_grad)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        torch_gpu.note_write(self)
        torch.Tensor.data.__set__(self, value)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__class__":  # `torch.utils.swap_tensors` is about to put another tensor in its place
            torch_gpu.note_write(self)
        super().__setattr__(name, value)

    def detach(self) -> Tensor:
        return _as_watched(super().detach())

    def __getitem__(self, index: Any) -> Tensor:
        return _as_watched(super().__getitem__(index))

    def _ordinary(self) -> Tensor:
        tensor = super().detach()
        if not isinstance(self, torch.nn.Parameter):
            return tensor.requires_grad_(self.requires_grad)
        parameter = torch.nn.Parameter(tensor, self.requires_grad)
        vars(parameter).update({name: value for name, value in vars(self).items() if name != "_is_param"})
        return parameter

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._ordinary())


ORDINARY_TENSORS = (torch.Tensor, torch.nn.Parameter, Watched)


def _as_watched(tensor: Tensor) -> Tensor:
    if type(tensor) is torch.nn.Parameter:
        tensor._is_param = True  # how torch tells a parameter of another class
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        tensor.__class__ = Watched
    return tensor


def watch(tensor: Tensor) -> None:
    """Turns a tensor into a `Watched` one, in place. That slows torch's own calls with it by some percent."""
    _as_watched(tensor)
    _watch_optimizers()


def count_writes(tensor: Tensor) -> bool:
    """Makes sure that a tensor has a version counter.

    Returns False for a kind of tensor whose writes cannot be seen.
    """
    if type(tensor) not in ORDINARY_TENSORS or tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        return False
    if tensor.is_inference():  # those have no version, so an ordinary tensor takes over the memory
        with torch.inference_mode(False):
            normal = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            try:
                normal.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
                vars(normal).update(vars(tensor))
                normal.__class__ = type(tensor)
                torch.utils.swap_tensors(tensor, normal.requires_grad_(tensor.requires_grad))
            except (AttributeError, RuntimeError):  # torch is older than 2.3, or something else holds the tensor
                return False
    return True


@lru_cache(maxsize=None)
def _watch_optimizers() -> None:
    """Raises the weights' versions after each optimizer's step, as the fused ones do not."""

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if type(weight) is Watched:
                torch_gpu.note_write(weight)

    register = getattr(import_module("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
    if register:  # from torch 2.0 on
        register(after_step)


def version_counter(tensor: Tensor) -> Tensor:
    """Returns a plain tensor with the same version, which is three times as quick to ask. It holds no memory."""
    with torch.inference_mode(False):
        counter = torch.Tensor.detach(tensor)
        if counter.layout == torch.strided and type(counter) is torch.Tensor and not counter.is_nested:
            counter.data = counter.new_empty(0)
    return counter


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    with DisableTorchFunction():  # which makes it four times as quick for `Watched` ones
        return list(map(torch.Tensor.data_ptr, tensors))


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Computes each tensor's checksum on its device. It depends only on the bits, so it is the same everywhere."""
    sums: dict[TorchDevice, list[Tensor]] = {}
    factors, chunk_counts = {}, []
    for tensor in tensors:
        if tensor.device not in factors:
            factors[tensor.device], sums[tensor.device] = _factors().to(tensor.device), []
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.element_size(), torch.int32))
        chunks = words.split(_CHUNK)
        sums[tensor.device] += [(chunk * factors[tensor.device][: len(chunk)]).sum() for chunk in chunks]
        chunk_counts.append(len(chunks))
    on_host = {device: iter(torch.stack(totals).tolist()) for device, totals in sums.items()}
    return [
        hash(tuple(next(on_host[tensor.device]) for _ in range(count))) for tensor, count in zip(tensors, chunk_counts)
    ]


@lru_cache(maxsize=None)
def _factors() -> Tensor:
    """Returns the checksum's factors. They are odd, so that no change of a single word can vanish modulo 2**64."""
    return torch.from_numpy(np.random.RandomState(0).randint(-(2**63), 2**63 - 1, _CHUNK, np.int64) | 1)
