"""`trtsafe.compile` with examples, and the forms of arguments and results."""

import dataclasses
import inspect
from collections import namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import trtsafe
from trtsafe import trees

import models
import pytest
import torch
from support import relative_error
from torch import nn
from twins import DEVICE, compiled, reloaded, served

X = torch.randn(2, 64, device=DEVICE)
either_mode = pytest.mark.parametrize("fallback", [True, False])


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    best: tuple
    kind: str = "scores"


Best = namedtuple("Best", "value place")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.labels = nn.Linear(64, 8), list("abcdefgh")
        self.register_forward_hook(halve)

    def forward(self, x, extra=None, scale=1.0, *, soft=False):
        scores = self.layer(x + extra["bias"][0]) * scale
        return {"result": Result(scores, Best(*scores.max(-1))), "nothing": None}

    def label(self, x):
        return self.labels[self(x, {"bias": [x]}, 2.0)["result"].best.place[0]]


def halve(module, given, result):
    result["result"].scores = result["result"].scores / 2


def assert_same(got, expected):
    assert (list(got), got["nothing"], got["result"].kind) == (["result", "nothing"], None, "scores")
    assert (type(got["result"]), type(got["result"].best)) == (Result, Best)
    ours, theirs = got["result"], expected["result"]
    torch.testing.assert_close([ours.scores, *ours.best], [theirs.scores, *theirs.best], atol=1e-4, rtol=1e-4)


@either_mode
def test_it_takes_and_returns_what_the_model_does(fallback):
    model, extra = Classifier(), {"bias": [X * 2]}
    fast = compiled(model, [X, extra, 2.0], fallback=fallback)
    for got in (fast(X, extra, 2.0), fast(scale=2, extra=extra, x=X), fast(X, extra, 2.0, soft=False)):
        assert_same(got, model(X, extra, 2.0))
    assert (type(fast), fast.label(X), fast.layer.weight.shape) == (Classifier, model.label(X), (8, 64))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert (next(fast.parameters()).device.type, list(trtsafe.engines(fast))) == (DEVICE, [""])
    assert_same(reloaded(fast)(X, extra, 2.0), model(X, extra, 2.0))


def test_without_a_fallback_other_arguments_are_refused():
    extra = {"bias": [X * 2]}
    fast = compiled(Classifier(), [X, extra, 2.0], fallback=False)
    for call, message in [
        (lambda: fast(X, extra, 3.0), r"scale is 3.0, but the engine has 2.0 built in"),
        (lambda: fast(X, extra), r"scale is 1.0, but"),
        (lambda: fast(X, extra, 2.0, soft=True), r"soft is True, but the engine has False"),
        (lambda: fast(X, {"bias": [X, X]}, 2.0), r"extra\['bias'\] has another structure"),
        (lambda: fast(extra=extra, scale=2.0), "x is missing"),
        (lambda: fast(X, extra, 2.0, x=X), "one twice"),
    ]:
        with pytest.raises(trtsafe.InputError, match=message):
            call()


def test_a_built_in_object_that_the_caller_changes_later():
    options = SimpleNamespace(scale=2.0)
    fast = compiled(models.Function(lambda x, options: x * options.scale), [X, options], fallback=False)
    options.scale = 3.0
    with pytest.raises(trtsafe.InputError, match=r"scale=3\.0\), but the engine has"):
        fast(X, options)


class Passing(nn.Linear):
    def forward(self, x, **options):
        return super().forward(x) * (2 if options.get("double", True) else 1)


def test_keywords_that_forward_does_not_name():
    model = Passing(64, 4)
    with pytest.raises(trtsafe.InputError, match=r"built without \['double', 'show'\]. Give them in the examples"):
        compiled(model, [X], fallback=False)(X, double=False, show=False, nothing=None)
    fast = compiled(model, {"x": X, "double": False}, fallback=False)
    assert relative_error(fast(X, double=False, nothing=None), model(X, double=False)) < 1e-4


def tokens(*shape):
    ids = torch.randint(1, 99, shape, device=DEVICE)
    return {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": ids * 0 + 1}


@either_mode
def test_a_small_bert(fallback):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes))
    fast = compiled(model, tokens(2, 8), precision="fp16", shapes={"*": ((1, 1), (2, 8), (8, 64))}, fallback=fallback)
    batch = tokens(3, 21)
    batch["attention_mask"][1, 9:] = 0
    fast(**batch, return_dict=True, output_attentions=None)
    with served(fast):
        got, expected = fast(**batch, return_dict=True, output_attentions=None), model(**batch)
    assert (type(got), fast.config.hidden_size, fast.device, fast.dtype) == (
        type(expected),
        32,
        model.device,
        model.dtype,
    )
    assert next(fast.encoder.parameters()).device == model.device, "as SentenceTransformer asks of its inner model"
    assert got[0] is got.last_hidden_state is got["last_hidden_state"]
    assert relative_error(got.last_hidden_state, expected.last_hidden_state) < 1e-2
    with nullcontext() if fallback else pytest.raises(trtsafe.InputError, match="output_hidden_states is True"):
        assert len(fast(**batch, output_hidden_states=True).hidden_states) == 3


