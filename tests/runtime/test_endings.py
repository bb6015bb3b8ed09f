"""A lane comes back however its call ends, and no one waits for a result or a lane for good."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import trtsafe

import numpy as np
import pytest
import simulation
from interrupts import answers, at_each_step
from simulation import WIDTH, expected, plan
from support import ROOT, output_of, script

X = np.ones((2, WIDTH), np.float32)


@pytest.mark.parametrize("foreign", [False, True], ids=["our plan", "another tool's TensorRT 8 plan"])
@pytest.mark.parametrize("kind", ["arrays", "tensors", "new shapes"])
def test_ctrl_c_at_any_step_of_a_call_with_one_lane(simulated, kind, foreign):
    with simulated() as gpu, trtsafe.load(plan(foreign), lanes=1) as engine:
        x, kept = gpu.empty(X.shape) if kind == "tensors" else X, []

        def work():
            return engine(np.ones((len(kept) % 60 + 3, WIDTH), np.float32) if kind == "new shapes" else x)

        for interrupt in at_each_step(work, stride=3 if kind == "new shapes" else 1):
            kept.append(interrupt)
            assert answers(lambda: [gpu.compare(engine(X * 3), expected(X * 3)) for _ in range(3)])
            for _ in range(9):
                engine(x)
        assert (len(kept) > 20, gpu.faults, len(engine.open())) == (True, [], 1)


def test_ctrl_c_at_any_step_of_map(simulated):
    with simulated() as gpu, trtsafe.load(plan(), lanes=3) as engine:
        kept = []
        for interrupt in at_each_step(lambda: list(engine.map([X] * 3))):
            kept.append(interrupt)
            assert answers(lambda: [gpu.compare(y, expected(X)) for y in engine.map([X] * 4)])
            assert not any(lane.is_promised for lane in engine.open().lanes())
        assert (len(kept) > 200, gpu.faults) == (True, [])
        assert answers(engine.close)


def test_map_over_requests_whose_sender_waits_for_each_answer(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine, ThreadPoolExecutor(1) as threads:
        gpu.eagerness, requests, replies = 0, queue.Queue(), queue.Queue()
        threads.submit(lambda: [replies.put(y) for y in engine.map(iter(requests.get, []))])
        try:
            for number in range(5):
                requests.put([X * number])
                np.testing.assert_array_equal(replies.get(timeout=20), expected(X * number))
        finally:
            requests.put([])


def test_a_call_from_an_exit_function_that_was_registered_first(tmp_path):
    program = """
        import atexit
        atexit.register(lambda: print(engine(x)[0, 0]))
        import trtsafe, numpy, pytest, simulation
        simulation.install(pytest.MonkeyPatch(), simulation.Gpu(1))
        engine, x = trtsafe.load(simulation.plan()), numpy.ones((2, 64), "float32")
        engine(x)
    """
    process = script(tmp_path, f"import sys; sys.path.append({str(ROOT / 'tests/runtime')!r})\nif True:{program}")
    assert (output_of(process), process.stderr) == ("3.0\n", "")


def test_two_threads_that_ask_for_the_sole_context(simulated):
    with simulated(), trtsafe.load(plan()) as engine, ThreadPoolExecutor(2) as threads:
        pool, together, take = engine.open(), threading.Barrier(2), type(engine.open()).take
        for lane in [pool.take(), pool.take()]:
            pool.give(lane)

        def slowly(*arguments):
            """Lets the other thread take its lane too, if it can get that far."""
            lane = take(pool, *arguments)
            with pytest.raises(threading.BrokenBarrierError):
                together.wait(0.2)
            return lane

        pool.take = slowly
        first, second = (future.result(20) for future in [threads.submit(pool.sole_context) for _ in range(2)])
        assert (first is second, len(pool)) == (True, 1)


def test_an_output_allocator_is_attached_once(simulated, monkeypatch):
    attached, real = [], simulation.Context.set_output_allocator
    monkeypatch.setattr(simulation.Context, "set_output_allocator", lambda *each: attached.append(0) or real(*each))
    with simulated(unsized=True) as gpu, trtsafe.load(plan()) as engine:
        for number in range(9):
            gpu.compare(engine(X * number), expected(X * number))
        assert (len(attached), gpu.faults) == (1, [])


@pytest.mark.parametrize("is_mended", [True, False])
def test_with_two_gpus_torch_leaves_the_others_context_current(simulated, is_mended):
    with simulated() as gpu:
        gpu.count = 2
        if not is_mended:
            gpu.library.cuCtxSetCurrent = lambda _: 0
        with trtsafe.load(plan()) as engine:
            x = gpu.write(gpu.empty(X.shape), X)
            for y in [engine(x) for _ in range(9)] + list(engine.map([x] * 9)):
                gpu.expect(y, expected(X))
            gpu.drain()
        assert set(gpu.faults) == (set() if is_mended else {"another GPU's context was current"})
