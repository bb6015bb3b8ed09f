"""Helpers that all test folders share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import trtsafe

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SOURCE = str(Path(trtsafe.__file__).parent.parent)


def python(*arguments, env=(), **options):
    """Runs this Python, with trtsafe importable."""
    path = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **dict(env)},
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def script(folder, code, *arguments, **options):
    path = Path(folder, "program.py")
    path.write_text(textwrap.dedent(code))
    return python(path, *arguments, **options)


def output_of(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def relative_error(got, expected):
    got, expected = (
        np.asarray(it.detach().cpu().double() if hasattr(it, "cpu") else it, float) for it in (got, expected)
    )
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def onnx_model(text, **weights):
    """A model from ONNX's own text form."""
    import onnx

    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>\n' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def record_builds(monkeypatch, builder, note=lambda source, request: source):
    """Returns a list, which gets a `note` of each plan that `builder` is asked for."""
    notes, real = [], builder.make_plan

    def make_plan(source, request, *rest):
        notes.append(note(source, request))
        return real(source, request, *rest)

    monkeypatch.setattr(builder, "make_plan", make_plan)
    return notes


def in_subprocesses(code, patch=setattr):
    """Has each builder's subprocess run a line of code first, as to inject a fault."""
    from trtsafe.builder import subprocesses

    before, _, serve = subprocesses._CHILD.rpartition("; from")
    patch(subprocesses, "_CHILD", f"{before}; import trtsafe; {code}; from{serve}")


def skip_speed_test(patch=setattr):
    """Keeps engines for models so small that PyTorch may well be faster."""
    from trtsafe.pytorch.compiled.building import request

    patch(request, "is_faster_than_eager", lambda *_: True)
    in_subprocesses(f"import {request.__name__} as request; request.is_faster_than_eager = lambda *_: True", patch)


class Emulating:
    """An `emulation.Emulator` with which every engine computes one function of its first input."""

    def __init__(self, function):
        self._function = function

    def add(self, plan, graph):
        pass

    def run(self, engine, inputs):
        return self._function(inputs[0])


def insist_on_fp16(network, config, layer_type="MATRIX_MULTIPLY"):
    """A hook that lowers the unconstrained layers of a type. With precision flags, TensorRT may find fp32 faster."""
    from trtsafe.runtime import tensorrt

    trt = tensorrt.bindings()
    for layer in map(network.get_layer, range(network.num_layers) if tensorrt.has_precision_flags() else ()):
        if layer.type.name == layer_type and not layer.precision_is_set:
            layer.precision = trt.float16
            layer.set_output_type(0, trt.float16)
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
