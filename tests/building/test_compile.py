"""`trtsafe.compile`. Without a GPU, each engine's graph runs on the CPU in its place."""

import copy
import dataclasses
import gc
import inspect
import io
import pickle
import threading
import weakref
from collections import namedtuple
from types import SimpleNamespace

import trtsafe
from trtsafe import trees
from trtsafe.builder import compile as compiler
from trtsafe.builder.evaluate import Evaluator
from trtsafe.runtime.results import pack

import models
import pytest
import torch
from support import output_of, python, relative_error
from torch import nn

DEVICE = "cuda" if trtsafe.has_gpu() else "cpu"
LOCK = threading.Lock()  # cannot be copied
X = torch.randn(2, 64, device=DEVICE)


@pytest.fixture(autouse=True)
def runnable(monkeypatch):
    if trtsafe.has_gpu():
        return
    graphs, real = {}, compiler.compile_plan

    def remembering(source, *rest):
        plan = real(source, *rest)
        graphs[plan] = Evaluator(source)
        return plan

    def call(engine, *tensors):
        engine.signature.choose_profile([tuple(tensor.shape) for tensor in tensors], {})
        results = graphs[engine.plan]([tensor.detach().numpy() for tensor in tensors])
        return pack([spec.name for spec in engine.outputs], [torch.tensor(result) for result in results])

    monkeypatch.setattr(compiler, "compile_plan", remembering)
    monkeypatch.setattr(trtsafe.Engine, "__call__", call)


def compiled(model, examples=None, **options):
    return trtsafe.compile(model.eval().to(DEVICE), examples, optimization_level=0, cache=False, **options)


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


def test_it_takes_and_returns_what_the_model_does():
    model, extra = Classifier(), {"bias": [X * 2]}
    fast = compiled(model, [X, extra, 2.0])
    for got in (fast(X, extra, 2.0), fast(scale=2, extra=extra, x=X), fast(X, extra, 2.0, soft=False)):
        assert_same(got, model(X, extra, 2.0))
    assert (type(fast), fast.label(X), fast.layer.weight.shape) == (Classifier, model.label(X), (8, 64))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert (next(fast.parameters()).device.type, list(trtsafe.engines(fast))) == (DEVICE, [""])
    for call, message in [
        (lambda: fast(X, extra, 3.0), r"scale is 3.0, but the engine has 2.0 built in"),
        (lambda: fast(X, extra), r"scale is 1.0, but"),
        (lambda: fast(X, extra, 2.0, soft=True), r"soft is True, but the engine has False"),
        (lambda: fast(X, {"bias": [X, X]}, 2.0), r"extra\['bias'\] is nested otherwise"),
        (lambda: fast(extra=extra, scale=2.0), "x is missing"),
        (lambda: fast(X, extra, 2.0, x=X), "one twice"),
    ]:
        with pytest.raises(trtsafe.InputError, match=message):
            call()


def test_the_replaced_weights_are_gone():
    model = models.mlp()
    fast, weight = compiled(model, [torch.ones(1, 256, device=DEVICE)]), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert (weight(), sum(it.numel() for it in fast.parameters()), len(fast)) == (None, 0, 5)
    with pytest.raises(trtsafe.EngineError, match=r"'0\.weight' is inside an engine"):
        fast[0](torch.ones(1, 256))


def test_it_saves_and_loads_without_a_build(monkeypatch):
    model, arguments, file = Classifier(), [X, {"bias": [X]}, 2.0], io.BytesIO()
    fast = compiled(model, arguments)
    torch.save(fast, file)
    monkeypatch.setattr(compiler, "compile_plan", None)
    loaded = torch.load(
        io.BytesIO(file.getvalue()),
        pickle_module=pickle,
        **({"weights_only": False} if torch.__version__ >= "2" else {}),
    )
    loaded.load_state_dict(fast.state_dict())
    for each in (loaded, copy.deepcopy(fast)):
        assert_same(each(*arguments), model(*arguments))


