"""Streams, threads, the user's own graphs, and `map`."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import trtsafe

import numpy as np
import pytest
import zoo
from test_calls import assert_right, each_kind, rows

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def test_an_input_that_torchs_stream_is_still_writing():
    engine, x = zoo.load("static"), torch.zeros(1, 64, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 15):
            torch.cuda._sleep(5_000_000)
            assert_right(engine(x.fill_(step)), np.full((1, 64), step))


def test_calls_on_several_streams_do_not_share_buffers_at_once():
    engine, streams, done = zoo.load("dynamic"), [torch.cuda.Stream() for _ in range(3)], []
    for step in range(90):
        with torch.cuda.stream(streams[step % 3]):
            x = torch.randn(4096 * 64 + 1, device="cuda")[1:].view(4096, 64)  # unaligned, so it is staged
            torch.cuda._sleep(100_000 * (step % 5))
            done.append((engine(x), x))
    torch.cuda.synchronize()
    for y, x in done:
        assert_right(y, x)


@pytest.mark.parametrize("name", ["dynamic", "unshared"])
def test_threads_as_in_a_web_server(name, monkeypatch):
    monkeypatch.setattr("trtsafe.runtime.cuda_graphs.now", float)  # captures then seem free, so each shape has one
    engine = zoo.load(name)

    def serve(worker):
        with torch.cuda.stream(torch.cuda.Stream() if worker % 4 == 1 else None):
            for step in range(200):
                x = np.random.default_rng([worker, step]).standard_normal((1 + step % 8, 64), np.float32)
                y = engine(torch.tensor(x).cuda() if worker % 2 else x)
                torch.cuda.synchronize()  # fails if it meets a graph capture
                assert_right(y, x)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    assert engine.open().graphs() or name == "unshared"


@pytest.mark.parametrize("name", ["static", "profiles", "unshared"])
@pytest.mark.parametrize("warm", [True, False])
def test_a_call_inside_the_users_own_graph(name, warm):
    engine, x, graph = zoo.load(name), torch.zeros(1, 64, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(12 * warm):
        engine(x)
    with torch.cuda.graph(graph):
        y = engine(x * 2) + 0
    for _ in range(6):
        other = torch.randn(1 if name == "static" else 20, 64, device="cuda")
        assert_right(engine(other), other)
        x.normal_()
        graph.replay()
        assert_right(y, x * 2)


@each_kind
def test_map_keeps_the_order_through_changing_shapes(make):
    batches = [rows(count) for count in (1, 9000, 3, 3, 20000, 1, 3, 3, 3, 3, 3, 3)]
    results = list(zoo.load("dynamic").map(map(make, batches), ahead=True))
    assert len(results) == len(batches)
    for y, x in zip(results, batches):
        assert_right(y, x)


def test_map_takes_an_endless_source_that_reuses_its_buffer():
    engine, buffer, taken = zoo.load("negate"), np.zeros(1 << 20, np.float32), itertools.count(1)

    def source():
        while True:
            buffer[:] = next(taken)
            yield buffer

    for step, y in zip(range(1, 40), engine.map(source(), ahead=True)):
        assert (y == -step).all()
        assert buffer[0] <= step + 2


def test_map_delivers_the_results_before_a_bad_batch():
    engine, a = zoo.load("pair"), np.float32([5, 7])
    results = engine.map([(a, a), {"a": a, "b": 2 * a}, (a,)])
    assert [next(results)["gap"].tolist() for _ in range(2)] == [[0, 0], [-5, -7]]
    with pytest.raises(trtsafe.InputError, match="'b' is missing"):
        next(results)


def test_map_on_an_engine_that_is_closed_midway():
    engine = zoo.load("static")
    results = engine.map(itertools.repeat(rows()), ahead=True)
    next(results)
    engine.close()
    with pytest.raises(trtsafe.EngineError, match="closed"):
        next(results)


def test_a_thread_that_synchronizes_beside_10_000_calls_of_changing_shapes(monkeypatch):
    monkeypatch.setattr("trtsafe.runtime.cuda_graphs.now", float)  # captures then seem free, so there are many
    engine, stop, tensor = zoo.load("dynamic"), threading.Event(), torch.randn(300, 64, device="cuda")
    array, captured = tensor.cpu().numpy(), set()

    def synchronize():
        while not stop.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(synchronize)
        try:
            for step in range(10_000):
                count = step // 40 + 1
                y = engine(array[:count] if step // 20 % 2 else tensor[:count])
                if step % 20 == 19:
                    assert_right(y, array[:count])
                    captured.update(graph.key for graph in engine.open().graphs())
        finally:
            stop.set()
        waiting.result()
    assert len(captured) > 64


def test_map_overlaps_gpu_tensors_from_a_source_that_reuses_its_buffer(monkeypatch):
    monkeypatch.setattr("trtsafe.runtime.layout.HOST_BOUND_SECONDS", 0)
    engine, buffer = zoo.load("negate"), torch.zeros(1 << 16, device="cuda")
    results = list(engine.map((torch.cuda._sleep(100_000) or buffer.fill_(step) for step in range(200)), ahead=True))
    assert [set(y.unique().tolist()) for y in results] == [{-step} for step in range(200)]
    assert len(engine.open()) > 1


def test_large_results_are_the_callers_also_after_close():
    with zoo.load("negate") as engine:
        pinned = torch.ones(1 << 21).pin_memory().numpy()
        results = [engine(pinned * step) for step in range(5)] + [engine(pinned)]
    assert [set(np.unique(y)) for y in results] == [{0}, {-1}, {-2}, {-3}, {-4}, {-1}]


def test_out_cannot_spoil_a_gradient():
    engine, x, out = zoo.load("static"), torch.ones(1, 64).cuda(), torch.ones(1, 16).cuda()
    for _ in range(8):
        loss = (out * torch.ones_like(out, requires_grad=True)).sum()
        engine(x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
