"""Results keep the model's form, and the guards see ordinary changes."""

import random

import trtsafe

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from models import Function
from torch import nn
from twins import DEVICE, Scaled, assert_agree, compiled, in_range, mlp, reloaded, rows, served, settle

pytestmark = [pytest.mark.usefixtures("no_speed_test"), pytest.mark.gpu_if_any]


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))


def strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]


def assert_same_form(fast, model, *given):
    """Writes to each result in turn. That has to show in the same others, inputs and weights."""
    seen = []
    for module in (fast, model):
        inputs = [tensor.clone() for tensor in given]
        results = module(*inputs)
        tensors = [*results, *inputs]
        for number, result in enumerate(results):
            result[(0,) * result.ndim] += 10 + number
        form = [(strides(one), [one is other for other in tensors]) for one in results]
        seen.append((form, [tensor.clone() for tensor in (*tensors, *module.parameters())]))
    assert seen[0][0] == seen[1][0]
    assert_agree(seen[0][1], seen[1][1])


RESULTS = {
    "itself": lambda x, y: y,
    "a slice": lambda x, y: y[:, :2],
    "a row": lambda x, y: y[1],
    "transposed": lambda x, y: y.t(),
    "expanded": lambda x, y: y[:1].expand(3, 64),
    "a copy": lambda x, y: y * 2,
    "a column of a copy": lambda x, y: (y + 1)[:, 5],
    "the input": lambda x, y: x,
    "a view of the input": lambda x, y: x[1:, ::2],
}


def test_results_share_memory_as_the_models_do():
    @settings(max_examples=6 if trtsafe.has_gpu() else 25, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from(sorted(RESULTS)), min_size=1, max_size=4))
    def check(names):
        def forward(x, net):
            y = net(x)
            return y + 0, *(RESULTS[name](x, y) for name in names)

        model = Function(forward, mlp())
        fast = compiled(model, [rows()])
        for x in (rows(), rows(64, 4).t()):
            fast(x.clone())
            with served(fast):
                assert_same_form(fast, model, x)

    check()


class Views(Scaled):
    def forward(self, x):
        y = self.net(x)
        return y, y, x, y[:, :2], (y + 1).t()


def test_results_without_a_fallback():
    model = Views()
    fast = compiled(model, [rows()], shapes={"*": ((1,), (4,), (8,))}, fallback=False)
    for module in (fast, reloaded(fast)):
        ours, theirs = module(x := rows()), model(x)
        for results in (ours, theirs):
            results[3].mul_(640)
        assert_agree(ours, theirs)
        assert list(map(strides, ours)) == list(map(strides, theirs))
        results = module(x := rows(7, 64))
        assert_agree(results, model(x))
        assert (results[0] is results[1], results[2] is x) == (True, True)


def test_a_result_that_is_a_weight_or_a_view_of_one():
    model, x = Function(lambda x, net: (net(x), net[0].bias, net[2].weight[:2]), mlp()), rows()
    fast = compiled(model, [x])
    with served(fast):
        assert_same_form(fast, model, x)


def test_one_tensor_for_two_arguments_does_not_tell_which_of_them_is_returned():
    model, x, y = Function(lambda x, y, net: (net(x), y), mlp()), rows(), rows()
    fast = compiled(model, [x, y], shapes={"*": ((1,), (4,), (8,))})
    x, y = x[:2].clone(), y[:2].clone()
    for _ in range(3):
        fast(x, x)
    settle(fast, model, x, y, calls=1)
    assert fast(x, y)[1] is y


def test_strides_follow_those_of_the_input_and_of_the_weights():
    model, x = convolutions(), rows(2, 3, 16, 16)
    fast, last = compiled(model), {"memory_format": torch.channels_last}
    for image in (x.contiguous(**last), x):
        settle(fast, model, image)
        assert fast(image).stride() == model(image).stride()
    settle(fast.to(**last), model.to(**last), x, calls=1)
    assert (fast(x).stride(), len(trtsafe.engines(fast))) == (model(x).stride(), 1)


def test_a_part_that_returns_one_tensor_twice_to_a_parent_that_adds_to_it():
    class Twice(Scaled):
        def forward(self, x):
            y = self.net(x)
            return y, (y,)

    def forward(x, block):
        sample, skipped = block(in_range(x))
        sample += 1
        return sample * skipped[0]

    model = Function(forward, Twice())
    settle(compiled(model), model, rows())


