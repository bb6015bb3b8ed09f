"""The guards' kernel agrees with torch on which values pass."""

import math
import threading

from trtsafe.pytorch.compiled.extents import Extent
from trtsafe.pytorch.state.samples import Samples
from trtsafe.runtime import scan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.gpu
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64]))
    lowest, length = 0 if dtype is torch.uint8 else -8, draw(st.sampled_from([1, 7, 64, 4099, 3_000_001]))
    tensor = torch.empty(length + 3, device="cuda").uniform_(lowest, 8).to(dtype)[draw(st.sampled_from([0, 0, 1, 3])) :]
    special = [8, 9, 100, lowest, lowest * 2, *([math.nan, math.inf, -math.inf] if dtype in FLOATS else [])]
    tensor[draw(st.sampled_from([0, -1]) | st.integers(0, length - 1))] = draw(st.sampled_from(special))
    return tensor


extents = st.builds(Extent, st.sampled_from([8, 16, 120]), st.booleans(), st.booleans(), st.booleans())


@settings(max_examples=300)
@given(tensors(), extents, st.integers(0, 40), st.booleans())
def test_values(tensor, extent, others, on_the_side):
    scanner, stream, zeros = scan.scanner_for(0), torch.cuda.current_stream().cuda_stream, torch.zeros(9, device="cuda")
    checks = [(1, Extent().bounds(zeros.dtype))] * others + [(2, extent.bounds(tensor.dtype))]
    given = [zeros] * others + [tensor]
    addresses, counts = [each.data_ptr() for each in given], [each.numel() for each in given]
    scanner.mark(stream)
    scanner.start(
        scan.Scan(checks, scan.SampleTable()), scanner.side_stream if on_the_side else stream, addresses, counts
    )
    assert scanner.first_flag() == (-1 if extent.covers(Extent.of(tensor)) else 2)


def test_the_wait_for_a_scan_leaves_out_what_is_queued_after_it():
    scanner, stream = scan.scanner_for(0), torch.cuda.current_stream()
    tensor, checks = torch.full((9,), math.nan, device="cuda"), [(2, Extent().bounds(torch.float32))]
    torch.cuda._sleep(1)  # a kernel's first launch may wait for the GPU
    scanner.start(scan.Scan(checks, scan.SampleTable()), stream.cuda_stream, [tensor.data_ptr()], [tensor.numel()])
    torch.cuda._sleep(2_000_000_000)
    assert (scanner.first_flag(), stream.query()) == (2, False)
    stream.synchronize()


def test_samples():
    shapes = [((), torch.bool), ((3,), torch.float16), ((1000, 300), torch.float32), ((0,), torch.int64)]
    weights = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in shapes for device in ("cuda", "cpu")]
    for weight in weights:
        samples = Samples(weights)
        assert samples.hold()
        weight.fill_(1)
        assert samples.hold() == (not weight.numel())


def test_a_thread_for_each_request_makes_no_more_scanners():
    samples, scanners = Samples([torch.ones(9, device="cuda")]), set()
    for _ in range(20):
        thread = threading.Thread(target=lambda: samples.hold() and scanners.add(scan.scanner_for(0)))
        thread.start()
        thread.join()
    assert 1 <= len(scanners) <= 2
