"""The runner on a simulated GPU: random programs, and then each promise by itself."""

import ast
import gc
import io
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import trtsafe
from trtsafe import runtime
from trtsafe.runtime import cuda_graphs, driver, inputs, memory
from trtsafe.runtime.repeated_call import RepeatedCall

import numpy as np
import pytest
import torch
from simulation import WIDTH, expected, plan

KINDS = [{}, {}, {}, {}, {"unsized": True}, {"aliased": True}, {"has_loop": True}]


class Program:
    """Does what programs do with one engine, at random, and checks every result."""

    def __init__(self, gpu, engine, seed):
        self.gpu, self.engine, self.rng = gpu, engine, random.Random(seed)
        self.streams, self.kept = [0, gpu.new_stream(), gpu.new_stream()], []
        self.sizes = self.rng.sample([1, 2, 3, 5, 9, 13, 30, 64], self.rng.randint(1, 6))
        self.has_general_calls, self.repeated_call = self.rng.random() < 0.3, None

    def values(self):
        return np.full((self.rng.choice(self.sizes), WIDTH), self.rng.randrange(1000), np.float32)

    def tensor(self, values):
        return self.gpu.write(self.gpu.empty(values.shape), values)

    def array(self):
        x = self.values()
        out = np.empty_like(x) if self.rng.random() < 0.2 else None
        self.kept.append(
            (self.engine(x=x, out=out) if self.rng.random() < 0.3 else self.engine(x, out=out), expected(x))
        )
        self.gpu.compare(*self.kept[-1])

    def gpu_tensor(self):
        values = self.values()
        x = self.tensor(values)
        out = self.rng.choice([None, None, None, x, self.gpu.empty(values.shape)])
        self.gpu.expect(self.engine({"x": x}, out=out), expected(values))

    def repeated(self):
        values = self.values()
        x = self.tensor(values)
        outputs = self.repeated_call and self.repeated_call.launch([x])
        self.gpu.expect(outputs[0] if outputs else self.engine(x), expected(values))
        if not outputs and self.rng.random() < 0.5:
            self.repeated_call = RepeatedCall.like(self.engine.open(), [x], is_guarded=False)
        if self.repeated_call:
            self.repeated_call.preallocate()

    def mixed(self):
        values = self.values()
        if self.has_general_calls:
            self.gpu.compare(self.engine(self.tensor(values), out=np.empty_like(values)), expected(values))

    def map(self):
        on_gpu, batches = self.rng.random() < 0.5, [self.values() for _ in range(self.rng.randrange(12))]

        def source():
            buffers = {}
            for values in batches:
                buffer = buffers.setdefault(values.shape, self.gpu.empty(values.shape) if on_gpu else values.copy())
                self.gpu.write(buffer, values) if on_gpu else np.copyto(buffer, values)
                yield buffer

        for y, values in zip(self.engine.map(source(), ahead=True), batches[: self.rng.choice([99, 99, 2])]):
            self.gpu.expect(y, expected(values)) if on_gpu else self.kept.append((y, expected(values)))
            if self.rng.random() < 0.1:
                self.array()

    def another_stream(self):
        self.gpu.local.stream = self.rng.choice(self.streams)

    def borrowed_stream(self):
        before, self.gpu.local.stream = self.gpu.current_stream(), self.gpu.new_stream()
        self.gpu_tensor()
        self.gpu.cuStreamDestroy_v2(self.gpu.local.stream)
        self.gpu.local.stream = before

    def own_graph(self):
        before, stream, values = self.gpu.current_stream(), self.streams[1], self.values()
        if self.gpu.kind:  # no graph can hold these engines
            return
        self.gpu.local.stream = stream
        x = self.tensor(values)
        driver.begin_capture(stream)
        try:
            y = self.engine(x)
        finally:
            graph = driver.end_capture(stream)
        driver.call("cuGraphLaunch", graph, stream)
        self.gpu.expect(y, expected(values))
        self.gpu.local.stream = before

    def in_another_context(self):
        before, values, self.gpu.local.rival = self.gpu.current_stream(), self.values(), self.gpu.new_stream()
        self.gpu.local.stream = self.rng.choice([before, self.gpu.local.rival])
        if self.has_general_calls:
            self.gpu.expect(self.engine(self.tensor(values)), expected(values))
        self.gpu.local.stream, self.gpu.local.rival = before, None

    def refused(self):
        with pytest.raises(trtsafe.InputError):
            self.engine(np.ones((65, WIDTH), np.float32))

    def interrupted(self):
        self.gpu.interrupt_in = self.rng.randrange(4)
        with suppress(KeyboardInterrupt):
            self.engine(self.rng.choice([np.array, self.tensor])(self.values()))
        self.gpu.interrupt_in = None

    def run(self, steps, alone=True):
        actions = [self.array] * 4 + [self.gpu_tensor] * 8 + [self.map, self.mixed, self.refused, self.borrowed_stream]
        actions += [self.another_stream, self.repeated] * 3 + (
            [self.interrupted, self.own_graph, self.in_another_context] if alone else []
        )
        for _ in range(steps):
            self.rng.choice(actions)()

    def verify(self):
        self.gpu.drain()
        for pair in self.kept:
            self.gpu.compare(*pair)
        self.kept.clear()


