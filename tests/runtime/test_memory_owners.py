"""pycuda's allocations are freed by trtsafe or not at all, as their destructor aborts in a forked child."""

import sys

import pytest
from support import ROOT, output_of, script

START = f"""
import trtsafe, os, sys, types
sys.path.append({str(ROOT / "tests/runtime")!r})
import simulation
from pytest import MonkeyPatch
from trtsafe.runtime import driver, memory

class Allocation:
    is_freed = False

    def __int__(self):
        return id(self)

    def free(self):
        self.is_freed = True

    def __del__(self, write=os.write):
        write(1, b"freed " if self.is_freed else b"abort ")

simulation.install(MonkeyPatch(), simulation.Gpu(0))
memory._pycuda = lambda _: (types.SimpleNamespace(mem_alloc=lambda _: Allocation()), None)
buffer = memory.Memory(driver.device(0))
buffer.reserve(1)
"""


def test_a_buffer_that_grows_or_is_dropped_frees_its_allocation(tmp_path):
    assert output_of(script(tmp_path, START + "buffer.reserve(1 << 20)\ndel buffer")) == "freed freed "


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("ending", ["del buffer", "memory.held = buffer; del buffer"], ids=["dropped", "in a global"])
def test_a_forked_child_leaves_the_parents_allocation_alone(tmp_path, ending):
    # A module that native code refers to has its globals cleared one by one at exit, before their destructors run.
    code = f"sys.held = memory\nif os.fork():\n    os._exit(os.wait()[1] != 0)\n{ending}"
    assert output_of(script(tmp_path, START + code)) == ""
