"""TensorRT-RTX's kernels and graphs, on the simulated GPU, which follows NVIDIA's documentation of them."""

from contextlib import ExitStack
from types import SimpleNamespace

import trtsafe
from trtsafe.builder.check.runners import serving_variants
from trtsafe.builder.config import BuildConfig
from trtsafe.builder.plan import precision
from trtsafe.runtime import cache, driver, tensorrt

import numpy as np
import pytest
import simulation
from simulation import WIDTH, plan

X = np.ones((2, WIDTH), np.float32)


class RuntimeCache:
    def __init__(self, gpu):
        self.gpu, self.kernels = gpu, set()

    def serialize(self):
        return " ".join([self.gpu.driver_version, *sorted(self.kernels)]).encode()

    def deserialize(self, blob):
        version, *kernels = blob.decode().split()
        self.kernels = set(kernels) if version == self.gpu.driver_version else set()
        return bool(self.kernels)


class Config:
    def __init__(self, gpu):
        self.create_runtime_cache = lambda: RuntimeCache(gpu)

    def set_runtime_cache(self, runtime_cache):
        self.cache = runtime_cache

    def set_execution_context_allocation_strategy(self, strategy):
        self.allocation = strategy


class Context(simulation.Context):
    """Compiles fallback kernels when it is made, and unless told not to, kernels for each shape."""

    def __init__(self, engine, config):
        super().__init__(engine)
        self.config = config
        self.compile("fallback")

    def compile(self, kernel):
        if kernel not in self.config.cache.kernels:
            self.config.cache.kernels.add(kernel)
            self.gpu.compiled.append(kernel)

    def is_stream_capturable(self, stream):
        return self.gpu.is_capturable

    def execute_async_v3(self, stream):
        if stream in self.gpu.captures and not self.gpu.is_capturable:
            self.gpu.faults.append("a context that allocates was captured")
        if stream in self.gpu.captures and stream == self.gpu.current_stream():
            assert not hasattr(self.config, "cuda_graph_strategy"), "a graph of its own within the caller's"
        self.gpu.strategies.append(self.config.dynamic_shapes_kernel_specialization_strategy)
        if self.gpu.strategies[-1] != "none":
            self.compile(f"rows{self.rows}")
        return super().execute_async_v3(stream)


@pytest.fixture
def gpu(simulated, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTSAFE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_software", lambda: "simulated")
    with simulated() as gpu:
        vars(gpu).update(compiled=[], strategies=[], driver_version="580", is_capturable=True)
        vars(tensorrt.bindings()).update(
            __name__="tensorrt_rtx",
            BuilderFlag=SimpleNamespace(),
            CudaGraphStrategy=SimpleNamespace(WHOLE_GRAPH_CAPTURE=1),
            DynamicShapesKernelSpecializationStrategy=SimpleNamespace(LAZY="lazy", EAGER="eager", NONE="none"),
        )
        driver.device(0).capability = (8, 9)
        monkeypatch.setattr(simulation.Engine, "create_runtime_config", lambda _: Config(gpu), raising=False)
        monkeypatch.setattr(simulation.Engine, "create_execution_context", lambda *given: Context(*given))
        yield gpu
        assert gpu.faults == []


def compiled_by_a_start(gpu, **options):
    gpu.compiled.clear()
    with trtsafe.load(plan(), **options) as engine:
        np.testing.assert_array_equal(engine(X), 2 * X + 1)
    return gpu.compiled[:]


def test_a_warm_start_compiles_nothing(gpu):
    assert [compiled_by_a_start(gpu) for _ in range(2)] == [["fallback", "rows2"], []]


def test_the_first_kernels_are_saved_before_the_engine_is_closed(gpu):
    with trtsafe.load(plan()) as serving:
        serving(X)
        assert compiled_by_a_start(gpu) == ["rows2"]


@pytest.mark.parametrize("fault", ["stale", "damaged"])
def test_kernels_that_cannot_be_used_are_made_anew(gpu, tmp_path, fault):
    compiled_by_a_start(gpu)
    (entry,) = tmp_path.glob("engines/*.kernels")
    if fault == "stale":
        gpu.driver_version = "590"
    else:
        entry.write_bytes(entry.read_bytes()[:-3])
    assert [compiled_by_a_start(gpu) for _ in range(2)] == [["fallback", "rows2"], []]


def test_without_the_cache_no_kernels_are_read_or_written(gpu, tmp_path):
    compiled_by_a_start(gpu, cache=False)
    assert list(tmp_path.glob("engines/*")) == []
    compiled_by_a_start(gpu)
    assert compiled_by_a_start(gpu, cache=False) == ["fallback", "rows2"]


def test_the_check_runs_both_sets_of_kernels_and_timing_the_final_ones(gpu):
    with trtsafe.load(plan()) as engine, ExitStack() as stack:
        for variant in (engine, *serving_variants(engine, stack)):
            variant(X)
        assert gpu.strategies == ["lazy", "eager", "none"]
        trtsafe.benchmark(engine, seconds=0.001, warm_up=0)
        assert set(gpu.strategies[3:]) == {"eager"}


@pytest.mark.parametrize("is_capturable", [True, False])
def test_a_context_is_captured_only_if_it_can_be(gpu, is_capturable):
    gpu.is_capturable = is_capturable
    with trtsafe.load(plan()) as engine:
        engine.open().loaded.use_graphs = True  # as with fixed shapes
        for _ in range(6):
            np.testing.assert_array_equal(engine(X), 2 * X + 1)
        assert bool(engine.open().graphs()) == is_capturable


def test_within_the_callers_graph_it_takes_the_final_kernels_or_refuses(gpu):
    with trtsafe.load(plan()) as engine:
        gpu.local.stream = gpu.new_stream()
        gpu.captures[gpu.local.stream] = []
        engine(gpu.empty((2, WIDTH)))
        assert set(gpu.strategies) == {"eager"}
        gpu.is_capturable = False
        with pytest.raises(trtsafe.EngineError, match="cannot run this engine within a CUDA graph"):
            engine(gpu.empty((3, WIDTH)))
        gpu.captures.clear()


def test_a_gpu_before_turing_is_named_as_the_cause(gpu):
    driver.device(0).capability = (6, 1)
    with pytest.raises(trtsafe.EngineError, match="TensorRT-RTX needs a GPU from Turing on"):
        trtsafe.load(plan())
    with pytest.raises(trtsafe.BuildError, match="TensorRT-RTX needs a GPU from Turing on"):
        precision._check_machine(BuildConfig(), False, driver.device(0))


def test_a_portable_plan_is_refused_on_a_jetson():
    orin = SimpleNamespace(name="Orin", capability=(8, 7))
    precision._check_machine(BuildConfig(), False, orin)
    with pytest.raises(trtsafe.BuildError, match="JetPack has no hardware compatibility"):
        precision._check_machine(BuildConfig(portable=True), False, orin)