def random_program(simulated, seed, without_wait=None):
    rng = random.Random(seed)
    with simulated(seed, without_wait, **rng.choice(KINDS)) as gpu:
        old = rng.random() < 0.25 and not gpu.kind
        with trtsafe.load(plan(old), lanes=rng.choice([1, 3, 8]), graphs=rng.random() < 0.9) as engine:
            program = Program(gpu, engine, seed)
            program.run(80)
            gpu.drain() if engine.open().loaded.recorded else None  # the caller's own graphs end with the engine
        program.verify()
        return gpu


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_programs_get_right_results_and_leak_nothing(simulated, first):
    for seed in range(first, first + 30):
        gpu = random_program(simulated, seed)
        assert gpu.faults == [], seed
        assert (gpu.blocks, gpu.events) == ({}, {}), seed


def waits_in_the_source():
    waiting = {"synchronize", "begin", "settle", "_wait"}
    for path in Path(runtime.__file__).parent.glob("*.py"):
        functions = (it for it in ast.walk(ast.parse(path.read_text())) if isinstance(it, ast.FunctionDef))
        for function in (it for it in functions if it.name not in waiting):
            for call in (it for it in ast.walk(function) if isinstance(it, ast.Call)):
                named = (
                    isinstance(call.args[0], ast.Constant) and "Synchronize" in str(call.args[0].value)
                    if call.args
                    else False
                )
                if named or getattr(call.func, "attr", "") in waiting:
                    yield (f"trtsafe.runtime.{path.stem}", call.lineno), f"{path.stem}.{function.name}"


# Only a real GPU has other libraries' arrays, and the clocks that these wait for.
NOT_SIMULATED = {"general.view_device_array", "general._download", "timing._measure", "lane.layer_times"}
FOR_TOKENS = next(place for place, name in waits_in_the_source() if name == "lane.read_at_mark")


@pytest.mark.parametrize(
    "place",
    [
        pytest.param(place, id=f"{name}:{place[1]}")
        for place, name in sorted(set(waits_in_the_source()))
        if name not in NOT_SIMULATED and place != FOR_TOKENS
    ],
)
def test_every_wait_is_needed_and_missed(simulated, place):
    def fails(seed):
        try:
            return random_program(simulated, seed, place).faults
        except (AssertionError, trtsafe.EngineError):
            return True

    assert any(map(fails, range(300)))


@pytest.mark.parametrize("without_wait", [None, FOR_TOKENS])
def test_int64_tokens_that_their_stream_is_still_writing(simulated, without_wait):
    with simulated(without_wait=without_wait, tokens=True) as gpu, trtsafe.load(plan()) as engine:
        gpu.eagerness, first = 0, gpu.empty((3, WIDTH), torch.int32).zero_()
        engine(first)
        for step in range(-9, 9):
            tokens, values = gpu.empty(first.shape, torch.int64), torch.arange(3 * WIDTH).view(3, -1) * step
            gpu.queue(0, partial(tokens.copy_, values))
            gpu.expect(engine(tokens), expected(values))
        gpu.drain()
        assert gpu.faults == []
        gpu.queue(0, partial(tokens.fill_, 2**31))
        with (
            nullcontext() if without_wait else pytest.raises(trtsafe.InputError, match="2147483648, which does not fit")
        ):
            engine(tokens)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_tokens_of_new_shapes_need_no_conversion_by_torch(simulated, monkeypatch, seed, dtype):
    with simulated(seed, tokens=True) as gpu, trtsafe.load(plan()) as engine:
        gpu.context_seconds = 1e9  # so that no shape gets a graph
        engine(gpu.empty((1, WIDTH), torch.int32).zero_())
        with pytest.raises(trtsafe.InputError, match=r"has shape \(65, 64\)"):
            engine(gpu.empty((65, WIDTH), dtype))
        monkeypatch.delattr(inputs, "as_tensor")
        for rows in random.Random(seed).choices(range(1, 65), k=40):
            tokens, values = gpu.empty((rows, WIDTH), dtype), torch.arange(rows * WIDTH).view(rows, -1) - rows
            gpu.queue(0, partial(tokens.copy_, values))
            gpu.expect(engine(tokens), expected(values))
            gpu.drain()
        assert gpu.faults == []


