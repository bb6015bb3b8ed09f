"""What a call takes, refuses and returns."""

import trtsafe
from trtsafe.runtime import driver, narrowing

import numpy as np
import pytest
import zoo
from zoo import dense

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

KINDS = {"numpy": lambda x: x, "cuda": lambda x: torch.tensor(x).cuda(), "cpu": torch.tensor}
REPEATS = 12  # past the points at which each kind of graph is captured
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
random = np.random.default_rng(0)


def rows(count=1):
    return random.standard_normal((count, 64), np.float32)


def host(value):
    return value.cpu().numpy() if torch.is_tensor(value) else value


def assert_right(got, x):
    np.testing.assert_allclose(host(got), dense(x), atol=1e-4)


@each_kind
@pytest.mark.parametrize("graphs", [True, False])
def test_results_are_right_of_the_inputs_kind_and_the_callers_to_keep(make, graphs):
    engine = zoo.load("static", graphs=graphs)
    given = [make(rows()) for _ in range(REPEATS)]
    results = [engine(x) for x in given]
    for x, y in zip(given, results):
        assert (type(y), getattr(y, "device", None)) == (type(x), getattr(x, "device", None))
        assert_right(y, x)
    assert bool(engine.open().graphs()) == graphs


def test_a_graph_on_the_callers_own_tensor_reads_its_current_values():
    engine, x = zoo.load("static"), torch.zeros(1, 64, device="cuda")
    for _ in range(50):
        assert_right(engine(x.normal_()), x)
    assert any(graph.in_place for graph in engine.open().graphs())


def test_a_result_made_outside_inference_mode_is_an_ordinary_tensor():
    engine, x = zoo.load("static"), torch.zeros(1, 64, device="cuda")
    with torch.inference_mode():
        for _ in range(REPEATS):
            engine(x)
    assert not engine(x).is_inference()


@each_kind
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_floats_of_another_width_are_converted(make, dtype):
    engine, x = zoo.load("static"), rows().astype(dtype)
    for _ in range(REPEATS):
        assert_right(engine(make(x)), x)


def test_bfloat16_tensors_parameters_and_negative_views_are_converted():
    engine, x = zoo.load("static"), torch.randn(1, 64, device="cuda")
    for _ in range(REPEATS):
        engine(x)
    assert_right(engine(x.bfloat16()), x.bfloat16().float())
    assert_right(engine(torch.nn.Parameter(x)), x)
    assert_right(engine(x._neg_view()), -x)


