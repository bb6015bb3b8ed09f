"""torch2trt's interface on the GPU. Some tests need the real torch2trt too."""

import copy
import io

import trtsafe

import pytest
from support import relative_error

torch = pytest.importorskip("torch")
models = pytest.importorskip("models")
ours = pytest.importorskip("trtsafe.torch2trt")
pytestmark = pytest.mark.gpu


@pytest.fixture
def theirs():
    return pytest.importorskip("torch2trt")


def convert(*arguments, **options):
    return ours.torch2trt(*arguments, optimization_level=0, **options)


def saved(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def test_nested_inputs_and_outputs_survive_a_checkpoint():
    model, arguments = models.Nested(), [randn(2, 3), {"b": [randn(2, 3)], "a": randn(2, 3)}, 2.0]
    converted, loaded = convert(model, arguments), ours.TRTModule()
    loaded.load_state_dict(saved(converted))
    for module in (converted, loaded, copy.deepcopy(converted)):
        torch.testing.assert_close(module(*arguments), model(*arguments))
    with pytest.raises(trtsafe.InputError, match=r"has 2\.0 built in"):
        converted(*arguments[:2], 3.0)
    with pytest.raises(trtsafe.InputError, match="nested"):
        converted(arguments[0], {"a": randn(2, 3)})


def test_calls_are_checked():
    model, x = models.mlp().cuda(), randn(1, 256)
    converted = convert(model, [x])
    assert relative_error(converted(x.half()), model(x)) < 1e-2
    with pytest.raises(trtsafe.InputError, match=r"takes only \(1, 256\)"):
        converted(randn(4, 256))


def test_engine_context_and_profiling(capfd):
    model, x = models.mlp().cuda(), randn(2, 256)
    converted = convert(model, [x], max_batch_size=4)
    assert isinstance(converted.engine, ours.trt.ICudaEngine)
    assert converted.network.num_layers
    for _ in range(10):
        converted(x)
    converted.context.set_input_shape("input_0", (4, 256))
    converted.enable_profiling()
    capfd.readouterr()
    for _ in range(3):
        assert relative_error(converted(x), model(x)) < 1e-2
    assert "ms" in capfd.readouterr().out


def test_there_is_no_dla():
    with pytest.raises(trtsafe.BuildError, match="no DLA core 7"):
        convert(models.mlp(), [torch.randn(1, 256)], default_device_type=ours.trt.DeviceType.DLA, dla_core=7)


def test_checkpoints_go_both_ways_also_nested_or_without_flatteners(theirs):
    model, x = models.mlp().cuda(), randn(3, 256)
    for maker, taker in ((convert, theirs), (theirs.torch2trt, ours)):
        converted = maker(model, [x], max_batch_size=4)
        bare = {key: value for key, value in saved(converted).items() if "flattener" not in key}
        for state in (saved(converted), bare):
            loaded = taker.TRTModule()
            loaded.load_state_dict(state)
            assert relative_error(loaded(x), model(x)) < 1e-2
        larger = torch.nn.Sequential(taker.TRTModule(), torch.nn.PReLU().cuda())
        larger.load_state_dict(saved(torch.nn.Sequential(converted, torch.nn.PReLU())))
        assert relative_error(larger(x), larger[1](model(x))) < 1e-2


def test_wrap_takes_a_module_made_with_a_custom_converter(theirs):
    @theirs.tensorrt_converter("torch.erf")
    def convert_erf(ctx):
        layer = ctx.network.add_unary(ctx.method_args[0]._trt, ours.trt.UnaryOperation.ERF)
        ctx.method_return._trt = layer.get_output(0)

    class Erf(torch.nn.Module):
        def forward(self, x):
            return [torch.erf(x)]

    original = theirs.torch2trt(Erf(), [randn(1, 8)], max_batch_size=4)
    fast = trtsafe.wrap(original)
    for count in [1, 4, 4, 4, 4, 2]:
        x = randn(count, 8)
        torch.testing.assert_close(fast(x), [torch.erf(x)])
        torch.testing.assert_close(original(x), [torch.erf(x)])
    with pytest.raises(trtsafe.InputError):
        fast(randn(5, 8))