@pytest.mark.parametrize("seed", range(6))
def test_threads_beside_one_that_waits_for_the_whole_device(simulated, seed):
    interval, stop = sys.getswitchinterval(), threading.Event()
    with simulated(seed, has_green_contexts=seed > 0) as gpu, trtsafe.load(plan(seed == 5), lanes=4) as engine:
        programs = [Program(gpu, engine, seed * 10 + index) for index in range(6)]

        def synchronize():
            while not stop.wait(0.0005):
                gpu.library.cuCtxSynchronize()

        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(7) as threads:
                threads.submit(synchronize)
                try:
                    list(threads.map(lambda program: program.run(60, alone=False), programs))
                finally:
                    stop.set()
        finally:
            sys.setswitchinterval(interval)
        for program in programs:
            program.verify()
        assert gpu.faults == []
        assert len(engine.open()) <= (1 if seed == 5 else 4)
        assert bool(gpu.launches) == (seed > 0), "graphs need shelter, or no other thread"


def test_closing_under_other_threads(simulated):
    with simulated() as gpu:
        engine = trtsafe.load(plan())
        programs = [Program(gpu, engine, seed) for seed in range(4)]

        def work(program):
            with pytest.raises(trtsafe.EngineError, match="closed"):
                program.run(10**6, alone=False)

        with ThreadPoolExecutor(4) as threads:
            futures = [threads.submit(work, program) for program in programs]
            while gpu.launches < 50 and not any(future.done() for future in futures):
                threading.Event().wait(0.001)
            engine.close()
            for future in futures:
                future.result()
        for program in programs:
            program.verify()
        del futures, future
        gc.collect()
        assert (gpu.faults, gpu.blocks) == ([], {})


X = np.ones((1, WIDTH), np.float32)


def test_a_lone_caller_pays_for_one_lane(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine:
        program = Program(gpu, engine, 0)
        for _ in range(30):
            program.array(), program.another_stream(), program.gpu_tensor()
        assert len(engine.open()) == 1


@pytest.mark.parametrize(("free", "lanes"), [(1 << 40, 3), (1 << 30, 1)])
def test_threads_with_their_own_streams_overlap_while_memory_allows(simulated, free, lanes):
    with simulated() as gpu, trtsafe.load(plan(), graphs=False) as engine:
        gpu.eagerness, gpu.free_memory = 0, free

        together, interval = threading.Barrier(3), sys.getswitchinterval()

        def work(_):
            gpu.local.stream = gpu.new_stream()
            together.wait()
            for _ in range(200):
                engine(gpu.empty(X.shape))
            together.wait()

        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(work, range(3)))
        finally:
            sys.setswitchinterval(interval)
        assert len(engine.open()) == lanes


def test_a_thread_does_not_add_another_threads_unused_lane_to_its_own(simulated):
    """A thread's first call returns its new lane unused, and takes it again once the inputs are checked."""
    with simulated() as gpu, trtsafe.load(plan(), graphs=False) as engine, ThreadPoolExecutor(1) as other:
        gpu.eagerness, gpu.local.stream, pool = 0, gpu.new_stream(), engine.open()
        engine(gpu.empty(X.shape))
        stream = gpu.new_stream()
        other.submit(lambda: pool.give(pool.take(stream))).result()
        engine(gpu.empty(X.shape))
        other.submit(lambda: pool.give(pool.take(stream))).result()
        assert len(pool) == 2