class Filtering(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        self.heads = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])

    def forward(self, x):
        features = self.backbone(x)
        scores = self.heads[0](features) @ self.heads[0].weight + self.heads[1](features)
        return scores[: int(scores.abs().max().clamp(max=0) + 9)]


def test_where_the_whole_cannot_be_built_its_largest_parts_are(caplog):
    model, x = Filtering(), torch.randn(7, 64, device=DEVICE)
    fast = compiled(model, [X], shapes={"*": ((1,), (2,), (8,))})
    assert list(trtsafe.engines(fast)) == ["backbone", "heads.0", "heads.1"]
    assert relative_error(fast(x), model(x)) < 1e-4
    assert [name for name, it in fast.named_parameters() if it.numel()] == ["heads.0.weight", "heads.0.bias"]
    (said,) = [record.getMessage() for record in caplog.records if record.name == "trtsafe"]
    assert "TensorRT runs backbone, heads.0, heads.1, and torch the rest" in said
    assert "int(scores.abs()" in said


def test_an_error_of_precision_is_not_hidden_in_parts():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    with pytest.raises(trtsafe.BuildError, match="The fp16 engine for Sequential is wrong") as refusal:
        compiled(model, [X], precision="fp16", tolerance=1e-9)
    assert "raise tolerance=" in str(refusal.value)


def test_parts_by_hand():
    fast = compiled(Filtering(), [X], parts=["backbone"], precision="fp16", keep_fp32=["backbone.2"])
    assert list(trtsafe.engines(fast)) == ["backbone"]
    with pytest.raises(trtsafe.BuildError, match="parts= names 'neck'"):
        compiled(Filtering(), [X], parts=["neck"])
    with pytest.raises(trtsafe.BuildError, match="not one of"):
        compiled(Filtering(), [X], precision="half")


class Proposing(nn.Module):
    """As in Faster R-CNN, a head gets the rows that pass a threshold."""

    def __init__(self, in_an_object):
        super().__init__()
        self.backbone, self.in_an_object = nn.Linear(64, 64), in_an_object
        self.head = models.Function(lambda it, inner: inner(it.rows if in_an_object else it), nn.Linear(64, 64))

    def forward(self, x):
        chosen = self.backbone(x)[x[:, 0] > 0]
        pooled = x.new_zeros(len(chosen), 64)
        pooled[:] = chosen
        return self.head(SimpleNamespace(rows=pooled) if self.in_an_object else pooled)


@pytest.mark.parametrize("in_an_object", [False, True])
def test_a_part_whose_shapes_depend_on_the_data_stays_in_torch(caplog, in_an_object):
    model, other = Proposing(in_an_object), X.abs() * torch.tensor([[1], [-1]], device=DEVICE)
    fast = compiled(model, [X.abs()])
    assert (list(trtsafe.engines(fast)), "head: Its inputs are picked by value" in caplog.text) == (["backbone"], True)
    assert relative_error(fast(other), model(other)) < 1e-4


