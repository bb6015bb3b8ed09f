import gc
from contextlib import contextmanager

from trtsafe.runtime import arrays, copying, cuda_graphs, layout, unsized

import pytest
import simulation


@pytest.fixture
def simulated():
    """Opens a simulated GPU. Limits are small, so that short programs reach them."""

    @contextmanager
    def opened(seed=0, without_wait=None, has_green_contexts=True, **kind):
        gpu = simulation.Gpu(seed, without_wait, has_green_contexts)
        if seed % 3 == 2:  # then captures are not free
            gpu.context_seconds, gpu.launch_seconds = 3, 1
        with pytest.MonkeyPatch.context() as patch:
            simulation.install(patch, gpu, **kind)
            patch.setattr(arrays, "LARGE", 12 * simulation.WIDTH * 4)
            for module in (arrays, copying):
                patch.setattr(module, "HUGE", 32 * simulation.WIDTH * 4)
            patch.setattr(layout, "HOST_BOUND_SECONDS", 9 if seed % 5 == 4 else 0)
            for name, value in {
                "MOST_GRAPHS": 5,
                "MOST_IN_PLACE": 2,
                "_MISSES_PER_SWEEP": 12,
                "_MISSES_PER_RETRY": 3,
            }.items():
                patch.setattr(cuda_graphs, name, value)
            unsized._allocator_class.cache_clear()
            try:
                yield gpu
            finally:
                gc.collect(0)
                unsized._allocator_class.cache_clear()

    return opened
