"""What only a GPU shows: memory, streams, and whether an engine pays."""

import copy

import trtsafe

import pytest
import torch
from torch import nn
from twins import assert_agree, compiled, mlp, rows, served, settle

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def large():
    """256 MiB of weights, which the exporter transposes."""
    return nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(2048, 2048), nn.LayerNorm(2048))))


@pytest.mark.parametrize("with_examples", [True, False])
def test_a_build_makes_no_further_copy_of_the_weights(with_examples, no_speed_test):
    model, x = large().eval().cuda(), rows(1, 4, 2048)
    model(x)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    settle(compiled(model, [x] if with_examples else None, precision="fp16"), model, x, calls=3, tolerance=0.02)
    growth = (torch.cuda.max_memory_allocated() - before) / MIB
    print(f"torch's peak, in MiB beyond the model's: {growth:.0f}")
    assert 256 <= growth < 256 + 32


@pytest.mark.alone
@pytest.mark.parametrize("fallback", [True, False])
def test_moving_to_the_cpu_frees_the_engines_and_moving_back_needs_no_build(builds, fallback):
    def used():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return (total - free) / MIB

    model, x = large(), rows(1, 4, 2048)
    fast = compiled(model, [x], fallback=fallback)
    settle(fast, model, x, calls=3)
    before = used()
    fast.to("cpu")
    print(f"MiB freed: {before - used():.0f}")
    assert before - used() > 250 * (1 + fallback)
    if fallback:
        assert_agree(fast(x.cpu()), copy.deepcopy(model).cpu()(x.cpu()))
    settle(fast.cuda(), model, x, calls=0)
    assert len(builds) == 1


def test_a_module_on_the_cpu_builds_only_from_examples(builds):
    model, x = mlp().requires_grad_(False), torch.randn(4, 64)
    fast = trtsafe.compile(model)
    for _ in range(10):
        fast(x)
    assert (builds, "It runs on the CPU" in str(trtsafe.report(fast))) == ([], True)
    settle(trtsafe.compile(model, [x], optimization_level=0), model, x, calls=0)


def test_within_the_users_own_cuda_graph_a_later_change_shows():
    model, x, graph = mlp(), rows(), torch.cuda.CUDAGraph()
    fast = compiled(model, [x])
    with torch.cuda.graph(graph):
        y = fast(x)
    for module in (model, fast):
        module[0].weight.mul_(2)
    graph.replay()
    assert_agree(y, model(x))


def test_on_a_stream_of_the_users_and_with_a_default_device():
    model, x = mlp(), rows()
    fast, stream = compiled(model, [x]), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.device("cuda"):
        settle(fast, model, x)


def test_a_token_that_the_engine_cannot_take_goes_to_torch():
    class Model(nn.Linear):
        def forward(self, x, count):
            return super().forward(x) * count.float().log()

    model, x, huge = Model(64, 64), rows(), torch.tensor([1 << 40], device="cuda")
    fast = compiled(model, [x, huge // (1 << 38)])
    assert_agree(fast(x, huge), model(x, huge))


def test_a_recurrent_layer_and_a_deep_stack_pay():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[0]

    model, x = Model(*(mlp() for _ in range(8)), nn.GRU(64, 64)), rows(2, 4, 64)
    fast = compiled(model)
    for _ in range(3):
        fast(x)
    with served(fast):
        assert_agree(fast(x), model(x))
    assert list(trtsafe.engines(fast)) == [""]
