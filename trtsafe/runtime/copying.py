"""Large copies on the host, which one thread makes more slowly than the GPU reads them."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Iterator

import numpy as np

from ..foreign import Array

HELPER_THREADS = "trtsafe-copy"
HUGE = 12 << 20  # bytes, from which one thread's copy takes longer than waking several
_PARTS = 8
_helpers = ThreadPoolExecutor(min(_PARTS, os.cpu_count() or 1), HELPER_THREADS)


def copy_in_parts(target: Array, source: Array) -> Iterator[tuple[int, int]]:
    """Yields each byte range once it is copied."""
    is_plain = source.dtype == target.dtype and source.flags.c_contiguous and target.flags.c_contiguous
    if source.nbytes < HUGE or not is_plain:
        target[...] = source
        yield 0, target.nbytes
        return
    to, origin = target.reshape(-1).view(np.uint8), source.reshape(-1).view(np.uint8)
    step = -(-to.size // _PARTS // 4096) * 4096
    parts = [slice(start, start + step) for start in range(0, to.size, step)]
    jobs: dict[int, Future[None]] = {}
    try:
        with suppress(RuntimeError):  # the helpers end with the main thread, which this one may outlive
            for index, part in enumerate(parts[1:], 1):
                jobs[index] = _helpers.submit(np.copyto, to[part], origin[part])
        for index, part in enumerate(parts):
            jobs[index].result() if index in jobs else np.copyto(to[part], origin[part])
            yield part.start, to[part].size
    finally:
        wait(jobs.values())  # after an interrupt too: the block may be freed next