def test_a_tokenizers_whole_batch_as_one_argument():
    transformers = pytest.importorskip("transformers")
    first, second = (
        transformers.BatchEncoding(tokens(size, 5), [SimpleNamespace(n_sequences=1, text=it) for it in "abc"[:size]])
        for size in (1, 3)
    )
    model = models.Function(lambda batch, table: table(batch.input_ids), nn.Embedding(99, 4))
    fast = compiled(model, [first], shapes={"*": ((1,), (1,), (4,))}, fallback=False)
    assert relative_error(fast(second), model(second)) < 1e-6


def test_hidden_states_and_a_cache_within_a_transformers_output():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2))
    batch = {"input_ids": tokens(1, 7)["input_ids"], "output_hidden_states": True}
    fast = compiled(model, batch)
    fast(**batch)  # at which transformers installs its hooks
    fast(**batch)
    with served(fast):
        got, expected = fast(**batch), model(**batch)
    assert list(trtsafe.engines(fast)) == [""]
    assert (got.hidden_states is got["hidden_states"], list(map(type, got.values()))) == (
        True,
        list(map(type, expected.values())),
    )
    for (name, ours), (_, theirs) in zip(trees.flatten(got)[1], trees.flatten(expected)[1]):
        assert relative_error(ours, theirs) < 5e-3, name


ONE_LAYER_EACH = {
    f"{side}_{what}": size
    for side in ("encoder", "decoder")
    for what, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}


def test_a_small_whisper_generates_the_same_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.WhisperConfig(d_model=32, max_source_positions=50, **ONE_LAYER_EACH)
    model, sound = (
        transformers.WhisperForConditionalGeneration(config).eval().to(DEVICE),
        torch.randn(1, 80, 100, device=DEVICE),
    )
    expected = model.generate(sound, max_new_tokens=5)
    model.model.encoder = compiled(model.model.encoder, [sound], fallback=False)
    assert torch.equal(model.generate(sound, max_new_tokens=5), expected)


def test_a_small_detr_through_its_post_processing():
    torch.manual_seed(0)
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **ONE_LAYER_EACH)
    )
    batch = {
        "pixel_values": torch.randn(1, 3, 64, 64, device=DEVICE),
        "pixel_mask": torch.ones(1, 64, 64, device=DEVICE).long(),
    }
    fast, finish = (
        compiled(model, batch, precision="fp16"),
        transformers.DetrImageProcessor().post_process_object_detection,
    )
    batch["pixel_mask"][..., 40:] = 0
    (got,), (expected,) = (finish(each(**batch), 0, [(64, 64)]) for each in (fast, model))
    assert (list(trtsafe.engines(fast)), relative_error(got["boxes"], expected["boxes"]) < 1e-2) == ([""], True)


def test_a_small_timm_resnet_from_frames():
    resnet = pytest.importorskip("timm").create_model("test_resnet")
    model = models.Function(lambda frames, net: net(frames.permute(0, 3, 1, 2) / 255), resnet)
    frames = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8, device=DEVICE)
    assert relative_error(compiled(model, [frames], precision="fp16")(frames), model(frames)) < 1e-2


def test_ssdlite_gives_its_own_list_of_dicts():
    detection = pytest.importorskip("torchvision").models.detection
    model, images = (
        detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3),
        [torch.rand(3, 99, 77, device=DEVICE)],
    )
    fast = compiled(model, [images])
    (got,), (expected,) = fast(images), model(images)
    assert (list(got), list(trtsafe.engines(fast))) == (["boxes", "scores", "labels"], ["backbone", "head"])
    assert relative_error(got["scores"], expected["scores"]) < 1e-3


def test_a_trtmodule_knows_nested_constants_also_from_a_checkpoint():
    from trtsafe.torch2trt import TRTModule, torch2trt

    model, loaded = models.Function(lambda x, more: x * more["scale"] + more["bias"]), TRTModule()
    converted = torch2trt(model, [X, {"scale": 2.0, "bias": X}], optimization_level=0, cache=False)
    loaded.load_state_dict(converted.state_dict())
    for module in (converted, loaded):
        assert relative_error(module(X, {"scale": 2.0, "bias": X}), 3 * X) < 1e-6
        with pytest.raises(trtsafe.InputError, match=r"1\['scale'\] is 3.0, but the engine has 2.0 built in"):
            module(X, {"scale": 3.0, "bias": X})