@each_kind
@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("static", rows(4), r"'x' has shape \(4, 64\), but the engine takes only \(1, 64\)"),
        ("static", rows()[0], r"shape \(64,\)"),
        ("static", np.ones((1, 64), np.uint8), "'x' is uint8, but the engine takes float32"),
        ("static", np.ones((1, 64), np.complex64), "complex64"),
        ("static", np.full((1, 64), 1e300), "does not fit the engine's float32"),
        ("profiles", rows(12), r"takes \(1, 64\) to \(8, 64\) or \(16, 64\) to \(200, 64\)"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_engine_usable(make, name, bad, message):
    engine, x = zoo.load(name), rows()
    for _ in range(REPEATS):
        with pytest.raises(trtsafe.InputError, match=message):
            engine(make(bad))
        assert_right(engine(make(x)), x)


@each_kind
def test_integers_are_narrowed_only_if_they_fit(make):
    engine = zoo.load("int32")
    assert host(engine(make(np.array([1, -2, 3, 4])))).tolist() == [2, -4, 6, 8]
    with pytest.raises(trtsafe.InputError, match=r"int64 and holds 4294967297, which does not fit"):
        engine(make(np.array([1, 2, 3, 2**32 + 1])))
    with pytest.raises(trtsafe.InputError, match="float32, but the engine takes int32"):
        engine(make(np.ones(4, np.float32)))


@each_kind
@pytest.mark.parametrize("name", ["int32", "int64", "float16", "uint8", "bool"])
def test_each_dtype_goes_in_and_comes_out(make, name):
    engine, x = zoo.load(name), np.array([0, 1, 2, 100]).astype(name)
    for _ in range(REPEATS):
        y = host(engine(make(x)))
        assert y.dtype == name
        assert y.tolist() == (~x if name == "bool" else x + x).tolist()


def test_new_int64_tokens_for_each_call_among_other_inputs():
    engine, x = zoo.load("tokens"), torch.tensor([1.0, -2, 3], device="cuda")
    for step in range(40):
        torch.cuda._sleep(100_000)
        a, b = (torch.randint(-999, 999, shape, device="cuda") for shape in ((3,), (2, 3)))
        assert torch.equal(engine(a if step % 3 else a.int(), x, b), (b - a) * x)
    with pytest.raises(trtsafe.InputError, match="'b' is int64 and holds"):
        engine(a, x, b + 2**32)
    assert torch.equal(engine(a, x, b), (b - a) * x)


@pytest.mark.parametrize("counts", [[1], [256], [255, 100_003, 1, 257], range(250, 258), range(1, 20)], ids=str)
def test_the_kernel_that_narrows_writes_each_value_and_no_more(counts):
    sources = [torch.randint(-(2**31), 2**31, (count,), device="cuda") for count in counts]
    targets = [torch.full((count + 1,), 7).int().cuda() for count in counts]
    copies = [(target.data_ptr(), source.data_ptr(), 4 * len(source)) for target, source in zip(targets, sources)]
    narrowing.narrow(driver.device(0), copies, 0)
    assert [target.tolist() for target in targets] == [[*source.tolist(), 7] for source in sources]


def test_int64_tokens_that_are_rewritten_in_place():
    engine, x = zoo.load("tokens"), torch.tensor([1.0, -2, 3], device="cuda")
    a, b = (torch.zeros(shape, dtype=torch.int64, device="cuda") for shape in ((3,), (2, 3)))
    for _ in range(40):
        torch.cuda._sleep(100_000)
        a.random_(-999, 999), b.random_(-999, 999)
        assert torch.equal(engine(a, x, b), (b - a) * x)
    with pytest.raises(trtsafe.InputError, match="'a' is int64 and holds"):
        engine(a.sub_(2**32), x, b)


def test_int64_tokens_whose_memory_goes_back_to_the_driver_and_comes_again():
    engine, x, addresses = zoo.load("tokens"), torch.tensor([1.0, -2, 3], device="cuda"), []
    for mebibytes in (64, 64, 32, 64, 96, 64):
        block = torch.randint(-999, 999, (mebibytes << 17,), device="cuda")
        a, b = block[:3], block[64:70].view(2, 3)
        addresses.append(block.data_ptr())
        for _ in range(20):
            assert torch.equal(engine(a, x, b), (b - a) * x)
        del a, b, block
        torch.cuda.empty_cache()
    assert len(set(addresses)) < len(addresses)


def test_a_slice_at_an_unaligned_address():
    engine, x = zoo.load("static"), torch.randn(65, device="cuda")[1:].view(1, 64)
    assert x.data_ptr() % 16
    for _ in range(REPEATS):
        assert_right(engine(x), x)


@pytest.mark.parametrize("count", [8, 16384])
def test_any_memory_order(count):
    engine, x = zoo.load("dynamic"), rows(count)
    transposed = torch.tensor(x.T.copy()).cuda().T
    for odd in (x, np.asfortranarray(x), x.astype(">f4"), x[::-1].copy()[::-1], transposed, transposed.cpu()):
        for _ in range(4):
            assert_right(engine(odd), x)


@each_kind
@pytest.mark.parametrize("name", ["dynamic", "profiles", "unshared"])
def test_shapes_and_profiles_alternate(make, name):
    engine = zoo.load(name)
    for count in [1, 100, 8, 16] * REPEATS + [3] * 300 + [200, 3]:
        x = rows(count)
        assert_right(engine(make(x)), x)


@each_kind
def test_inputs_and_outputs_by_position_or_name(make):
    engine, a, b = zoo.load("pair"), make(np.float32([5, 7])), make(np.float32([1, 2]))
    for result in (engine(a, b), engine(a, b=b), engine(b=b, a=a), engine({"b": b, "a": a})):
        total, gap = result
        assert (host(total).tolist(), host(gap).tolist()) == ([5, 7], [4, 5])
        assert result["gap"] is gap
    for call, message in [
        (lambda: engine(a), "'b' is missing"),
        (lambda: engine(a, b, b), "3 inputs"),
        (lambda: engine(a, b, a=a), "given twice"),
        (lambda: engine(a, c=b), "no input 'c'"),
        (lambda: engine(a, None), "NoneType"),
        (lambda: engine(a, make(np.float32([1, 2, 3]))), "do not fit each other"),
    ]:
        with pytest.raises(trtsafe.InputError, match=message):
            call()
        assert host(engine(a, b)[1]).tolist() == [4, 5]


def test_mixed_inputs_give_gpu_tensors():
    gap = zoo.load("pair")(np.float32([5, 7]), torch.ones(2, device="cuda"))["gap"]
    assert gap.is_cuda
    assert gap.tolist() == [4, 6]


@each_kind
def test_scalars_and_empty_tensors(make):
    scalar, negate = zoo.load("scalar"), zoo.load("negate")
    for _ in range(REPEATS):
        y, z = scalar(make(np.array(2, np.float32)), make(np.float32([1, 2, 3])))
        assert (y.shape, float(y), host(z).tolist()) == ((), -2, [2, 4, 6])
        assert negate(make(np.float32([]))).shape == (0,)
        assert host(negate(make(np.float32([1])))).tolist() == [-1]


@each_kind
def test_outputs_whose_shape_depends_on_the_data(make):
    engine = zoo.load("nonzero")
    for x in (np.float32([0, 1, 0, 2]), np.zeros(4, np.float32), np.ones(4096, np.float32), np.float32([3, 0, 0])):
        found = host(engine(make(x)))
        assert found.dtype == np.int64
        assert found.tolist() == [np.flatnonzero(x).tolist()]


@each_kind
def test_non_maximum_suppression(make):
    boxes = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6], [5, 5, 6, 6.1]]])
    kept = zoo.load("nms")(make(boxes), make(np.float32([[[0.9, 0.8, 0.6, 0.7]]])))
    assert host(kept)[:, 2].tolist() == [0, 3]


