"""Builds with the real TensorRT-RTX for Windows, under a folder with a Chinese name."""

import textwrap

import pytest
import rigs

FOLDER = "用户 模型"
START = """
import trtsafe, ctypes, os, sys, tempfile
driver = ctypes.CDLL({driver!r})
import numpy as np, onnx

def save(name, nodes):
    head = '<ir_version: 8, opset_import: ["": 17]> g (float[2,64] x) => (float[2,64] y)'
    model = onnx.parser.parse_model(head + nodes)
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[64, 64], data_location=1)
    weight.external_data.add(key="location", value=name + ".data")
    np.random.default_rng(0).random((64, 64), "f").tofile(name + ".data")
    open(name, "wb").write(model.SerializeToString())
    return os.path.abspath(name)

def fails(*arguments, **options):
    try:
        trtsafe.build(*arguments, **options)
    except trtsafe.BuildError as error:
        return error  # with its traceback, as a notebook keeps it
    sys.exit("it builds")
"""
END = """
assert not tempfile.gettempdir().isascii()
print([name for name in os.listdir(tempfile.gettempdir()) if name.startswith("trtsafe")])
"""


@pytest.fixture
def run(windows):
    windows.extra_sites += map(rigs.wheels, ("windows-rtx", "windows-onnx", "windows-torch", "windows-cloudpickle"))
    start = START.format(driver=windows.native(windows.driver_without_a_gpu(rigs.wheels("windows-rtx"))))
    windows.write(f"{FOLDER}/temp/keep", "")
    windows.env["TRTSAFE_CACHE"] = windows.native(f"{FOLDER}/cache")
    start += f"tempfile.tempdir = {windows.native(f'{FOLDER}/temp')!r}\n"

    def run(code):
        path = windows.write(f"{FOLDER}/program.py", start + textwrap.dedent(code) + END)
        process = windows.python(windows.native(path), cwd=FOLDER)
        assert (process.returncode, process.stdout.splitlines()[-1:]) == (0, ["[]"]), process.stdout + process.stderr
        return process.stdout

    return run


def test_an_onnx_file_with_external_data(run):
    code = """
        good, bad = save("good.onnx", "{ y = MatMul(x, w) }"), save("bad.onnx", "{ t = MatMul(x, w) y = Unknown(t) }")
        for precision in ("fp32", "fp16"):
            engine = trtsafe.build(good, [np.ones((2, 64), "f")], precision=precision)
            engine.save("引擎.engine")
            error = fails(bad, precision=precision)
            print(engine.check.ran, trtsafe.load("引擎.engine").plan == engine.plan, "is not supported" in str(error))
        os.remove("good.onnx.data"), os.remove("bad.onnx.data")
    """
    assert run(code).splitlines()[:2] == ["graph True True"] * 2


def test_a_torch_module(run):
    code = """
        import torch

        class Picking(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x)[x > 0]

        x = torch.randn(2, 64)
        print(trtsafe.build(torch.nn.Linear(64, 64), [x], precision="fp16").check.ran)
        print("no indexing by a mask" in str(fails(Picking(64, 64), [x], precision="fp16")))
    """
    assert run(code).splitlines()[:2] == ["graph", "True"]


def test_a_background_build_and_a_notebooks_stop(run):
    code = """
        import _thread, threading, time, torch
        from trtsafe.builder import subprocesses
        from trtsafe.pytorch.compiled.building import queue

        class Model(torch.nn.Linear):
            def forward(self, x):
                time.sleep(600 * self.hangs * subprocesses.is_a_subprocess())
                return super().forward(x).relu()

        def stop():
            while not (queue._queue.child and queue._queue.child._is_checked):
                time.sleep(0.1)
            _thread.interrupt_main()

        subprocesses._CHILD = f"import ctypes; ctypes.CDLL({driver._name!r}); {subprocesses._CHILD}"
        model, x = Model(64, 64), torch.randn(2, 64)
        model.hangs = True
        threading.Thread(target=stop).start()
        try:
            trtsafe.compile(model, [x])
        except KeyboardInterrupt:
            model.hangs = False
        trtsafe.builder.plan.planner.make_plan = None  # so only a subprocess can build
        print(model.hangs, list(trtsafe.engines(trtsafe.compile(model, [x]))))
        queue._stop()
    """
    assert run(code).splitlines()[0] == "False ['']"


def test_in_a_child_process(run):
    code = """
        from trtsafe.builder import subprocesses
        from trtsafe.builder.plan import in_subprocess, planner

        # The driver lies outside System32.
        subprocesses._CHILD = f"import ctypes; ctypes.CDLL({driver._name!r}); {subprocesses._CHILD}"
        planner.make_plan = in_subprocess.make_plan
        good, bad = save("good.onnx", "{ y = MatMul(x, w) }"), save("bad.onnx", "{ t = MatMul(x, w) y = Det(t) }")
        print(trtsafe.build(good, precision="fp16").outputs[0], "cannot read" in str(fails(bad, check=False)))
    """
    assert run(code).splitlines()[0] == "y: float32 (2, 64) True"
