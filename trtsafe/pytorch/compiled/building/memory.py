"""Limits the GPU memory that a build in a subprocess may take beside the program."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from itertools import chain
from typing import Iterator, NamedTuple

from ....builder import subprocesses
from ....foreign import Module
from ....optional import torch
from ....runtime import driver

_FIXED_NEED = 1 << 30  # bytes, for a CUDA context and TensorRT's builder
_COPIES_OF_WEIGHTS = 4  # the module's, the builder's two, and the engine's
_POLL_SECONDS = 0.05


class Share(NamedTuple):
    """The builder's share of a GPU, in bytes."""

    device: int
    budget: int  # what it may take
    floor: int  # it exits at once if less than this is free, whoever took the rest


def share_for(module: Module, device: int, failures: int) -> Share | None:
    """Returns half of the free memory, or None if that is too little. Each earlier failure doubles the need."""
    weights = sum(each.numel() * each.element_size() for each in chain(module.parameters(), module.buffers()))
    need = (_FIXED_NEED + _COPIES_OF_WEIGHTS * weights) << failures
    if free_bytes(device) // 2 < need:
        torch.cuda.empty_cache()
    free = free_bytes(device)
    return Share(device, free // 2, free // 4) if free // 2 >= need else None


def free_bytes(device: int) -> int:
    with driver.device(device):
        return driver.free_and_total_memory()[0]


@contextmanager
def kept_within(share: Share | None) -> Iterator[None]:
    """In the subprocess, limits torch to the budget, and exits as soon as the program needs the memory."""
    if share is None:
        yield
        return
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if free_bytes(share.device) < share.floor:
                subprocesses.exit_now(subprocesses.YIELDED_MEMORY)

    total = torch.cuda.get_device_properties(share.device).total_memory
    torch.cuda.set_per_process_memory_fraction(share.budget / total, share.device)
    threading.Thread(target=watch, daemon=True).start()
    try:
        with torch.cuda.device(share.device):
            yield
    finally:
        done.set()
