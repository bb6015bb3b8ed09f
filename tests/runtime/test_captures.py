"""A capture must pay. The simulated GPU's clock has the costs that a text encoder has on an H100."""

import random

import trtsafe

import numpy as np
import pytest
from simulation import WIDTH, plan

ROWS = range(1, 65)


@pytest.fixture
def gpu(simulated, monkeypatch):
    with simulated() as gpu:
        gpu.context_seconds, gpu.launch_seconds = 0.12, 0.0004
        monkeypatch.setattr("trtsafe.runtime.cuda_graphs._MISSES_PER_SWEEP", 1024)
        yield gpu


def call(gpu, engine, rows, work=0.0006):
    engine(gpu.empty((rows, WIDTH)))
    gpu.drain()
    gpu.seconds += work


def captured(engine):
    return {graph.key[0].shapes[0][0] for graph in engine.open().graphs()}


def test_shapes_that_vary_cost_no_more_than_without_graphs(gpu):
    seconds = {}
    for graphs in (False, True):
        rng, start = random.Random(0), gpu.seconds
        with trtsafe.load(plan(), graphs=graphs) as engine:
            for _ in range(1500):
                call(gpu, engine, rng.choice(ROWS))
        seconds[graphs] = gpu.seconds - start
    assert seconds[True] == pytest.approx(seconds[False])


def test_batches_that_are_sorted_by_length_get_no_graph_for_each_burst(gpu):
    with trtsafe.load(plan()) as engine:
        for rows in (rows for rows in ROWS for _ in range(20)):
            call(gpu, engine, rows)
        assert captured(engine) == {1}


@pytest.mark.parametrize("make", [np.ones, None])
def test_a_program_with_one_shape_gets_its_graph_at_the_second_call(gpu, make):
    with trtsafe.load(plan()) as engine:
        for count in (0, 1):
            engine(make((2, WIDTH), np.float32)) if make else call(gpu, engine, 2)
            assert len(engine.open().graphs()) == count


@pytest.mark.parametrize(("hot", "work"), [([7], 0.0006), ([7], 0.02), ([7, 30], 0.0006)])
def test_a_hot_shape_gets_its_graph_within_a_second(gpu, hot, work):
    with trtsafe.load(plan()) as engine:
        for rows in ROWS:
            call(gpu, engine, rows)
        end = gpu.seconds + 1
        while gpu.seconds < end:
            for rows in hot:
                call(gpu, engine, rows, work)
        assert captured(engine) == set(hot)


def test_a_shape_among_many_earns_its_graph_in_time(gpu):
    rng = random.Random(0)
    with trtsafe.load(plan()) as engine:
        for step in range(4000):
            call(gpu, engine, rng.choice(ROWS) if step % 10 else 7)
        assert captured(engine) == {7}


@pytest.mark.parametrize("has_stray_shape", [False, True])
def test_addresses_get_graphs_at_once_where_every_shape_has_earned_one(gpu, has_stray_shape):
    with trtsafe.load(plan()) as engine:
        pairs = [(gpu.empty((rows, WIDTH)), gpu.empty((rows, WIDTH))) for rows in (7, 30)]
        if has_stray_shape:
            call(gpu, engine, 1)
        for x, out in pairs * 400:
            engine(x, out=out)
            gpu.drain()
        assert captured(engine) == {7, 30}
        assert any(graph.in_place for graph in engine.open().graphs()) != has_stray_shape


def test_recurring_inputs_leave_room_for_a_graph_on_new_results(gpu, monkeypatch):
    monkeypatch.setattr("trtsafe.runtime.cuda_graphs.MOST_GRAPHS", 32)
    with trtsafe.load(plan()) as engine:
        first, second, *inputs = (gpu.empty((7, WIDTH)) for _ in range(40))
        for x, out in [(x, first) for x in inputs[:1] * 8 + inputs[:8] * 8] + [(x, second) for x in inputs[8:]]:
            engine(x, out=out)
            gpu.drain()
        addresses = [graph.key[2] for graph in engine.open().graphs()]
        assert (inputs[0].data_ptr(), first.data_ptr()) in addresses
        assert (second.data_ptr(),) in addresses


@pytest.mark.parametrize("keeps", ["a batch now and then", "each for a random time"])
def test_results_that_the_caller_keeps_cause_no_endless_captures(gpu, monkeypatch, keeps):
    monkeypatch.setattr("trtsafe.runtime.cuda_graphs.MOST_GRAPHS", 32)
    monkeypatch.setattr("trtsafe.runtime.cuda_graphs.MOST_IN_PLACE", 16)
    x, rng, results, kept, start = gpu.empty((7, WIDTH)), random.Random(0), [], [], 0
    with trtsafe.load(plan()) as engine:
        for step in range(1, 6000):
            results.append(engine(x))
            gpu.drain()
            if keeps == "each for a random time" and len(results) > 500:
                del results[rng.randrange(500)]
            elif keeps == "a batch now and then" and step % 20 == 0:
                kept += results if step % 500 == 0 else []
                results.clear()
            start = gpu.seconds if step == 3000 else start
        assert gpu.seconds == start, "only a capture, or a call without a graph, advances the clock"