def test_map_lags_a_camera_by_one_frame_and_runs_ahead_of_a_list(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine:
        gpu.eagerness, read = 0, []

        def source(wait):
            for number in range(40):
                wait()
                read.append(number)
                yield X * number

        assert max(read[-1] - number for number, _ in enumerate(engine.map(source(gpu.drain), ahead=True))) <= 1
        assert max(read[-1] - number for number, _ in enumerate(engine.map(source(int), ahead=True))) == 6
        for _ in range(3):
            engine.open().abandon(engine.open().take(), KeyboardInterrupt())
        assert max(read[-1] - number for number, _ in enumerate(engine.map(source(int), ahead=True))) == 6


def test_large_results_are_lent_up_to_a_cap_and_outlive_the_engine(simulated, monkeypatch):
    large = np.ones((64, WIDTH), np.float32)
    monkeypatch.setattr(memory, "MOST_LENT", 3 * large.nbytes)
    with simulated() as gpu:
        with trtsafe.load(plan()) as engine:
            results = [engine(large * number) for number in range(5)]
            assert [it.ctypes.data in gpu.blocks for it in results] == [True] * 3 + [False] * 2
            address, part = results[0].ctypes.data, results[0][:1]
            del results[0]
            assert engine(large).ctypes.data != address, "a view keeps it"
            del part
            assert engine(large).ctypes.data == address
        assert [it[0, 0] for it in results] == [3, 5, 7, 9]
        del results
        assert (gpu.blocks, gpu.faults) == ({}, [])


def test_out_makes_autograd_refuse_what_it_had_saved(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine:
        x, out, weight = gpu.empty(X.shape), gpu.empty(X.shape), torch.ones(WIDTH, requires_grad=True)
        for given in (x, x, x, X):
            loss = (out * weight).sum()
            engine(given, out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_a_map_that_is_collected_within_another_call(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine:
        gpu.eagerness = 0
        maps = [engine.map(itertools.repeat(X, 99))]
        next(maps[0])
        gpu.library.cuGraphLaunch, launch = lambda *it: maps.clear() or launch(*it), gpu.library.cuGraphLaunch
        for lane in engine.open().lanes():
            lane._launch = gpu.library.cuGraphLaunch
        for number in range(9):
            gpu.compare(engine(X * number), expected(X * number))
        assert (maps, gpu.faults) == ([], [])


def test_a_lane_that_ctrl_c_loses_is_replaced(simulated):
    with simulated(), trtsafe.load(plan(), lanes=1) as engine:
        engine.open().take()
        assert engine(X)[0, 0] == 3


def test_a_failed_run_or_no_memory_leaves_the_engine_usable(simulated):
    with simulated() as gpu, trtsafe.load(plan()) as engine:
        engine(X)
        engine.open().loaded.engine.failing = True
        with pytest.raises(trtsafe.EngineError, match="failed to run"):
            engine(X)
        engine.open().loaded.engine.failing, gpu.free_memory = False, 999
        with pytest.raises(trtsafe.EngineError, match="Out of GPU memory"):
            engine(X.repeat(64, 0))
        gpu.free_memory = 1 << 40
        assert (engine(X)[0, 0], engine(X.repeat(64, 0))[-1, 0], gpu.faults) == (3, 3, [])


def test_benchmark_with_threads_and_layers(simulated):
    with simulated(), trtsafe.load(plan()) as engine:
        report = trtsafe.benchmark(engine, seconds=0.02, warm_up=0, threads=3, layers=1)
    (figures,) = report.as_dict()["results"]
    assert (figures["threaded"]["threads"], figures["threaded"]["throughput"] > 0) == (3, True)
    assert figures["layers"] == [{"name": "add", "ms": 0.3, "share": pytest.approx(0.75)}]
    assert "3 threads with NumPy" in str(report)
    assert "75% add" in str(report)


def test_the_thread_that_a_progress_bar_leaves_does_not_turn_graphs_off(simulated, monkeypatch):
    from tqdm import tqdm

    tqdm(file=io.StringIO()).close()
    assert tqdm.monitor.is_alive()
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread(), tqdm.monitor])
    with simulated(has_green_contexts=False) as gpu, trtsafe.load(plan()) as engine:
        for _ in range(50):
            engine(np.ones((2, WIDTH), np.float32))
        assert gpu.launches


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_same_memory_as_int64_and_as_int32_and_a_driver_that_cannot_narrow(simulated, is_refused):
    with simulated(tokens=True) as gpu, trtsafe.load(plan()) as engine:
        gpu.eagerness, wide = 0, gpu.empty((3, WIDTH), torch.int64)
        cuda_graphs._MISSES_PER_SWEEP = 1000  # the fixture puts it back
        if is_refused:  # what torch then allocates is not the simulation's, so it has to be read at once
            gpu.eagerness, gpu.library.cuLaunchKernel = 1, lambda *_: 1
        halves = wide.view(torch.int32).view(-1, WIDTH)[:3]
        for step, tokens in enumerate([halves, *[wide] * 30, *[halves, wide] * 5]):
            wide.copy_(torch.arange(3 * WIDTH).view(3, -1) * step)
            gpu.expect(engine(tokens), expected(tokens))
            gpu.drain()
        in_place = [key for lane in engine.open()._idle for key in lane.graphs if key[2] and key[2][0] < 0]
        assert (gpu.faults, bool(in_place)) == ([], not is_refused)