@each_kind
def test_shape_tensors(make):
    engine, x = zoo.load("reshape"), make(np.float32([7]))
    for size in [(2, 3), (8, 1), (2, 3)] * 3:
        assert host(engine(x, make(np.array(size)))).tolist() == np.full(size, 7).tolist()
    with pytest.raises(trtsafe.InputError, match=r"values \(9, 1\), but the engine takes \(1, 1\) to \(8, 8\)"):
        engine(x, [9, 1])
    with pytest.raises(trtsafe.InputError, match=r"values \(1, 9\)"):
        engine(x, [1, 9])


@each_kind
def test_a_loop_that_no_graph_can_hold(make):
    engine = zoo.load("loop")
    for start, end in [(1, 128), (30, 120), (7, 112)] * 5:
        assert host(engine(make(np.float32([start])))).tolist() == [end]


@each_kind
@pytest.mark.parametrize("make_out", KINDS.values(), ids=KINDS)
def test_out_is_written_in_place(make, make_out):
    engine = zoo.load("dynamic")
    for out in (make_out(np.zeros((4, 16), np.float32)), make_out(np.zeros((16, 4), np.float32)).T):
        for _ in range(REPEATS):
            x = rows(4)
            assert engine(make(x), out=out) is out
            assert_right(out, x)
    for wrong in (np.zeros((5, 16), np.float32), np.zeros((4, 16), np.float64)):
        with pytest.raises(trtsafe.InputError, match=r"but the result is float32 \(4, 16\)"):
            engine(make(x), out=make_out(wrong))


def test_out_may_be_an_input():
    engine, a, b = zoo.load("pair"), torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    for _ in range(REPEATS):
        engine(a.fill_(5), b.fill_(1), out={"gap": a, "total": b})
        assert (set(a.tolist()), set(b.tolist())) == ({4}, {5})


class Foreign:
    """Some other library's GPU array."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__cuda_array_interface__ = {**tensor.__cuda_array_interface__, "version": 3, "stream": 1}


def test_anything_with_the_cuda_array_interface():
    engine, x = zoo.load("dynamic"), torch.randn(4, 64, device="cuda")
    for odd in (x, x.double(), x.T.contiguous().T, torch.cat([x, x], 1)[:, 64:]):
        assert_right(engine(Foreign(odd)), x)
    out = Foreign(torch.zeros(4, 16, device="cuda"))
    assert engine(Foreign(x), out=out) is out
    assert_right(out.tensor, x)


def test_cupy_in_cupy_out():
    cupy = pytest.importorskip("cupy")
    engine, x = zoo.load("dynamic"), rows(4)
    with cupy.cuda.Stream(non_blocking=True):
        y = engine(cupy.asarray(x))
        assert isinstance(y, cupy.ndarray)
        assert_right(y.get(), x)


@each_kind
def test_a_closed_engine_says_so(make):
    with zoo.load("static", device="cuda:0") as engine:
        for _ in range(REPEATS):
            engine(make(rows()))
    engine.close()
    with pytest.raises(trtsafe.EngineError, match="closed"):
        engine(make(rows()))


def test_tokens_are_narrowed_on_the_hot_path_only_if_they_fit():
    engine, x = zoo.load("int32"), torch.arange(4, device="cuda")
    for step in range(REPEATS):
        assert engine(x + step).tolist() == (2 * (x + step)).tolist()
    with pytest.raises(trtsafe.InputError, match="does not fit"):
        engine(x + 2**32)


def test_a_large_data_dependent_result_after_a_small_one():
    engine = zoo.load("nonzero")
    for size, count in [(8, 8), (1, 1), (4096, 4096), (4096, 1), (4096, 4096), (3, 2)]:
        assert engine(np.float32(np.arange(size) < count)).tolist() == [list(range(count))]