def test_a_unet_with_a_t2i_adapter():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=32, **blocks
    )
    fast = compiled(model, parts=["down_blocks.1"])
    given, added = (rows(2, 4, 8, 8), torch.tensor(500), rows(2, 7, 32)), [rows(2, 32, 8, 8), rows(2, 32, 4, 4)]
    for _ in range(8):
        got, expected = (
            unet(*given, down_intrablock_additional_residuals=[each.clone() for each in added]).sample
            for unet in (fast, model)
        )
        assert_agree(got, expected)
    assert trtsafe.report(fast).engine_calls


@pytest.mark.parametrize("how", ["in parts", "only its encoder"])
def test_a_part_does_not_hide_the_hidden_states_that_its_model_collects(how):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=99, use_cache=False, **sizes))
    fast, ids = compiled(model, parts="encoder"), torch.randint(99, (2, 8), device=DEVICE)
    if how == "only its encoder":
        fast = trtsafe.pytorch.state.copies.copy_of(model)
        fast.encoder = compiled(fast.encoder)
    for _ in range(9):
        assert_agree(*(each(ids, output_hidden_states=True).hidden_states for each in (fast, model)))
    settle(fast, model, ids)


def test_new_statistics_of_a_batch_norm():
    model, x = convolutions(), rows(2, 3, 16, 16)
    fast = compiled(model)
    for gain in (1, 5):
        batches = [rows(8, 3, 16, 16) * gain + gain for _ in range(10)]
        for module in (model, fast):
            torch.optim.swa_utils.update_bn(batches, module)
        settle(fast, model, x)


GENERATORS = {
    "Python's": (lambda: random.Random(0), lambda rng: rng.random()),
    "NumPy's": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_of_the_models_own(name):
    class Model(Scaled):
        def forward(self, x):
            return self.net(x) * (draw(self.rng) > 0.05)

    make, draw = GENERATORS[name]
    model, x = Model(), rows()
    model.rng = make()
    fast = compiled(model)
    for _ in range(100):
        assert_agree(fast(x), model(x))
    assert trtsafe.report(fast).engine_calls


def test_another_class_of_the_same_name():
    def activation(slope):
        class Activation(nn.Module):
            def forward(self, x):
                return nn.functional.leaky_relu(x, slope)

        return Activation().eval()

    model, x = mlp(), rows()
    model[1] = activation(0.0)
    fast = compiled(model)
    settle(fast, model, x)
    model[1], fast[1] = activation(0.5), activation(0.5)
    settle(fast, model, x)


CLASS_CHANGES = {
    "a value": lambda kind: setattr(kind, "gain", 3.0),
    "an entry": lambda kind: kind.settings.update(shift=1.0),
    "a method": lambda kind: setattr(kind, "finish", lambda self, y: y.clamp(min=0)),
}


@pytest.mark.parametrize("name", CLASS_CHANGES)
def test_a_change_to_the_models_own_class(name):
    class Base(Scaled):
        gain, settings = 1.0, {"shift": 0.0}

        def finish(self, y):
            return y * self.gain + self.settings["shift"]

    class Model(Base):
        def forward(self, x):
            return self.finish(self.net(x))

    model, x = Model(), rows()
    fast = compiled(model)
    settle(fast, model, x, calls=30)
    CLASS_CHANGES[name](Base)
    settle(fast, model, x)


def test_a_class_that_has_changed_since_the_module_was_saved(monkeypatch):
    model, x = Scaled(), rows()
    loaded = reloaded(compiled(model, [x]))
    monkeypatch.setattr(Scaled, "forward", lambda self, x: self.net(x.clamp(-6, 6)))
    for gain in (1, 1, 20, 20):
        assert_agree(loaded(x * gain), model(x * gain))


def test_the_call_that_tries_to_build_a_padded_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)
    fast, tokens = compiled(model), rows(2, 16, 32)
    padding = (torch.arange(16) >= torch.tensor([[16], [10]])).to(DEVICE)
    with torch.no_grad():
        for _ in range(5):
            assert_agree(*(each(tokens, src_key_padding_mask=padding) for each in (fast, model)))


def test_a_warm_up_on_zeros_approves_no_frozen_size():
    model = Function(lambda frames, net: net(frames)[len(frames) // 2], mlp())
    fast = compiled(model)
    for length in (4, 8, 16, 32) * 3:
        fast(torch.zeros(length, 64, device=DEVICE))
    for clip in [rows(length, 64) for length in (8, 16, 32)] * 2:
        assert_agree(fast(clip), model(clip))


def test_a_count_that_is_clamped_above_zero():
    model = Function(lambda x, mask, net: net(x).mean(1) * mask.sum(1) / mask.sum(1).clamp(min=1e-9), mlp())
    x, mask = rows(2, 64), torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]], device=DEVICE)
    settle(compiled(model, [x, torch.ones_like(mask)]), model, x, mask, calls=0)
