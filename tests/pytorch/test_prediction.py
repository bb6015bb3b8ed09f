"""After many like calls, an engine is launched before the call is checked. Whatever comes next must still be right."""

from concurrent.futures import ThreadPoolExecutor

import trtsafe
from trtsafe.pytorch.compiled.prediction import REPEATS_FOR_A_PREDICTION
from trtsafe.runtime.repeated_call import RepeatedCall

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from twins import assert_agree, compiled, mlp, rows, served

pytestmark = pytest.mark.gpu
TOLERANCE = 0.01


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.table = mlp(), nn.Embedding(9, 64)

    def forward(self, x, ids, scale=2):
        return self.net(x) * scale + self.table(ids)


@pytest.fixture
def launches(monkeypatch):
    """The outputs of each predicted launch."""
    found, launch = [], RepeatedCall.launch

    def recorded(self, tensors):
        outputs = launch(self, tensors)
        found.extend(outputs or ())
        return outputs

    monkeypatch.setattr(RepeatedCall, "launch", recorded)
    return found


def new_arguments():
    return rows(), torch.randint(9, (4,), device="cuda")


def under(context):
    def call(module, x, ids):
        with context():
            return module(x, ids)

    return call


def with_flops(module, x, ids):
    with FlopCounterMode(display=False) as counter:
        return module(x, ids), counter.get_total_flops()


def on_another_stream(module, x, ids):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = module(x, ids)
    stream.synchronize()
    return result


def in_a_cuda_graph(module, x, ids):
    graph, later = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        result = module(later, ids)
    later.copy_(x)
    graph.replay()
    return result.clone()


def with_a_write_that_torch_does_not_count(module, x, ids):
    weight = torch.from_dlpack(module.table.weight.detach())
    weight.neg_()
    result = module(x, ids)
    weight.neg_()
    return result


OTHER_CALLS = [
    lambda module, x, ids: module(x[:2], ids[:2]),
    lambda module, x, ids: module(x.t().contiguous().t(), ids),
    lambda module, x, ids: module(x._neg_view(), ids),
    lambda module, x, ids: module(x * 1e6, ids),
    lambda module, x, ids: module(x, ids.int()),
    lambda module, x, ids: module(x, ids, 3),
    lambda module, x, ids: module(ids=ids, x=x),
    lambda module, x, ids: module(x.clone().requires_grad_(), ids),
    lambda module, x, ids: torch.vmap(module)(x, ids),
    under(torch.inference_mode),
    under(lambda: torch.autocast("cuda")),
    with_flops,
    on_another_stream,
    in_a_cuda_graph,
    with_a_write_that_torch_does_not_count,
]


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_each_other_call_that_follows_is_right(launches, precision):
    model = Model()
    fast = compiled(model, new_arguments(), precision=precision)
    for call in OTHER_CALLS:
        for _ in range(2 * REPEATS_FOR_A_PREDICTION):
            arguments = new_arguments()
            result = fast(*arguments)
            assert_agree(result, model(*arguments), TOLERANCE)
        assert result is launches[-1]
        arguments = new_arguments()
        expected = call(model, *arguments)
        assert_agree(call(fast, *arguments), expected, TOLERANCE)
    assert not fast(*arguments).is_inference()


def test_threads_on_their_own_streams_keep_their_own_results(launches):
    model = Model()
    fast = compiled(model, new_arguments(), precision="fp16")

    def work(shares_a_stream):
        with torch.cuda.stream(None if shares_a_stream else torch.cuda.Stream()):
            given = [new_arguments() for _ in range(200)]
            for result, arguments in zip([fast(*arguments) for arguments in given], given):
                assert_agree(result, model(*arguments), TOLERANCE)

    with served(fast, 0.9), ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [True, True, False, False]))
    assert launches


def test_an_engine_that_is_unloaded_meanwhile_loads_again(launches):
    model, arguments = Model(), new_arguments()
    fast = compiled(model, arguments)
    for _ in range(2):
        with served(fast):
            results = [fast(*arguments) for _ in range(2 * REPEATS_FOR_A_PREDICTION)]
        assert results[-1] is launches[-1]
        assert_agree(results, [model(*arguments)] * len(results))
        trtsafe.engines(fast)[""].unload()
