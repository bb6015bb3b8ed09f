"""The parts of torch's CUDA API that the runner uses. The public functions build objects, which is too slow here."""

from __future__ import annotations

from ..foreign import Tensor, TorchDevice
from ..optional import torch
from ..torch_private import current_stream as current_stream
from ..torch_private import is_capturing as is_capturing

empty, empty_like = torch.empty, torch.empty_like


def device(index: int) -> TorchDevice:
    return torch.device("cuda", index)


def _write_nothing(tensor: Tensor) -> None:
    tensor.detach().unsqueeze(0)[:0].zero_()


_increment_version = getattr(torch.autograd.graph, "increment_version", _write_nothing)


def note_write(tensor: Tensor) -> None:
    """Raises a tensor's version. Autograd then refuses a gradient that needs the old values, as after `out=`."""
    if not tensor.is_inference():
        _increment_version(tensor)
