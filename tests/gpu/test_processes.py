"""Loading plans, other CUDA contexts, exits, forks, workers and the command line."""

import json
import pickle
import textwrap

import trtsafe

import pytest
import zoo
from support import output_of, python, script
from test_calls import assert_right, rows

pytestmark = pytest.mark.gpu
TRUST = ["--allow-host-code"] if zoo.PREBUILT else []


@pytest.fixture
def program(tmp_path):
    """Runs code in a new process, with `engine` one that negates, and `x` an array for it."""
    (tmp_path / "e").write_bytes(zoo.plan("negate"))

    def run(code, first=""):
        start = f"import trtsafe, numpy, sys\n{first}\nx = numpy.float32([1, 2])\n"
        start += f"engine = trtsafe.load('e', allow_host_code={bool(zoo.PREBUILT)})\n"
        return script(tmp_path, start + textwrap.dedent(code), cwd=tmp_path)

    return run


@pytest.mark.parametrize("when", ["first", "later"])
def test_beside_pycuda_autoinit(program, when):
    code = """
        import torch
        for _ in range(6 * ("pycuda.autoinit" not in sys.modules)):
            engine(x), engine(torch.tensor(x).cuda())
        import pycuda.autoinit, pycuda.driver
        from pycuda import gpuarray
        for step in range(8):
            y = x + step
            assert engine(y).tolist() == (-y).tolist()
            assert engine(gpuarray.to_gpu(y)).get().tolist() == (-y).tolist()
            assert engine(torch.tensor(y).cuda()).tolist() == (-y).tolist()
        assert pycuda.driver.Context.get_current() == pycuda.autoinit.context
        print("right")
    """
    assert output_of(program(code, "import pycuda.autoinit" if when == "first" else "")) == "right\n"


def test_an_exception_then_exit_is_clean(program):
    process = program("next(unfinished := engine.map([x] * 9)); engine(x); engine(x); engine(x, x)")
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("trtsafe.errors.InputError")


def test_without_pycuda_everything_works(program):
    code = """
        import torch
        print(engine(torch.tensor(x).cuda()).tolist(), engine(torch.tensor(x)).tolist(), engine(x).tolist())
    """
    assert output_of(program(code, "sys.modules['pycuda'] = None")) == "[-1.0, -2.0] [-1.0, -2.0] [-1.0, -2.0]\n"


def test_a_stream_that_its_owner_frees_after_the_call(program):
    code = """
        import torch, pycuda.autoprimaryctx, pycuda.driver
        tensor = torch.tensor(x).cuda()
        for _ in range(12):
            stream, out = pycuda.driver.Stream(), torch.empty_like(tensor)
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
                engine(tensor, out=out)
            stream.synchronize()
            del stream
            assert engine(tensor).tolist() == engine(x).tolist() == out.tolist()
        engine.close()
        print("right")
    """
    assert output_of(program(code)) == "right\n"


def test_a_large_array_in_a_thread_that_outlives_the_main_one(program):
    code = """
        import threading
        def late():
            threading.main_thread().join()
            print(engine(large)[-1])
        engine(large := numpy.ones(1 << 21, "f"))
        threading.Thread(target=late).start()
    """
    assert output_of(program(code)) == "-1.0\n"


def test_fork_is_explained(program):
    code = """
        import os
        for _ in range(5):
            engine(x)
        if os.fork():
            print(os.wait()[1], engine(x).tolist())
        else:
            try:
                engine(x)
            except trtsafe.EngineError as error:
                print("spawn" in str(error), flush=True)
    """
    assert output_of(program(code)) == "True\n0 [-1.0, -2.0]\n"


def test_a_forked_child_exits_cleanly_while_the_guards_hold_a_buffer(tmp_path):
    code = """
        import trtsafe, os
        from trtsafe.runtime import driver, scan
        driver.device(0)  # initialises CUDA, as torch has before any scan
        scan.scanner_for(0)
        if os.fork():
            print(os.wait()[1])
    """
    assert output_of(script(tmp_path, code)) == "0\n"


def test_an_engine_pickles_and_works_in_spawn_workers(program):
    x = rows()
    assert_right(pickle.loads(pickle.dumps(zoo.load("static")))(x), x)
    code = """
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                print([y.tolist() for y in pool.map(engine, [x, 2 * x])])
    """
    assert output_of(program(code)) == "[[-1.0, -2.0], [-2.0, -4.0]]\n"


def test_tensorrts_message_arrives_though_the_program_has_its_own_logger(program):
    first = "trt = trtsafe.runtime.tensorrt.bindings(); mine = trt.Runtime(trt.Logger())"
    process = program("trtsafe.load(engine.plan[:32] + bytes(len(engine.plan) - 32))", f"trtsafe.Engine; {first}")
    assert "EngineError" in process.stderr
    assert "TensorRT says: nothing" not in process.stderr


def test_an_ultralytics_file_loads_with_its_metadata(tmp_path):
    metadata, x = json.dumps({"names": {"0": "cat"}}).encode(), rows()
    (tmp_path / "yolo.engine").write_bytes(len(metadata).to_bytes(4, "little") + metadata + zoo.plan("static"))
    engine = trtsafe.load(tmp_path / "yolo.engine", allow_host_code=bool(zoo.PREBUILT))
    assert engine.metadata == {"names": {"0": "cat"}}
    assert_right(engine(x), x)


def test_a_gpu_that_does_not_exist():
    with pytest.raises(trtsafe.EngineError, match="There is no GPU 99"):
        zoo.load("static", device=99)


def test_benchmark_compares_engines_and_modules():
    import torch

    engine = zoo.load("dynamic")
    report = trtsafe.benchmark(engine, torch.nn.Linear(64, 16).cuda(), shapes={"x": (8, 64)}, seconds=0.1)
    ours, theirs = report.as_dict()["results"]
    assert (ours["graphs"], ours["transfers"], theirs["graphs"], ours["shapes"]) == (True, True, False, {"x": (8, 64)})
    for metric in ("latency", "enqueue", "h2d", "compute", "d2h"):
        times = ours[f"{metric}_ms"]
        assert 0 < times["min"] <= times["median"] <= times["p90"] <= times["p95"] <= times["p99"] <= times["max"]
    assert torch.cuda.get_device_name() in str(report)
    assert "times the throughput" in str(report)
    print(report)
    plain = trtsafe.benchmark(engine, zoo.load("nonzero"), graphs=False, transfers=False, seconds=0.05)
    assert [(it.graphs, it.summary("h2d")["max"]) for it in plain.results] == [(False, 0), (False, 0)]
    with pytest.raises(trtsafe.InputError, match="takes"):
        trtsafe.benchmark(engine, shapes=[(10**12, 64)])


def test_bench_and_inspect_commands(tmp_path):
    file, figures = tmp_path / "my model.engine", tmp_path / "figures.json"
    file.write_bytes(zoo.plan("profiles"))
    shown = output_of(
        python(
            "-m",
            "trtsafe",
            "bench",
            file,
            "--shape",
            "x=20x64",
            "--json",
            figures,
            "--threads",
            "4",
            "--layers",
            *TRUST,
        )
    )
    timed = json.loads(figures.read_text())["results"][0]
    assert (timed["threaded"]["lanes"] > 1, timed["layers"][0]["ms"] > 0) == (True, True), shown
    assert "###" in shown
    assert json.loads(figures.read_text())["results"][0]["shapes"] == {"x": [20, 64]}
    shown = output_of(python("-m", "trtsafe", "inspect", file, *TRUST))
    assert "built by TensorRT" in shown
    assert "Profile 1 x: (16, 64) to (200, 64), tuned for (32, 64)" in shown
