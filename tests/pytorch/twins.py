"""Helpers for holding a compiled module against its model."""

import io
from contextlib import contextmanager

import trtsafe
from trtsafe import trees

import torch
from torch import nn

DEVICE = "cuda" if trtsafe.has_gpu() else "cpu"


def rows(*shape):
    return torch.randn(shape or (4, 64), device=DEVICE)


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


def compiled(model, examples=None, **options):
    """Also puts the model where, and in the mode in which, its twin is."""
    model.eval().to(DEVICE).requires_grad_(False)
    return trtsafe.compile(model, examples, **{"optimization_level": 0, "progress": False, **options})


def assert_agree(got, expected, tolerance=2e-3):
    (our_tree, ours), (their_tree, theirs) = trees.flatten(got), trees.flatten(expected)
    assert (type(got), trees.constants(our_tree)) == (type(expected), trees.constants(their_tree))
    assert [name for name, _ in ours] == [name for name, _ in theirs]
    for (name, our), (_, their) in zip(ours, theirs):
        assert (our.dtype, our.shape, our.device) == (their.dtype, their.shape, their.device), name
        assert our.requires_grad == their.requires_grad, name
        assert (our.double() - their.double()).norm() <= tolerance * their.double().norm(), name


@contextmanager
def served(fast, by_engines=1.0):
    """Asserts which share of the calls within the engines serve: at least that, or with 0 none."""
    before = trtsafe.report(fast)
    yield
    after = trtsafe.report(fast)
    engine_calls, torch_calls = after.engine_calls - before.engine_calls, after.torch_calls - before.torch_calls
    assert engine_calls + torch_calls, after
    assert engine_calls >= by_engines * (engine_calls + torch_calls) if by_engines else not engine_calls, after


def settle(fast, model, *args, calls=12, tolerance=2e-3, **kwargs):
    """Makes one call again and again. All must be right, and an engine must serve the last."""
    for _ in range(calls):
        assert_agree(fast(*args, **kwargs), model(*args, **kwargs), tolerance)
    with served(fast):
        assert_agree(fast(*args, **kwargs), model(*args, **kwargs), tolerance)


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = mlp(), 1.0

    def forward(self, x):
        return self.net(x) * self.scale


def in_range(x):
    """A branch on values, which keeps the module that calls it from becoming one engine."""
    return x / 255 if x.abs().max() > 100 else x


def warmed_up(fast, *args):
    """Makes the calls that begin a build, and waits for that."""
    for _ in range(3):
        fast(*args)
    assert trtsafe.wait(fast)
    return fast


def states(fast):
    """Lists those of the whole model's call signatures."""
    return [each["state"] for each in trtsafe.report(fast).as_dict()["signatures"] if not each["module"]]


def fallback_calls(fast, code):
    """Counts the calls that torch has run for one reason."""
    found = (each for each in trtsafe.report(fast).as_dict()["fallbacks"] if each["reason"] == code)
    return sum(count for each in found for count in each["calls"].values())
