"""torch2trt's interface on the GPU. Some tests need the real torch2trt too."""

import copy
import io

import trtsafe

import pytest
from support import output_of, python, relative_error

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
    with pytest.raises(trtsafe.InputError, match="another structure"):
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


BRIEFLY = {"seconds": 0.05, "warm_up": 0.05}
OLD_SCRIPT = """
import torch, trtsafe
from torch2trt import TRTModule, torch2trt
from torchvision.models import resnet18

model, x = resnet18().eval().cuda(), torch.ones(1, 3, 224, 224).cuda()
torch.save(torch2trt(model, [x], fp16_mode=True, max_batch_size=4, optimization_level=0).state_dict(), "resnet.pth")
model_trt = TRTModule()
model_trt.load_state_dict(torch.load("resnet.pth"))
print(trtsafe.verify(model_trt, model, torch.randn(3, 3, 224, 224).cuda()))
print(trtsafe.benchmark(model, model_trt, seconds=0.3))
print(trtsafe.report(model_trt))
"""


def test_an_old_script_from_end_to_end(tmp_path):
    pytest.importorskip("torchvision")
    (tmp_path / "app.py").write_text(OLD_SCRIPT)
    shown = output_of(python("-m", "trtsafe", "run", "--torch2trt", "app.py", cwd=tmp_path))
    shown += output_of(python("-m", "trtsafe", "bench", "resnet.pth", "--shape", "input_0=4x3x224x224", cwd=tmp_path))
    print(shown)
    signs = (
        "The engine was checked",
        "times the throughput of ResNet",
        "An engine in fp16",
        "(4, 3, 224, 224); graphs",
    )
    assert [sign for sign in signs if sign not in shown] == []


def test_benchmark_makes_nested_inputs_for_a_trtmodule_and_its_model():
    model, arguments = models.Nested(), [randn(2, 3), {"b": [randn(2, 3)], "a": randn(2, 3)}, 2.0]
    converted = convert(model, arguments, max_batch_size=4)
    for how, size in (({}, 2), ({"shapes": [(4, 3)] * 3}, 4), ({"inputs": arguments}, 2)):
        plain, fast = trtsafe.benchmark(model, converted, layers=2, threads=2, **how, **BRIEFLY).results
        assert list(plain.shapes.values()) == list(fast.shapes.values()) == [(size, 3)] * 3
        assert (plain.graphs, fast.graphs, bool(fast.layers), fast.threaded["threads"]) == (False, True, True, 2)
    assert trtsafe.report(converted).engine_calls > 100
    built_in = convert(models.Function(lambda x, kind: x.to(kind)), [randn(2, 3), torch.half])
    with pytest.raises(trtsafe.InputError, match=r"has torch\.float16 built in.*inputs="):
        trtsafe.benchmark(built_in)


@pytest.mark.parametrize("fallback", [True, False])
def test_benchmark_times_a_compiled_module_as_it_is_called(fallback):
    model, batch = models.Encoder().eval().cuda(), {"ids": torch.randint(999, (2, 9)).cuda(), "mask": randn(2, 9) > -9}
    fast = trtsafe.compile(model, batch, optimization_level=0, fallback=fallback)
    for how in ({}, {"inputs": batch}):
        before = trtsafe.report(fast).engine_calls
        _, timed = trtsafe.benchmark(model, fast, **how, **BRIEFLY).results
        assert timed.shapes == {"ids": (2, 9), "mask": (2, 9)}
        assert trtsafe.report(fast).engine_calls - before >= len(timed.samples["latency"])


def test_benchmark_verify_and_report_take_torch2trts_own_module(theirs):
    model, x = models.mlp().cuda(), randn(1, 256)
    original = theirs.torch2trt(model, [x])
    assert trtsafe.verify(original, model, x).worst < 1e-2
    assert "input_0 float32 (1, 256) runs under torch2trt" in str(trtsafe.report(original))
    report = trtsafe.benchmark({"torch": model, "torch2trt": original, "ours": trtsafe.wrap(original)}, **BRIEFLY)
    print(report)
    assert [(each.name, each.graphs) for each in report.results] == [
        ("torch", False),
        ("torch2trt", False),
        ("ours", True),
    ]


@pytest.mark.parametrize("is_older", [True, False])
def test_the_calibrator_serves_a_builder_of_ones_own(is_older, tmp_path):
    if not hasattr(ours.trt, "IInt8Calibrator"):
        pytest.skip("this TensorRT has no calibrators")
    x, data = randn(2, 256), [[row] for row in randn(7, 256)]
    if is_older:
        calibrator = ours.DatasetCalibrator([x], data, 2)
    else:
        calibrator = ours.DatasetCalibrator([[x], [-x]], cache_file=tmp_path / "ranges")

    def calibrate(network, config):
        config.set_flag(ours.trt.BuilderFlag.INT8)
        config.int8_calibrator = calibrator

    trtsafe.build(models.mlp().cuda(), [x], hook=calibrate, tolerance=0.3, optimization_level=0)
    assert (calibrator.get_batch(), (tmp_path / "ranges").exists()) == ([], not is_older)
