"""The very next call sees a write to the weights that torch does not count."""

import os
import threading

import trtsafe

import pytest
import torch
from twins import DEVICE, assert_agree, compiled, mlp, rows, served, settle, warmed_up

pytestmark = [pytest.mark.usefixtures("no_speed_test"), pytest.mark.gpu_if_any]


def moving_average(weights, others):
    torch._foreach_lerp_(weights, others, 0.3)


def broadcast(weights, others):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()

    def rank(number, tensors):
        group = torch.distributed.ProcessGroupGloo(store, number, 2)
        for tensor in tensors:
            group.broadcast(tensor.data, 0).wait()

    sender = threading.Thread(target=rank, args=(0, others))
    sender.start()
    rank(1, weights)
    sender.join()


def borrowed_memory(weights, others):
    torch.from_dlpack(weights[-1]).copy_(others[-1])


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=["fp32", "fp16"])
@pytest.mark.parametrize("write", [moving_average, broadcast, borrowed_memory])
def test_a_write(write, options):
    model, x, others = mlp(), rows(), list(mlp().to(DEVICE).requires_grad_(False).parameters())
    fast = compiled(model, **options)
    settle(fast, model, x, calls=24)
    for module in (fast, model):
        write(list(module.parameters()), others)
    settle(fast, model, x)


def test_weights_that_are_tied_to_those_of_another_model():
    model, x = mlp(), rows()
    fast = compiled(model)
    for ours, theirs in zip(fast.parameters(), model.parameters()):
        ours.data = theirs.data
    settle(fast, model, x)
    model[0].weight.mul_(2)
    settle(fast, model, x)


def test_a_write_beside_a_change_that_leads_back_to_an_earlier_state():
    model, x = mlp(), rows()
    fast = compiled(model)
    settle(fast, model, x)
    for label in range(3):
        fast.label = label
        fast(x)
    del fast.label
    for module in (fast, model):
        torch.from_dlpack(module[0].weight).mul_(2)
    settle(fast, model, x)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_shared_memory_that_another_process_writes():
    model, other, x = mlp(), mlp(), torch.randn(4, 64)
    fast = trtsafe.compile(model, [x], optimization_level=0, progress=False).share_memory()
    settle(fast, model.requires_grad_(False), x)
    if not (child := os.fork()):
        fast.load_state_dict(other.state_dict())
        os._exit(0)
    os.waitpid(child, 0)
    assert_agree(fast(x), other.requires_grad_(False)(x))


@pytest.mark.child
def test_a_write_to_one_value_during_the_first_build(gate):
    model, x = mlp(), rows()
    fast = compiled(model)
    for _ in range(3):
        fast(x)
    assert type(fast[0].weight) is torch.nn.Parameter  # which torch computes with faster
    for module in (fast, model):
        module[0].weight.data[1, 1] += 100
    gate.open()
    assert trtsafe.wait(fast)
    assert not trtsafe.engines(fast)
    settle(warmed_up(fast, x), model, x)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=["fp32", "fp16"])
def test_the_replay_of_a_cuda_graph_that_is_still_queued(options):
    model, x, graph = mlp(), rows(), torch.cuda.CUDAGraph()
    fast = compiled(model, **options)
    with torch.cuda.graph(graph):
        torch.cuda._sleep(50_000_000)
        for module in (fast, model):
            module[2].weight.mul_(2)
    settle(fast, model, x, calls=24)
    graph.replay()
    with served(fast, 0):
        assert_agree(fast(x), model(x))
