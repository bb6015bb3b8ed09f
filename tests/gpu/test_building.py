"""Built engines beside their sources."""

from functools import partial

import trtsafe
from trtsafe.runtime import tensorrt

import numpy as np
import pytest
from support import insist_on_fp16, onnx_model, relative_error

torch = pytest.importorskip("torch")
models = pytest.importorskip("models")
pytestmark = pytest.mark.gpu


def build(*arguments, **options):
    return trtsafe.build(*arguments, **{"optimization_level": 0, **options})


def test_resnet18_from_the_readme(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    model, x = torchvision.models.resnet18().eval().cuda(), torch.randn(1, 3, 224, 224, device="cuda")
    build(model, [x], precision="fp16").save(tmp_path / "r18.engine")
    engine = trtsafe.load(tmp_path / "r18.engine")
    for _ in range(10):
        assert relative_error(engine(x.normal_()), model(x)) < 1e-2
        assert relative_error(engine(x.cpu().numpy()), model(x)) < 1e-2


def test_fp32_is_not_tf32():
    model, x = models.mlp().cuda(), torch.randn(64, 256, device="cuda")
    assert relative_error(build(model, [x], precision="fp32")(x), model.double()(x.double())) < 1e-5


def test_an_overflow_in_fp16_is_caught_and_mended():
    model, x = models.Overflowing().cuda(), torch.randn(512, 1024, device="cuda")
    in_fp16 = partial(build, model, [x], precision="fp16", hook=partial(insist_on_fp16, layer_type="ELEMENTWISE"))
    assert not relative_error(in_fp16(check=False)(x), model(x)) < 0.5
    engine = in_fp16()
    assert (engine.check.kept_fp32, relative_error(engine(x), model(x)) < 1e-2) == (("norm",), True)
    assert relative_error(in_fp16(keep_fp32=["norm"])(x), model(x)) < 1e-2


def test_a_linear_layer_in_fp32_without_the_relu_after_it():
    model, x = models.mlp().cuda(), torch.randn(1, 256, device="cuda")
    assert relative_error(build(model, [x], precision="fp16", keep_fp32="0")(x), model(x)) < 1e-2


def test_verify_holds_a_saved_engine_against_the_users_data(tmp_path):
    model, x = torch.nn.ReLU6(), torch.rand(8, 64, device="cuda")
    build(torch.nn.ReLU(), [x], precision="fp16").save(tmp_path / "e")
    check = trtsafe.verify(tmp_path / "e", model, [x, 2 * x])
    assert (check.ran, check.tolerance, "on batch 1" in check.errors) == ("engine", 0.03, True)
    with pytest.raises(trtsafe.BuildError, match="wrong on batch 1: output 'output'"):
        trtsafe.verify(tmp_path / "e", model, [x, 20 * x])
    source = onnx_model("g (float[64] x) => (float[64] y) { y = Neg(x) }")
    assert trtsafe.verify(build(source), source, np.ones(64, np.float32)).worst == 0


def test_the_checks_own_inputs_leave_cuda_alive():
    table = torch.nn.Embedding(64, 2)
    model = models.Function(lambda x, table: x + table(torch.arange(x.size(1)).cuda()), table).cuda()
    with pytest.raises(trtsafe.BuildError, match="Narrow shapes="):
        build(model, [torch.rand(1, 8, 2).cuda()], shapes=[((1, 1, 2), (1, 8, 2), (1, 128, 2))])
    assert torch.ones(2).cuda().sum().item() == 2


def test_profiles_that_a_hook_adds_are_listed():
    def add(network, config):
        profile = network.builder.create_optimization_profile()
        profile.set_shape("x", (9,), (10,), (11,))
        config.add_optimization_profile(profile)

    engine = build(onnx_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"), shapes={"x": (4,)}, hook=add)
    assert trtsafe.Engine(engine.plan).profiles == ({"x": ((4,),) * 3}, {"x": ((9,), (10,), (11,))})


def test_benchmark_gives_a_module_its_inputs_by_name():
    class Decoder(torch.nn.Module):
        def forward(self, ids, past=None, mask=None):
            assert past is None
            return ids * 2.0 * mask

    ids = torch.ones(1, 4, device="cuda")
    assert len(trtsafe.benchmark(build(Decoder(), {"mask": ids, "ids": ids}), Decoder(), seconds=0.05).results) == 2


def test_an_onnx_model_is_checked_too():
    model = onnx_model("g (float[64] x) => (float[64] y) { y = Neg(x) }")
    x = np.arange(64, dtype=np.float32)

    def spoil(network, config):
        layer = next(it for it in network if it.type.name == "UNARY")
        layer.__class__ = tensorrt.bindings().IUnaryLayer
        layer.op = tensorrt.bindings().UnaryOperation.ABS

    assert build(model, [x])(x).tolist() == (-x).tolist()
    with pytest.raises(trtsafe.BuildError, match=r"output 'y' has a relative error of 2, where 0.00195 is allowed"):
        build(model, [x], hook=spoil)
    assert build(model, [x], hook=spoil, check=False)(x).tolist() == x.tolist()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_size_that_tracing_froze_is_caught():
    class Frozen(torch.nn.Module):
        def forward(self, x):
            return x.sum(0) / len(x)

    with pytest.raises(trtsafe.BuildError, match=r"(?s)at the shapes \[\(1, 4\)\].*frozen a size"):
        build(Frozen(), [torch.rand(2, 4)], shapes={"x": ((1, 4), (2, 4), (8, 4))})


def test_int8_with_calibration():
    model, data = models.convolutions().cuda(), torch.randn(21, 32, 64, 64, device="cuda")
    engine = build(model, [data[:8]], precision="int8", calibration=data.split(10), optimization_level=3)
    assert 1e-3 < relative_error(engine(data[:8]), model(data[:8])) < 0.1


def test_a_cached_engine_is_checked_again():
    model, x = models.mlp().cuda(), torch.randn(8, 256, device="cuda")
    build(model, [x], precision="fp16", check=False)
    with pytest.raises(trtsafe.BuildError, match="where 1e-09 is allowed"):
        build(model, [x], precision="fp16", tolerance=1e-9)


def test_bf16_is_honoured_or_refused():
    model, x = models.mlp().cuda(), torch.randn(64, 256, device="cuda")
    if tensorrt.is_before(9):
        with pytest.raises(trtsafe.BuildError, match="has no bf16"):
            build(model, [x], precision="bf16")
    else:
        assert relative_error(build(model, [x], precision="bf16")(x), model(x)) < 5e-2


def test_a_half_module_keeps_its_dtypes():
    model, x = models.mlp().cuda().half(), torch.randn(2, 256, device="cuda").half()
    y = build(model, [x])(x)
    assert y.dtype == torch.float16
    assert relative_error(y, model(x)) < 1e-2


def test_an_encoder_with_dynamic_batch_and_length():
    model, ids = models.Encoder().cuda(), torch.randint(1000, (2, 16), device="cuda")
    sizes = ((1, 1), (4, 32), (16, 128))
    engine = build(model, [ids, torch.ones_like(ids)], precision="fp16", shapes={"ids": sizes, "mask": sizes})
    for shape in [(1, 1), (3, 77), (16, 128)] * 8:
        ids = torch.randint(1000, shape, device="cuda")
        mask = (torch.arange(shape[1], device="cuda") <= shape[1] * 0.7).long().expand(shape)
        assert relative_error(engine(ids, mask), model(ids, mask)) < 1e-2
        assert relative_error(engine(ids.cpu().numpy(), mask.cpu().numpy()), model(ids, mask)) < 1e-2


def test_unused_inputs_repeated_outputs_and_int64_keep_their_places(tmp_path):
    class Awkward(torch.nn.Module):
        def forward(self, unused, x):
            last = x * 2
            return last.argmax(-1), x, last, last

    x = torch.randn(2, 3, device="cuda")
    build(Awkward(), [x[0], x]).save(tmp_path / "e")
    for got, expected in zip(trtsafe.load(tmp_path / "e")(x[0], x), Awkward()(None, x)):
        assert got.dtype == expected.dtype
        assert torch.equal(got, expected)


def test_library_tactics_are_off_and_timings_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTSAFE_CACHE", str(tmp_path))
    engine = build(models.mlp(), [torch.randn(1, 256)])
    sources = tensorrt.bindings().TacticSource
    for name in {"CUBLAS", "CUBLAS_LT", "CUDNN"} & set(dir(sources)):
        assert not engine.open().loaded.engine.tactic_sources & 1 << int(getattr(sources, name))
    assert list(tmp_path.glob("engines/*.timing")) or tensorrt.is_rtx()


def test_group_and_instance_norm_need_no_cudnn_and_do_not_overflow():
    model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.InstanceNorm2d(8, affine=True)).cuda()
    for parameter in model.parameters():
        parameter.data.normal_()
    x = torch.randn(2, 8, 16, 16, device="cuda") * 1000
    assert relative_error(build(model, [x], precision="fp16")(x), model(x)) < 1e-2


def test_a_portable_plan_runs_on_the_gpu_that_built_it():
    model, x = models.mlp().cuda(), torch.randn(4, 256, device="cuda")
    engine = build(model, [x], precision="fp16", portable=True)
    assert relative_error(engine(x), model(x)) < 1e-2
    assert tensorrt.is_rtx() or engine.open().loaded.engine.hardware_compatibility_level.name == "AMPERE_PLUS"