class Sharing(nn.Module):
    """Its first part clips its input in place, and it returns NumPy."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 64)), nn.Linear(64, 64)

    def forward(self, x):
        x = x * 2
        return (self.first(x) + self.second(x)).detach().cpu().numpy()


def test_a_part_with_a_side_effect_stays_in_torch():
    model = Sharing()
    fast = compiled(model, [X])
    assert (list(trtsafe.engines(fast)), relative_error(fast(-X), model(-X)) < 1e-4) == (["first.1", "second"], True)
    with pytest.raises(trtsafe.BuildError, match=r"'first' cannot be built. The model relies on more than its result"):
        compiled(model, [X], parts="first")


def test_a_python_result_that_changes_at_the_top_of_the_range():
    model = models.Function(lambda x, layer: (layer(x), x.shape[0] > 4, set(), LOCK), nn.Linear(64, 4))
    assert compiled(model, [X], shapes={"*": ((1,), (2,), (8,))})(X.repeat(3, 1))[1] is True
    fixed = compiled(model, [X])
    fixed(X)[2].add("the caller's own")
    assert (list(trtsafe.engines(fixed)), fixed(X)[1:]) == ([""], (False, set(), LOCK))


def test_a_built_in_object_that_the_caller_changes_later():
    options = SimpleNamespace(scale=2.0)
    fast = compiled(models.Function(lambda x, options: x * options.scale), [X, options])
    options.scale = 3.0
    with pytest.raises(trtsafe.InputError, match=r"scale=3\.0\), but the engine has"):
        fast(X, options)


def test_around_a_part_that_is_compiled_already():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[0] = compiled(model[0], [X])
    assert list(trtsafe.engines(compiled(model, [X]))) == ["0", "1"]
    with pytest.raises(trtsafe.BuildError, match="holds an engine already"):
        compiled(model[0], [X])


class Passing(nn.Linear):
    def forward(self, x, **options):
        return super().forward(x) * (2 if options.get("double", True) else 1)


def test_keywords_that_forward_does_not_name():
    model = Passing(64, 4)
    with pytest.raises(trtsafe.InputError, match=r"built without \['double', 'show'\]. Give them in the examples"):
        compiled(model, [X])(X, double=False, show=False, nothing=None)
    fast = compiled(model, {"x": X, "double": False})
    assert relative_error(fast(X, double=False, nothing=None), model(X, double=False)) < 1e-4


def tokens(*shape):
    ids = torch.randint(1, 99, shape, device=DEVICE)
    return {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": ids * 0 + 1}


def test_a_small_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes))
    fast = compiled(model, tokens(2, 8), precision="fp16", shapes={"*": ((1, 1), (2, 8), (8, 64))})
    batch = tokens(3, 21)
    batch["attention_mask"][1, 9:] = 0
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
    with pytest.raises(trtsafe.InputError, match="output_hidden_states is True"):
        fast(**batch, output_hidden_states=True)


def test_a_tokenizers_whole_batch_as_one_argument():
    transformers = pytest.importorskip("transformers")
    first, second = (
        transformers.BatchEncoding(tokens(size, 5), [SimpleNamespace(n_sequences=1, text=it) for it in "abc"[:size]])
        for size in (1, 3)
    )
    model = models.Function(lambda batch, table: table(batch.input_ids), nn.Embedding(99, 4))
    assert relative_error(compiled(model, [first], shapes={"*": ((1,), (1,), (4,))})(second), model(second)) < 1e-6


def test_hidden_states_and_a_cache_within_a_transformers_output():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2))
    batch = {"input_ids": tokens(1, 7)["input_ids"], "output_hidden_states": True}
    got, expected = compiled(model, batch)(**batch), model(**batch)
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
    model.model.encoder = compiled(model.model.encoder, [sound])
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


def test_library_code_that_imports_torch2trt(tmp_path):
    code = """if True:
        import torch2trt.flattener, torch
        from torch2trt import TRTModule, torch2trt as convert
        from torch2trt.dataset import ListDataset
        from torch2trt.torch2trt import trt
        print(type(convert(torch.nn.ReLU(), [torch.ones(1, 2)], optimization_level=0)).__module__)
    """
    (tmp_path / "app.py").write_text(code)
    assert output_of(python("-m", "trtsafe", "run", "--torch2trt", tmp_path / "app.py")) == "trtsafe.torch2trt\n"
    assert output_of(python("-c", f"import trtsafe.torch2trt; trtsafe.torch2trt.install(); exec({code!r})"))


def test_a_trtmodule_knows_nested_constants_also_from_a_checkpoint():
    from trtsafe.torch2trt import TRTModule, torch2trt

    model, loaded = models.Function(lambda x, more: x * more["scale"] + more["bias"]), TRTModule()
    converted = torch2trt(model, [X, {"scale": 2.0, "bias": X}], optimization_level=0, cache=False)
    loaded.load_state_dict(converted.state_dict())
    for module in (converted, loaded):
        assert relative_error(module(X, {"scale": 2.0, "bias": X}), 3 * X) < 1e-6
        with pytest.raises(trtsafe.InputError, match=r"1\['scale'\] is 3.0, but the engine has 2.0 built in"):
            module(X, {"scale": 3.0, "bias": X})
