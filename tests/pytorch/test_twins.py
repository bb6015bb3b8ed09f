"""Random sequences of changes and calls, on a model and on its compiled twin."""

import copy

import trtsafe

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from twins import DEVICE, Scaled, assert_agree, compiled, mlp, reloaded

pytestmark = pytest.mark.gpu_if_any


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop, self.last = Scaled(), nn.BatchNorm1d(64), nn.Dropout(0.3), mlp()
        self.config, self.calls, self.length = {"counts": False, "notes": False}, 0, None

    def forward(self, x, mask=None, flip=False):
        self.length = x.shape[0]
        y = self.last(self.drop(self.norm(self.first(x))))
        if self.config["counts"]:
            self.calls += 1
        if self.config["notes"]:
            self.note = y.mean(0)
        y = y * (1 + self.calls / 8) * (1 if mask is None else mask)
        return {"y": -y if flip else y, "columns": y[:, :8], "x": x}


def shift(module, given, result):
    return result + 1


def toggle_hook(module, number):
    part = module.get_submodule(["", "first", "last.1"][number])
    if part._forward_hooks:
        part._forward_hooks.clear()
    else:
        part.register_forward_hook(shift if number else lambda *_: None)


def random_state(module, number):
    torch.manual_seed(number)
    module.load_state_dict(Model().state_dict())


CHANGES = {
    "in place": lambda module, number: module.last[0].weight.detach().mul_(1 + number / 50),
    "data": lambda module, number: module.first.net[2].bias.data.fill_(number),
    "uncounted": lambda module, number: torch.from_dlpack(module.last[2].weight.detach()).mul_(1 + number / 50),
    "state": random_state,
    "attribute": lambda module, number: setattr(module.first, "scale", 1 + number / 50),
    "counts": lambda module, number: module.config.update(counts=number == 1),
    "notes": lambda module, number: module.config.update(notes=number == 1),
    "layer": lambda module, number: module.last.__setitem__(1, [nn.ReLU, nn.Tanh, nn.Identity][number]()),
    "hook": toggle_hook,
    "mode": lambda module, number: module.train(number == 1),
    "gradient": lambda module, number: module.last.requires_grad_(number == 1),
    "away and back": lambda module, number: module.cpu().double().float().to(DEVICE),
}
change = st.tuples(st.sampled_from([*CHANGES, "copy", "save"]), st.integers(0, 2))
arguments = st.fixed_dictionaries(
    {"size": st.sampled_from([4, 4, 4, 6]), "masked": st.booleans(), "flip": st.booleans()}
)
plain = st.just({"size": 4, "masked": False, "flip": False})
values = st.fixed_dictionaries(
    {"scale": st.sampled_from([1, 1, 0, 1e-3, 30, 1e6]), "transposed": st.booleans(), "writes": st.booleans()}
)
calls = st.tuples(
    plain | arguments, values, st.sampled_from([1, 5, 9]), st.sampled_from(["plain", "no_grad", "inference"])
)
MODES = {"plain": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def call(module, seed, size, masked, flip, scale, transposed, writes):
    torch.manual_seed(seed)
    x = (torch.randn(64, size, device=DEVICE).t() if transposed else torch.randn(size, 64, device=DEVICE)) * scale
    result = module(x, **({"mask": x > 0} if masked else {}), flip=flip)
    if writes:
        result["columns"].detach().mul_(3)
        result["x"].add_(1)
    result.update(given=x, strides=[tensor.stride() for tensor in result.values()])
    return result, module.calls, module.length, getattr(module, "note", x).detach(), dict(module.named_buffers())


@pytest.mark.usefixtures("no_speed_test")
def test_they_always_agree():
    engine_calls = []

    @settings(max_examples=8 if trtsafe.has_gpu() else 30, suppress_health_check=list(HealthCheck))
    @given(st.booleans(), st.lists(st.tuples(change, calls), min_size=4, max_size=10))
    def agree(with_examples, steps):
        torch.manual_seed(0)
        model = Model()
        examples = {"x": torch.randn(4, 64, device=DEVICE), "flip": False}
        fast = compiled(model, examples if with_examples else None)
        for seed, ((name, number), (how, which, count, mode)) in enumerate(steps):
            if name in CHANGES:
                for module in (model, fast):
                    CHANGES[name](module, number)
            elif not fast._forward_hooks and not getattr(fast, "note", torch.zeros(())).requires_grad:
                fast = copy.deepcopy(fast) if name == "copy" else reloaded(fast)
            with MODES[mode]():
                for index in range(count):
                    assert_agree(*(call(module, seed * 10 + index, **how, **which) for module in (fast, model)), 1e-4)
        engine_calls.append(trtsafe.report(fast).engine_calls)

    agree()
    assert sum(map(bool, engine_calls)) > len(engine_calls) / 2
