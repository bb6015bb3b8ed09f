"""With dynamic shapes, self-attention takes the form that TensorRT 8.6 fuses, and its result stays."""

import trtsafe
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.onnx.skeleton import skeleton
from trtsafe.builder.tuning import dynamic_attention, steps
from trtsafe.runtime import tensorrt

import pytest
import torch
from models import Function
from support import relative_error
from test_fusions import DEVICE, TENSORRT_8, build, count
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

RANGE = {"*": ((1, 1), (8, 128), (64, 256))}
LENGTHS = [(1, 1), (3, 7), (4, 150)]


def attend(x, mask, layers, size=32, form=lambda mask: mask[:, None, None], others=None, scale=0.2):
    others = x if others is None else others(x)
    heads = (
        layer(tokens).view(x.size(0), x.size(1), -1, size).transpose(1, 2)
        for layer, tokens in zip(layers, (x, others, others))
    )
    attended = scaled_dot_product_attention(*heads, form(mask), scale=scale)
    return layers[3](attended.transpose(1, 2).reshape(x.size(0), x.size(1), -1))


def attention(**options):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(128, 128, bias=position != 1) for position in range(4))
    return Function(lambda x, mask, layers: attend(x, mask, layers, **options), layers)


def text_encoder(name, head_size=32, layers=2):
    torch.manual_seed(0)
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 4 * head_size, "num_attention_heads": 4, "num_hidden_layers": layers}
    inner = kind(kind.config_class(vocab_size=99, initializer_range=0.08, **sizes)).eval()
    for bias in (weight for name, weight in inner.named_parameters() if name.endswith("bias")):
        nn.init.normal_(bias, std=0.2)
    return Function(lambda ids, mask, inner: inner(ids, attention_mask=mask)[0], inner)


def padding(batch, length):
    """The sequences have holes, no key at all, only their last key, and every key."""
    holes = torch.rand(length) < 0.6
    return torch.stack([holes, holes & False, torch.arange(length) == length - 1, holes | True])[-batch:]


def features(batch, length):
    return torch.randn(batch, length, 128) * 2, padding(batch, length)


def tokens(batch, length):
    return torch.randint(3, 99, (batch, length)), padding(batch, length).long()


def exported(compiles, model, inputs):
    build(model, *inputs(4, 9), shapes=RANGE, check=False)
    return compiles[-1]


def assert_is_tuned_and_right(source, model, inputs, layers):
    tuned = steps.tuned(source, ())
    assert (len(dynamic_attention.fusible(source, ())), count(tuned, "ReduceMax")) == (layers, 0)
    assert count(tuned, "MatMul") == count(source, "MatMul")
    for given in (inputs(*sizes) for sizes in LENGTHS):
        assert relative_error(Evaluator(tuned)([each.numpy() for each in given])[0], model.cpu()(*given)) < 1e-5


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("options", [{}, {"form": lambda _: None}], ids=["masked", "unmasked"])
def test_attention_keeps_its_result(compiles, size, options):
    model = Function(lambda x, mask, inner: inner(x, mask) + mask[..., None], attention(size=size, **options))
    assert_is_tuned_and_right(exported(compiles, model, features), model, features, 1)


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel", "DistilBertModel"])
def test_text_encoders_keep_their_results(compiles, name):
    model = text_encoder(name)
    assert_is_tuned_and_right(exported(compiles, model, tokens), model, tokens, 2)


def later_queries(mask):
    return (torch.arange(mask.size(1), device=mask.device) >= 1)[None, None, :, None] & mask[:, None, None]


OTHER_PATTERNS = {
    "a square mask": {"form": lambda mask: mask[:, None, None] & mask[:, None, :, None]},
    "a mask of queries": {"form": lambda mask: mask[:, None, :, None].expand(-1, -1, -1, mask.size(1))},
    "a mask of positions": {"form": later_queries},
    "a mask for each head": {"form": lambda mask: torch.stack([mask, ~mask] * 2, 1)[:, :, None]},
    "a bias": {"form": lambda mask: mask[:, None, None].float()},
    "cross-attention": {"others": torch.sin},
    "another head size": {"size": 16},
    "a large scale": {"scale": 1.0},
}


@pytest.mark.parametrize("name", OTHER_PATTERNS)
def test_other_patterns_are_not_tuned(compiles, monkeypatch, name):
    source = exported(compiles, attention(**OTHER_PATTERNS[name]), features)
    monkeypatch.setattr(steps, "tensorrt", TENSORRT_8)
    assert not steps.applies_to(source, "fp16")


def test_only_fp16_is_tuned_and_no_attention_with_a_node_in_fp32(compiles, monkeypatch):
    source = exported(compiles, attention(), features)
    monkeypatch.setattr(steps, "tensorrt", TENSORRT_8)
    assert [steps.applies_to(source, precision) for precision in ("fp16", "fp32", None)] == [True, False, False]
    for node in (node for node in source.nodes() if node.op_type in ("MatMul", "Softmax")):
        assert not dynamic_attention.fusible(source, [node.name])


def test_a_tuned_graph_is_recognised_with_other_weights(compiles):
    model, skeletons = attention(), set()
    for _ in range(2):
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.1)
        skeletons.add(skeleton(steps.tuned(exported(compiles, model, features), ())))
    assert (len(compiles), len(skeletons)) == (2, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [32, 64])
def test_tensorrt_8_fuses_it_and_is_right_with_any_padding(compiles, head_size):
    if not tensorrt.is_before(9):
        pytest.skip("only TensorRT 8 gets this form")
    model = text_encoder("BertModel", head_size, layers=1).to(DEVICE)
    examples = [each.to(DEVICE) for each in tokens(4, 9)]
    engine = trtsafe.build(model, examples, precision="fp16", shapes=RANGE)
    assert [count(graph, "ReduceMax") for graph in compiles] == [0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for given in ([each.to(DEVICE) for each in tokens(*sizes)] for sizes in LENGTHS):
            assert relative_error(engine(*given), model(*given)) < 5e-3
    assert any("mha" in event.name and "torch" not in event.name.lower() for event in profile.events())
