"""A repeated call launches only what an ordinary call would have run the same way."""

from concurrent.futures import ThreadPoolExecutor

import trtsafe
from trtsafe.runtime import driver
from trtsafe.runtime.repeated_call import RepeatedCall

import pytest
import torch
from simulation import WIDTH, expected, plan

SHAPE = (3, WIDTH)


@pytest.fixture
def prepared(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine:
        x = gpu.empty(SHAPE).fill_(2)
        engine(x)
        call = RepeatedCall.like(engine.open(), [x], is_guarded=False)
        call.preallocate()
        yield gpu, engine, call, x
        gpu.drain()
        assert gpu.faults == []


def test_each_preallocation_allows_one_launch_with_results_of_its_own(prepared):
    gpu, _, call, x = prepared
    inputs, results = [gpu.empty(SHAPE).fill_(step) for step in range(20)], []
    for each in inputs:
        call.preallocate()
        results += call.launch([each])
    assert call.launch([x]) is None
    gpu.drain()
    assert [result.tolist() for result in results] == [expected(each).tolist() for each in inputs]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:2],
        lambda x: x.view(SHAPE[::-1]),
        lambda x: x.view(torch.int32),
        lambda x: x.t().contiguous().t(),
        lambda x: x[:1].expand(SHAPE),
        torch.Tensor._neg_view,
        torch.nn.Parameter,
        torch.Tensor.numpy,
    ],
)
def test_another_kind_of_tensor_gets_no_results(prepared, change):
    _, _, call, x = prepared
    assert call.launch([change(x)]) is None


@pytest.mark.parametrize("change", [lambda x: x[:2], lambda x: x.half(), lambda x: x[:1].expand(SHAPE)])
def test_a_tensor_with_less_memory_is_not_launched(prepared, change):
    gpu, _, call, x = prepared
    gpu.drain()
    gpu.eagerness = 0
    call.launch([change(x)])
    assert not any(gpu.streams.values())
    call.preallocate()
    call.launch([x])
    assert any(gpu.streams.values())


def test_results_from_another_stream_or_inference_mode_are_not_returned(prepared):
    gpu, _, call, x = prepared
    gpu.local.stream = gpu.new_stream()
    assert call.launch([x]) is None
    call.preallocate()
    with torch.inference_mode():
        assert call.launch([x]) is None
        call.preallocate()
        assert call.launch([x])[0].is_inference()


def test_nothing_is_launched_into_a_capture_or_from_another_context(prepared):
    gpu, _, call, x = prepared
    stream = gpu.local.stream = gpu.new_stream()
    call.preallocate()
    driver.begin_capture(stream)
    assert (call.launch([x]), gpu.captures[stream]) == (None, [])
    driver.end_capture(stream)
    call.preallocate()
    gpu.local.rival = stream
    assert call.launch([x]) is None
    gpu.local.rival = None


def test_a_thread_in_another_context_is_refused_while_a_second_thread_launches(prepared):
    gpu, engine, _, x = prepared
    get_context, interleaved = gpu.library.cuCtxGetCurrentWithGil, []

    def get_context_and_switch_threads(result):
        code = get_context(result)
        if getattr(gpu.local, "rival", None):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(call.preallocate).result()
                interleaved.extend(thread.submit(call.launch, [x]).result())
        return code

    gpu.library.cuCtxGetCurrentWithGil = get_context_and_switch_threads
    call = RepeatedCall.like(engine.open(), [x], is_guarded=False)
    call.preallocate()
    gpu.local.rival = gpu.new_stream()
    outputs, gpu.local.rival = call.launch([x]), None
    assert (outputs, len(interleaved)) == (None, 1)


def test_an_unloaded_engine_is_not_launched(prepared):
    _, engine, call, x = prepared
    engine.unload()
    with pytest.raises(trtsafe.EngineError, match="closed"):
        call.launch([x])


def test_int64_is_narrowed_only_if_the_caller_checks_its_values(simulated):
    with simulated(tokens=True) as gpu, trtsafe.load(plan()) as engine:
        tokens = gpu.empty(SHAPE, torch.int64).fill_(7)
        assert RepeatedCall.like(engine.open(), [tokens], is_guarded=False) is None
        call = RepeatedCall.like(engine.open(), [tokens], is_guarded=True)
        call.preallocate()
        (result,) = call.launch([tokens])
        gpu.drain()
        assert result.tolist() == expected(tokens).tolist()
